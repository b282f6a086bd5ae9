"""Checking a search, and saying what it would do, without training or writing to its store."""

from dataclasses import dataclass
from typing import Any

from cerebro.driver.resuming.fingerprints import OtherSearch, refuse_changes
from cerebro.driver.resuming.grids import plan_growth
from cerebro.driver.resuming.locking import (
    check_resumable,
    is_finished,
    starts_afresh,
)
from cerebro.driver.resuming.rebuilding import describe_testimony, list_witnesses, make_spec
from cerebro.scheduling.state import SearchState
from cerebro.storage.migrations.code import compare_code
from cerebro.storage.search_folder import SearchFolder
from cerebro.training import frameworks
from cerebro.training.builds.witnesses import examine
from cerebro.training.frameworks import Setup
from cerebro.training.replay import check_first_trial
from cerebro.training.spec import SearchSpec
from cerebro.tune.definition import SearchDefinition
from cerebro.tune.rehearsal.stage import draw_first_trials, set_stage

SHOWN = 20


@dataclass(frozen=True)
class DryRun:
    """What a search would do.

    `params` are those of the first trials. `epochs` is about what all trials will train for.
    With folds, the rows are those of the last.
    """

    train_rows: int
    val_rows: int
    trials: int
    epochs: int
    schedule: str
    params: list[dict[str, Any]]
    stored: str | None  # "finished", "unfinished" or "differs", of a search of this name


def dry_run(search: SearchDefinition, data: Any, validation_data: Any = None) -> DryRun:
    """Check a search, and return what it would do.

    It reads the whole table on this machine, and builds the first trial's model here.
    """
    request, setup = search.request, frameworks.read_setup(frameworks.find_used(search.code))
    try:
        standing = _check_stored(search, setup)
    except OtherSearch:
        if not search.overwrite:
            raise
        standing = "differs"
    with set_stage(search, data, validation_data) as stage:
        layout, trials = stage.layout, draw_first_trials(search, stage.layout, SHOWN)
        code, num_epochs = frameworks.packed(search.code, setup), request.limits.num_epochs
        spec = SearchSpec(code, request.settings, layout, num_epochs, tuple(setup))
        own = check_first_trial(spec, stage.store, trials[0].point)
    limits = request.policy.attainable(request.limits)
    epochs, schedule = request.policy.outline(limits)
    shown = layout.of_fold(-1) if layout.folds else own
    rows = shown.train.rows, shown.val.rows
    return DryRun(*rows, limits.num_models, epochs, schedule, [t.params for t in trials], standing)


def _check_stored(search: SearchDefinition, setup: Setup) -> str | None:
    """Refuses a stored search of this name that differs. Says whether one is finished."""
    if search.name is None:
        return None
    stored = SearchState.fold(SearchFolder(search.store, search.name).journal().read())
    if stored is None or starts_afresh(stored):
        return None
    fingerprint, limits = search.fingerprint(setup), search.request.limits
    if growth := plan_growth(stored, fingerprint, search.code.space):
        stored.apply(growth)
    check_resumable(stored, fingerprint, limits)
    refuse_changes(stored.name, compare_code(stored, search.code, limits))
    earlier_spec = make_spec(stored, frameworks.packed(search.code, setup), tuple(setup))
    with frameworks.loaded(setup):
        testimony = examine(earlier_spec, list_witnesses(stored))
    refuse_changes(stored.name, describe_testimony(testimony, stored.name))
    return "finished" if is_finished(stored, limits) else "unfinished"
