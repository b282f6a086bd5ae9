"""Checking a search, and saying what it would do, without training or writing to its store."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from cerebro import events
from cerebro.data.arrow_source import ArrowSource
from cerebro.data.partitions import in_threads
from cerebro.data.prepared import PreparedData
from cerebro.data.source import Recipe
from cerebro.driver.claim import check_resumable, is_finished, starts_afresh
from cerebro.driver.intake import FromPrepared
from cerebro.keras.blueprint import Blueprint
from cerebro.keras.quiet import quiet_import
from cerebro.scheduling.policy import Create
from cerebro.scheduling.state import SearchState
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.tune.search import Search

SHOWN = 20


@dataclass(frozen=True)
class Preview:
    """`params` are those of the first trials. `epochs` is about what all trials will train for."""

    train_rows: int
    val_rows: int
    trials: int
    epochs: int
    schedule: str
    params: list[dict[str, Any]]
    stored: str | None  # "finished" or "unfinished", if the store has a search of this name


def preview(search: Search, data: Any) -> Preview:
    """It reads the whole table on this machine, and builds the first trial's model here."""
    request, store = search._request, search._store
    stored = (
        SearchState.fold(SearchFolder(store, search._name).journal().read())
        if search._name
        else None
    )
    standing = None
    if stored and not starts_afresh(stored):
        check_resumable(stored, search._fingerprint(), request.limits)
        standing = "finished" if is_finished(stored, request.limits) else "unfinished"
    with store.scratch() as folder:
        if data is not None:
            wanted, store = request.needs.wanted(search._validation), OpenStore(folder)
            with closing(ArrowSource(store, data, wanted, search._store)) as source:
                recipe = Recipe(search._validation, request.settings.seed, 1)
                PreparedData(store, store.train_path, store.val_path).write(source, recipe)
        layout = FromPrepared(store, request.needs, in_threads).lay_out(1)
        state = SearchState(events.SearchCreated("", {}, request.settings, layout))
        state.apply(events.RunStarted(request.limits))
        while len(state.trials) < SHOWN and isinstance(
            new := request.policy.propose(state), Create
        ):
            params = request.space.stored_params(new.point)
            state.apply(events.TrialCreated(len(state.trials), new.point, params, new.epochs))
        with quiet_import():
            from cerebro.keras.rehearsal import rehearse

        blueprint = Blueprint(
            search._code.packed(), request.settings, layout, request.limits.num_epochs
        )
        rehearse(blueprint, store, state.trials[0].point)
    epochs, schedule = request.policy.outline(request.limits)
    params_shown = [trial.params for trial in state.trials]
    rows = layout.train.rows, layout.val.rows
    return Preview(*rows, request.limits.num_models, epochs, schedule, params_shown, standing)
