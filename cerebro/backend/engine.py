"""`Engine`: the side of a backend that the driver uses. A new one says how to launch a worker."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from cerebro.backend.frames import find_library
from cerebro.backend.pool import Plan, Pool
from cerebro.data.loading.options import ReadOptions
from cerebro.data.sources.in_process import open_source
from cerebro.data.sources.source import ColumnRequest, Source
from cerebro.storage.open_store import OpenStore
from cerebro.training.frameworks import Setup
from cerebro.worker.devices import usable_cores

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class EngineOptions:
    """A backend's arguments, once they are checked. `LocalBackend` describes them."""

    num_workers: int | None
    start_timeout: float
    heartbeat_timeout: float
    verbose: int
    reading: ReadOptions


class Engine(ABC):
    """Runs workers, and the work of preparing data, on one machine or on a cluster.

    Attributes:
        shares_slots: Whether workers take the slots that prepare data, and so must start after.
        plans_at_once: Whether `plan` waits for no cluster, so that workers may start early.
        passes_on_environment: Whether workers have the driver's environment variables.
        turn: The lock of the search that has the workers.
    """

    shares_slots = False
    plans_at_once = False
    passes_on_environment = False

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.turn = threading.RLock()
        self._pool: Pool | None = None
        self._early_pool: Pool | None = None
        self._kept_warm = 0

    @abstractmethod
    def plan(self, wait_s: float | None = None) -> Plan:
        """How many workers there will be, and how to launch one.

        It waits for a cluster for `wait_s`, which is `start_timeout` by default.
        """

    def worker_count(self) -> int:
        """How many workers a search would have, for data that is prepared ahead of it."""
        return self.plan().workers

    def source(self, store: OpenStore, data: Any, columns: ColumnRequest) -> Source:
        """The user's table, to be prepared by the library that it belongs to."""
        if library := find_library(data):
            return library.source(store, data, columns)
        return open_source(store, data, columns)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Applies `function`, which reads the store, where the workers will run."""
        with ThreadPoolExecutor(usable_cores()) as threads:
            return list(threads.map(function, items))

    @contextmanager
    def workers(self, plan: Plan, setup: Setup, leave_early_ones: bool = False) -> Iterator[Pool]:
        """A pool for one search. A second search on this engine waits for the first.

        With `leave_early_ones`, workers that have had a `head_start` stay for the search itself.
        """
        with self.turn:
            if self._pool is not None and not (self._pool.whole and self._pool.setup == setup):
                self._stop()
            self._pool = self._pool or Pool(plan, setup)
            try:
                yield self._pool
            finally:
                stays = leave_early_ones and self._pool is self._early_pool
                if not (self._kept_warm or stays):
                    self._stop()

    @contextmanager
    def head_start(self, setup: Setup) -> Iterator[None]:
        """Has workers load their frameworks now, for a search that will soon ask for them.

        It never waits for another search. If none takes these workers, they stop with the block.
        """
        started = None
        with self._turn_if_free() as is_free:
            if is_free and self.plans_at_once and self._pool is None:
                started = self._pool = self._early_pool = Pool(self.plan(), setup)
        try:
            yield
        finally:
            with self._turn_if_free() as is_free:
                if is_free and started and self._pool is started and not self._kept_warm:
                    self._stop()

    def keep_warm(self) -> None:
        """Workers outlive each search until `let_go`, unless they would take a cluster's slots."""
        self._kept_warm += not self.shares_slots

    def let_go(self) -> None:
        """Undo one `keep_warm`. The last stops the workers."""
        self._kept_warm -= not self.shares_slots
        if not self._kept_warm:
            with self.turn:
                self._stop()

    @contextmanager
    def _turn_if_free(self) -> Iterator[bool]:
        is_free = self.turn.acquire(blocking=False)
        try:
            yield is_free
        finally:
            if is_free:
                self.turn.release()

    def _stop(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()
