"""A search as it stood when it was started, and one run of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cerebro.backend.base import Backend
from cerebro.driver.actions import ActionQueue
from cerebro.driver.interrupts import interruptible
from cerebro.driver.providers import DataProvider, FromStored
from cerebro.driver.resuming.fingerprints import TABLE, Fingerprint, refuse_changes
from cerebro.driver.resuming.locking import is_finished, lock_search, record
from cerebro.driver.resuming.rebuilding import (
    describe_testimony,
    examine_on_worker,
    list_witnesses,
    make_spec,
    start_workers,
)
from cerebro.driver.run import Request, is_resting, run
from cerebro.driver.worker_group import WorkerGroup
from cerebro.events import Event, TableReplaced
from cerebro.layout import Layout
from cerebro.scheduling.state import SearchState
from cerebro.storage.migrations import searches
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.display.progress import ProgressDisplay
from cerebro.tracking.listener import Listener
from cerebro.tracking.logger import Logger, Loggers
from cerebro.training.datasets import PackedDatasets
from cerebro.training.frameworks import Setup
from cerebro.tune.exporters import export_threads
from cerebro.tune.judging.verdict import describe_runner_up, warn_if_meaningless
from cerebro.tune.stored_search import StoredSearch
from cerebro.tune.trial import trial_of
from cerebro.usercode.code import PackedCode, UserCode

OpenProvider = Callable[[Request], DataProvider]
ResultOf = Callable[[StoredSearch, SearchState], Any]
"""Makes a `ModelSelectionResult`. It is handed in, since a result's `refit` launches a search."""


@dataclass
class Launch:
    """A search that is ready to run, with the user's code as it stood when it was started.

    `stored_search` is set once the store has a journal that is known to be this search's.
    """

    store: OpenStore
    name: str | None
    request: Request
    backend: Backend
    code: UserCode
    packed: PackedCode
    setup: Setup
    fingerprint: Fingerprint
    loggers: list[Logger]
    tensorboard: bool
    result_of: ResultOf
    overwrite: bool = False
    stored_search: StoredSearch | None = None
    datasets: PackedDatasets | None = None

    def run(
        self, open_provider: OpenProvider, verbose: int, action_queue: ActionQueue | None = None
    ) -> Any:
        """Lock the search, run it once with all its listeners, and return its result."""
        request = self.request
        with interruptible(self.how_to_resume), ExitStack() as stack:
            if self._is_sure_to_train():
                stack.enter_context(request.engine.head_start(self.setup))
            progress = stack.enter_context(ProgressDisplay(verbose))
            provider = stack.enter_context(closing(open_provider(request)))
            self.datasets = provider.datasets = provider.datasets or self.datasets
            parts = self.fingerprint.parts | provider.fingerprint()
            take_up = partial(self._take_up, stack, provider, open_provider, action_queue)
            own = self.store, self.name, Fingerprint(parts), request.limits
            overwrite = self.overwrite and self.stored_search is None  # only its first run may
            locked = stack.enter_context(lock_search(*own, take_up, request.space, overwrite))
            self.name = locked.folder.name
            stored_search = self._make_stored_search(self.name)
            self.stored_search = stored_search if locked.stored else self.stored_search
            loggers = Loggers(
                self.loggers, lambda state, number: trial_of(stored_search, state, number)
            )
            threads = stack.enter_context(
                export_threads(stored_search, self.loggers, self.tensorboard)
            )
            listeners: list[Listener] = [self, progress, loggers, *threads]
            search = request, self.packed, self.setup, provider, locked, parts
            earlier_runs = locked.stored.runs if locked.stored else 0
            state = run(*search, listeners, action_queue, progress.say, verbose > 0)
            for thread in threads:
                thread.catch_up(state)
        result = self.result_of(stored_search, state)
        if state.ended:
            progress.conclude(state)
            if state.runs > earlier_runs:
                note = describe_runner_up(state, stored_search.folder) if verbose else None
                if note:
                    progress.say(note)
                warn_if_meaningless(state)
            loggers.call("on_search_end", result)
        return result

    def stored_rows(self, request: Request) -> DataProvider:
        """The provider for a search that has begun."""
        return FromStored(self.store, request.requirements, request.engine.map)

    def hear(self, event: Event, state: SearchState) -> None:
        """As a listener, set `stored_search`: any event shows that the journal is this search's."""
        self.stored_search = self.stored_search or self._make_stored_search(state.name)

    def how_to_resume(self) -> str:
        which = f'Its progress is stored as "{self.name}"' if self.name else "It had not begun"
        return f"{which}, in {self.store.prefix_path}. Run it again to resume."

    def _take_up(
        self,
        stack: ExitStack,
        provider: DataProvider,
        open_provider: OpenProvider,
        action_queue: ActionQueue | None,
        folder: SearchFolder,
        stored: SearchState,
    ) -> SearchState:
        """Check what the builder builds and the table holds, and migrate an earlier format."""
        request, setup, parts = self.request, self.setup, self.fingerprint.parts
        spec = replace(make_spec(stored, self.packed, tuple(setup)), datasets=self.datasets)
        resting = is_resting(stored, action_queue)

        def start(layout: Layout) -> AbstractContextManager[WorkerGroup]:
            stack.enter_context(request.engine.head_start(setup))
            return start_workers(request, setup, replace(spec, layout=layout), folder)

        if stored.builds.witnesses and not resting:
            stack.enter_context(request.engine.head_start(setup))
            testimony = examine_on_worker(request, setup, spec, folder, list_witnesses(stored))
            refuse_changes(stored.name, describe_testimony(testimony, stored.name))
        if searches.is_due(stored, parts | provider.fingerprint()):
            migration = searches.Migration(
                folder, stored, request, self.code, parts, provider, open_provider, start
            )
            if not (resting or is_finished(stored, request.limits)):
                stored = migration.carry_out(is_named=self.name is not None)
            else:
                migration.check()
        if moved := provider.replace_table(stored):
            table = {TABLE: provider.fingerprint()[TABLE]}
            record(folder, stored, TableReplaced(table, moved, by_user=True))
        return stored

    def _is_sure_to_train(self) -> bool:
        """Whether it cannot be a finished search, which would need no worker."""
        return self.name is None or not SearchFolder(self.store, self.name).exists("journal")

    def _make_stored_search(self, name: str) -> StoredSearch:
        folder, code = SearchFolder(self.store, name), self.code
        return StoredSearch(
            folder, code.builder, code.space, self.backend, code.scorer, self.datasets
        )
