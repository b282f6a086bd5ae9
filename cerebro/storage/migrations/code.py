"""What a search of format 1 or 2 can still tell of its builder and space, without a worker.

It knew both by digests of their bytecode, which nothing computes any longer. Left to compare are
the names that they use, the trials' parameters and, in format 2, each value that holds no code.
"""

from typing import Any

from cerebro.credentials import hide_credentials
from cerebro.driver.resuming.fingerprints import Parts, describe_change
from cerebro.events import Limits
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.tree import Space
from cerebro.storage.migrations.journals import EARLIER, VERSION
from cerebro.usercode.bytecode import named_values
from cerebro.usercode.code import Builder, UserCode
from cerebro.usercode.digest import Digest

_CODELESS = {"builtins", "copyreg", "cerebro.space.dimensions", "numpy"}


def compare_code(stored: SearchState, code: UserCode, limits: Limits) -> list[str]:
    """How the space and the builder differ from the stored search's, as phrases."""
    return _compare_space(stored, code.space, limits) + compare_builder(stored, code.builder)


def compare_builder(stored: SearchState, builder: Builder) -> list[str]:
    return _compare_values("builder", stored.fingerprint, named_values(builder))


def _compare_space(stored: SearchState, space: Space, limits: Limits) -> list[str]:
    if f"{EARLIER}space" not in stored.fingerprint:
        return []
    if changes := _compare_values("space", stored.fingerprint, space.dimensions):
        return changes
    is_grid = stored.fingerprint["searcher"].startswith("GridSearch")
    if is_grid and stored.runs and limits.num_models != stored.limits.num_models:
        return ["the search space (its size)"]
    changed = [trial.id for trial in stored.trials if not _gives_params(space, trial)]
    return [f"the search space (the parameters of trial {changed[0]})"] if changed else []


def _compare_values(part: str, stored: Parts, values: dict[str, Any]) -> list[str]:
    if EARLIER + part not in stored:
        return []
    prefix = f"{EARLIER}{part}:"
    old = {key.removeprefix(EARLIER): stored[key] for key in stored if key.startswith(prefix)}
    new = {}
    for name, value in values.items():
        key, digest = f"{part}:{name}", Digest(value)
        is_comparable = stored[VERSION] == "2" and digest.mentions <= _CODELESS
        new[key] = digest.text if is_comparable else old.get(key, "")
    return [] if new == old else [describe_change(part, old, new)]


def _gives_params(space: Space, trial: TrialRecord) -> bool:
    """Whether the space gives the trial's point the parameters that it had."""
    try:
        params = space.stored_params(trial.point)
    except (LookupError, TypeError):
        return False
    return repr(hide_credentials(params)) == repr(hide_credentials(trial.params))
