"""Making sure that a trial is trained again by the builder that its search had."""

from collections.abc import Callable
from contextlib import suppress

from cerebro.driver.fingerprints import describe_change, format_of
from cerebro.driver.rebuilding import changes_in, witnesses_of
from cerebro.errors import ConfigError
from cerebro.scheduling.state import SearchState
from cerebro.training import frameworks
from cerebro.training.witnesses import Testimony, Witness
from cerebro.tune.code_digests import code_parts
from cerebro.tune.stored_search import StoredSearch
from cerebro.usercode.code import UserCode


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
