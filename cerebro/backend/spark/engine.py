"""Workers as long-lived Spark tasks."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from cerebro.backend.engine import Engine, EngineOptions
from cerebro.backend.pool import Plan, Pool
from cerebro.backend.spark.cluster import SparkCluster
from cerebro.backend.spark.reading import open_files
from cerebro.backend.spark.task import SparkTask
from cerebro.data.sources.source import ColumnRequest, Source
from cerebro.storage.open_store import OpenStore
from cerebro.training.frameworks import Setup
from cerebro.worker.memory import shortfall

T = TypeVar("T")
R = TypeVar("R")


class SparkEngine(Engine):
    """Launches each worker in a Spark task.

    `address` is where the driver listens for workers, if the user has chosen that.
    """

    shares_slots = True

    def __init__(self, cluster: SparkCluster, address: str | None, options: EngineOptions) -> None:
        super().__init__(options)
        self._cluster = cluster
        self._address = address

    def worker_count(self) -> int:
        return self._cluster.workers_for(self.options.num_workers, self.options.start_timeout)

    def plan(self, wait_s: float | None = None) -> Plan:
        cluster, options = self._cluster, self.options
        wait_s = wait_s or options.start_timeout
        workers, settings = cluster.workers_for(options.num_workers, wait_s), cluster.settings
        grant = settings.grant(workers, cluster.slots())
        if too_little := shortfall(grant):
            warnings.warn(too_little, stacklevel=2)
        if settings.copies_lone_tasks:
            warnings.warn(
                "Spark will speculate on each worker's task, and the copy will hold a slot and do "
                "nothing. Unset spark.speculation.task.duration.threshold.",
                stacklevel=2,
            )
        listen_on, dial = (self._address,) * 2 if self._address else cluster.driver_addresses()
        launch = partial(SparkTask, cluster.worker_jobs(listen_on, dial, wait_s))
        timeouts = options.start_timeout, options.heartbeat_timeout
        return Plan(workers, launch, *timeouts, grant, listen_on, dial)

    def source(self, store: OpenStore, data: Any, columns: ColumnRequest) -> Source:
        read_by_spark = open_files(self._cluster.session, store, data, columns)
        return read_by_spark or super().source(store, data, columns)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self._cluster.map(function, items, self.options.start_timeout)

    @contextmanager
    def workers(self, plan: Plan, setup: Setup, leave_early_ones: bool = False) -> Iterator[Pool]:
        with (
            self._cluster.without_progress_bar(),
            super().workers(plan, setup, leave_early_ones) as pool,
        ):
            yield pool
