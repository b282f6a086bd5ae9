"""Knowing the user's code again: its parts of a fingerprint, and refusing another builder."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from cerebro.driver.resuming.fingerprints import Parts, describe_change, format_of
from cerebro.driver.resuming.rebuilding import changes_in, witnesses_of
from cerebro.errors import ConfigError
from cerebro.scheduling.state import SearchState
from cerebro.storage.formats import FORMAT
from cerebro.training import frameworks
from cerebro.training.builds.witnesses import Testimony, Witness
from cerebro.tune.stored_search import StoredSearch
from cerebro.usercode.bytecode import named_values
from cerebro.usercode.code import UserCode
from cerebro.usercode.digest import Digest, package_of
from cerebro.usercode.digest_format_1 import Format1Digest
from cerebro.usercode.digest_format_2 import Format2Digest


def code_parts(code: UserCode, names: Iterable[str], version: int = FORMAT) -> Parts:
    """Digests of the builder and the space, with the settings of the frameworks in `names`.

    `version` is the format of the fingerprint that they are for.
    """
    values: dict[str, Any] = {f"space:{path}": d for path, d in code.space.dimensions.items()}
    values |= {f"builder:{name}": value for name, value in named_values(code.builder).items()}
    values |= {"space": code.space.root, "builder": (code.builder, *frameworks.settings_of(names))}
    values |= {"scorer": code.scorer.fn} if code.scorer else {}
    if version == 1:
        return {key: Format1Digest(value).text for key, value in values.items()}
    digest = Format2Digest if version == 2 else Digest
    return {key: digest(value, package_of(code.builder)).text for key, value in values.items()}


def require_same_builder(
    stored_search: StoredSearch,
    state: SearchState,
    use: str,
    examine: Callable[[UserCode, list[Witness]], Testimony],
) -> None:
    """Refuses a builder with other code, or one that builds something else, for this `use`."""
    witnesses = []
    for witness in witnesses_of(state):
        with suppress(ConfigError):  # a loaded result lacks the objects among its parameters
            stored_search.code([state.trials[witness.trial]])
            witnesses.append(witness)
    code, stored = stored_search.code([state.trials[w.trial] for w in witnesses]), state.fingerprint
    parts = code_parts(code, frameworks.used_by(code), format_of(stored))
    changes = []
    if parts["builder"] != stored["builder"]:
        changes = [describe_change("builder", stored, parts)]
    elif witnesses:
        changes = changes_in(examine(code, witnesses), state.name)
    if changes:
        raise ConfigError(
            f'{use} needs the builder that "{state.name}" ran with, and this one differs from it '
            f"in {changes[0]}. Undo that. To train the trial's parameters with this builder, "
            "use cerebro.tune.train."
        )
