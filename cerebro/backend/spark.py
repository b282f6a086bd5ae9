"""Workers as long-lived Spark tasks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, TypeVar

from cerebro.backend.base import Backend
from cerebro.backend.network import address_of
from cerebro.backend.pool import Plan, Pool
from cerebro.backend.slots import workers_within
from cerebro.data.opening import Files
from cerebro.data.reading import Reading
from cerebro.data.source import Source, Wanted
from cerebro.errors import ConfigError, SearchFailed
from cerebro.storage.open_store import OpenStore

T = TypeVar("T")
R = TypeVar("R")


class SparkBackend(Backend):
    """Runs each worker in a Spark task, and frees the tasks when `fit` returns.

    Args:
        spark_context: A `SparkContext` or `SparkSession`; the active one by default.
        num_workers: One for each task slot by default. With fewer slots, there are fewer workers.
        start_timeout: Seconds to wait while there is no worker.
        nics: Network interfaces, on the first of which the driver listens for remote workers.
            By default it listens where Spark's own driver does.
        verbose: 0 hides what builders and callbacks print.
        heartbeat_timeout: Seconds of silence after which a worker is replaced.

    `LocalBackend` describes the arguments for reading.

    >>> backend = SparkBackend(spark, num_workers=4)
    """

    _shares_slots = True

    def __init__(
        self,
        spark_context: Any = None,
        num_workers: int | None = None,
        start_timeout: float = 600,
        disk_cache_size_gb: float = 10,
        data_readers_pool_type: Literal["thread", "process"] = "thread",
        num_data_readers: int = 10,
        nics: str | Sequence[str] | None = None,
        verbose: int = 1,
        *,
        reader: Literal["arrow", "petastorm"] = "arrow",
        prefetch: int = 8,
        memory_cache_gb: float = 2,
        heartbeat_timeout: float = 30,
    ) -> None:
        reading = Reading(
            reader,
            prefetch,
            num_data_readers,
            memory_cache_gb,
            disk_cache_size_gb,
            data_readers_pool_type,
        )
        super().__init__(num_workers, start_timeout, heartbeat_timeout, verbose, reading)
        self._address = None if nics is None else address_of(nics)
        try:
            from cerebro.backend.spark_cluster import Cluster
        except ImportError as error:
            raise ConfigError(
                "SparkBackend needs pyspark: install Cerebro with its spark extra, or use "
                f"LocalBackend. ({error})"
            ) from error
        self._cluster = Cluster(spark_context)

    def _plan(self) -> Plan:
        from cerebro.backend.spark_task import WorkerTask

        cluster = self._cluster
        slots = cluster.wait_for_slots(self._asked, self._start_timeout)
        workers = self._asked or slots
        if not cluster.grows:
            workers = workers_within(workers, slots, "Spark", "task slot")
        listen_on, dial = (self._address,) * 2 if self._address else cluster.driver_addresses()
        return Plan(
            workers,
            partial(WorkerTask, cluster),
            self._start_timeout,
            self._heartbeat_timeout,
            cluster.cores_for_each(workers),
            listen_on,
            dial,
        )

    def _source(self, store: OpenStore, data: Any, wanted: Wanted) -> Source:
        if isinstance(data, str | os.PathLike):
            frame = self._cluster.read_parquet(Files.at(store, data))
            data = data if frame is None else frame
        return super()._source(store, data, wanted)

    def _map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self._cluster.map(function, items, self._start_timeout)

    @contextmanager
    def _workers(self, plan: Plan) -> Iterator[Pool]:
        with self._cluster.without_progress_bar(), super()._workers(plan) as pool:
            yield pool


@contextmanager
def spark_session(name: str, master: str | None, settings: dict[str, str]) -> Iterator[Any]:
    """A session for one job. Under spark-submit, it has that command's settings too."""
    try:
        from pyspark.sql import SparkSession
    except ImportError as error:
        raise ConfigError('Spark needs an extra: pip install "cerebro-hopper[spark]"') from error
    quiet = {"spark.log.level": "ERROR", "spark.ui.showConsoleProgress": "false"}
    builder = SparkSession.builder.appName(name)
    for key, value in (quiet | settings | ({"spark.master": master} if master else {})).items():
        builder = builder.config(key, value)
    try:
        session = builder.getOrCreate()
    except Exception as error:  # no Java, or anything that the JVM may say
        from cerebro.backend.spark_cluster import first_line

        raise SearchFailed(f"Spark did not start. It needs Java 17. {first_line(error)}") from error
    try:
        yield session
    finally:
        with suppress(Exception):  # the signal that ends a job may have ended the JVM too
            session.stop()
