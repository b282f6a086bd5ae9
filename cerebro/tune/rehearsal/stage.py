"""What a rehearsal needs: the rows in a scratch store, and the trials that would come first."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from cerebro import events
from cerebro.backend.frames import find_library
from cerebro.data.datasets import is_dataset
from cerebro.data.prepare.partitions import in_threads
from cerebro.data.sources.in_process import open_source
from cerebro.data.splitting.sources import open_tables
from cerebro.driver.providers import DataProvider, FromPrepared, FromTable
from cerebro.driver.requirements import check_epochs_per_pass
from cerebro.layout import Layout
from cerebro.scheduling.policies.base import Create
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.open_store import OpenStore
from cerebro.training.datasets import PackedDatasets
from cerebro.tune.definition import SearchDefinition


@dataclass(frozen=True)
class Stage:
    """A search's rows, in one partition."""

    store: OpenStore
    layout: Layout
    datasets: PackedDatasets | None


@contextmanager
def set_stage(search: SearchDefinition, data: Any, validation_data: Any) -> Iterator[Stage]:
    """Prepares the whole table in a folder that is deleted afterwards."""
    request, store = search.request, search.store
    provider: DataProvider = FromPrepared(store, request.requirements, in_threads)
    with ExitStack() as stack:
        if is_dataset(data) or (data is None and search.relies_on_builder()):
            provider = search.make_provider(data, validation_data)(request)
        elif data is not None:
            if find_library(data):  # a cluster writes it, and cannot reach this machine's folders
                store = store.nest(f"data/{secrets.token_hex(8)}")
                stack.callback(store.delete, store.prefix_path)
                open_one = partial(request.engine.source, store)
            else:
                store = OpenStore(stack.enter_context(store.scratch()))
                open_one = partial(open_source, store, through=search.store)
            opener = partial(open_tables, open_one, data, validation_data)
            split = search.validation if validation_data is None else None, request.settings
            provider = FromTable(store, request.requirements, in_threads, opener, *split)
        with closing(provider):
            layout = provider.lay_out(1)
        check_epochs_per_pass(layout, request.settings.epochs_per_pass)
        yield Stage(store, layout, provider.datasets)


def draw_first_trials(search: SearchDefinition, layout: Layout, most: int) -> list[TrialRecord]:
    request = search.request
    created = events.SearchCreated("", {}, request.settings, layout, request.warm_start())
    state = SearchState(created)
    state.apply(events.RunStarted(request.limits))
    while len(state.trials) < most and isinstance(new := request.policy.propose(state), Create):
        params = request.space.stored_params(new.point)
        state.apply(events.TrialCreated(len(state.trials), new.point, params, new.epochs))
    return state.trials
