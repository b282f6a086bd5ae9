"""Knowing the user's code again: its parts of a fingerprint, and refusing another builder."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from cerebro.driver.resuming.fingerprints import PREDICT, Fingerprint, Parts, describe_change
from cerebro.driver.resuming.rebuilding import describe_testimony, list_witnesses
from cerebro.errors import ConfigError
from cerebro.scheduling.state import SearchState
from cerebro.storage.migrations.code import compare_builder
from cerebro.training import frameworks
from cerebro.training.builds.witnesses import Testimony, Witness
from cerebro.tune.stored_search import StoredSearch
from cerebro.usercode.bytecode import named_values
from cerebro.usercode.code import UserCode
from cerebro.usercode.digest import Digest, find_package


def code_parts(code: UserCode, names: Iterable[str]) -> Parts:
    """Digests of the builder and the space, with the settings of the frameworks in `names`."""
    values: dict[str, Any] = {f"space:{path}": d for path, d in code.space.dimensions.items()}
    values |= {f"builder:{name}": value for name, value in named_values(code.builder).items()}
    values |= {
        "space": code.space.root,
        "builder": (code.builder, *frameworks.read_settings(names)),
    }
    package = find_package(code.builder)
    if scorer := code.scorer:
        values["scorer"] = (scorer.fn, scorer.predict) if scorer.predict else scorer.fn
        values |= {PREDICT: scorer.predict} if scorer.predict else {}
    return {"scorer": "None"} | {key: Digest(value, package).text for key, value in values.items()}


def require_same_builder(
    stored_search: StoredSearch,
    state: SearchState,
    use: str,
    examine: Callable[[UserCode, list[Witness]], Testimony],
) -> None:
    """Refuses a builder with other code, or one that builds something else, for this `use`."""
    witnesses = []
    for witness in list_witnesses(state):
        with suppress(ConfigError):  # a loaded result lacks the objects among its parameters
            stored_search.code([state.trials[witness.trial]])
            witnesses.append(witness)
    code, stored = stored_search.code([state.trials[w.trial] for w in witnesses]), state.fingerprint
    parts = code_parts(code, frameworks.find_used(code))
    changes = compare_builder(state, code.builder)
    if Fingerprint(parts).differs_in("builder", stored):
        changes = [describe_change("builder", stored, parts)]
    elif witnesses and not changes:
        changes = describe_testimony(examine(code, witnesses), state.name)
    if changes:
        raise ConfigError(
            f'{use} needs the builder that "{state.name}" ran with, and this one differs from it '
            f"in {changes[0]}. Undo that. To train the trial's parameters with this builder, "
            "use cerebro.tune.train."
        )
