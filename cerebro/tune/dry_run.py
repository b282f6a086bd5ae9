"""Checking a search, and saying what it would do, without training or writing to its store."""

from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from cerebro import events
from cerebro.data.prepare.partitions import in_threads
from cerebro.data.sources.in_process import open_source
from cerebro.data.splitting.sources import open_tables
from cerebro.driver.providers import DataProvider, FromPrepared, FromTable
from cerebro.driver.requirements import check_epochs_per_pass
from cerebro.driver.resuming.fingerprints import refuse_changes
from cerebro.driver.resuming.locking import (
    check_resumable,
    is_finished,
    starts_afresh,
)
from cerebro.driver.resuming.rebuilding import describe_testimony, list_witnesses, make_spec
from cerebro.scheduling.policies.base import Create
from cerebro.scheduling.state import SearchState
from cerebro.storage.migrations.code import compare_code
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.training import frameworks
from cerebro.training.builds.witnesses import examine
from cerebro.training.replay import check_first_trial
from cerebro.training.spec import SearchSpec
from cerebro.tune.definition import SearchDefinition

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
    stored: str | None  # "finished" or "unfinished", if the store has a search of this name


def dry_run(search: SearchDefinition, data: Any, validation_data: Any = None) -> DryRun:
    """Check a search, and return what it would do.

    It reads the whole table on this machine, and builds the first trial's model here.
    """
    request, store = search.request, search.store
    stored = (
        SearchState.fold(SearchFolder(store, search.name).journal().read()) if search.name else None
    )
    setup, standing = frameworks.read_setup(frameworks.find_used(search.code)), None
    if stored and not starts_afresh(stored):
        check_resumable(stored, search.fingerprint(setup), request.limits)
        refuse_changes(stored.name, compare_code(stored, search.code, request.limits))
        earlier_spec = make_spec(stored, frameworks.packed(search.code, setup), tuple(setup))
        with frameworks.loaded(setup):
            testimony = examine(earlier_spec, list_witnesses(stored))
        refuse_changes(stored.name, describe_testimony(testimony, stored.name))
        standing = "finished" if is_finished(stored, request.limits) else "unfinished"
    with store.scratch() as folder:
        provider: DataProvider = FromPrepared(store, request.requirements, in_threads)
        if data is not None:
            store = OpenStore(folder)
            open_one = partial(open_source, store, through=search.store)
            opener = partial(open_tables, open_one, data, validation_data)
            split = search.validation if validation_data is None else None, request.settings
            provider = FromTable(store, request.requirements, in_threads, opener, *split)
        elif search.relies_on_builder():
            provider = search.make_provider(None)(request)
        with closing(provider):
            layout = provider.lay_out(1)
        check_epochs_per_pass(layout, request.settings.epochs_per_pass)
        earlier = request.warm_start()
        state = SearchState(events.SearchCreated("", {}, request.settings, layout, earlier))
        state.apply(events.RunStarted(request.limits))
        while len(state.trials) < SHOWN and isinstance(
            new := request.policy.propose(state), Create
        ):
            params = request.space.stored_params(new.point)
            state.apply(events.TrialCreated(len(state.trials), new.point, params, new.epochs))
        code, num_epochs = frameworks.packed(search.code, setup), request.limits.num_epochs
        spec = SearchSpec(code, request.settings, layout, num_epochs, tuple(setup))
        own = check_first_trial(spec, store, state.trials[0].point)
    limits = request.policy.attainable(request.limits)
    epochs, schedule = request.policy.outline(limits)
    params_shown = [trial.params for trial in state.trials]
    shown = layout.of_fold(-1) if layout.folds else own
    rows = shown.train.rows, shown.val.rows
    return DryRun(*rows, limits.num_models, epochs, schedule, params_shown, standing)
