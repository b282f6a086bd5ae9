"""`SparkBackend`, and a session for one job. Spark is imported only when one is made."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

from cerebro.backend.base import Backend
from cerebro.backend.engine import Engine
from cerebro.backend.network import find_interface_address
from cerebro.checks import require_extra
from cerebro.errors import ConfigError


class SparkBackend(Backend):
    """Runs each worker in a Spark task, and frees the tasks when `fit` returns.

    Args:
        spark_context: A `SparkContext`, or a `SparkSession` that is classic or Spark Connect's;
            the active one by default.
        num_workers: One for each task slot by default. With fewer slots, there are fewer workers.
            Spark Connect requires it.
        start_timeout: Seconds to wait while there is no worker.
        nics: Network interfaces, on the first of which the driver listens for remote workers.
            By default it listens where Spark's own driver does, or on the route to a Connect
            server.
        verbose: 0 hides what builders and callbacks print.
        heartbeat_timeout: Seconds of silence after which a worker is replaced.

    `LocalBackend` describes the arguments for reading.

    >>> backend = SparkBackend(spark, num_workers=4)
    """

    def __init__(  # in the order that a script for cerebro-dl has
        self,
        spark_context: Any = None,
        num_workers: int | None = None,
        start_timeout: float = Backend.start_timeout,
        disk_cache_size_gb: float = Backend.disk_cache_size_gb,
        data_readers_pool_type: Literal["thread", "process"] = Backend.data_readers_pool_type,
        num_data_readers: int = Backend.num_data_readers,
        nics: str | Sequence[str] | None = None,
        verbose: int = Backend.verbose,
        *,
        reader: Literal["arrow", "petastorm"] = Backend.reader,
        prefetch: int = Backend.prefetch,
        memory_cache_gb: float = Backend.memory_cache_gb,
        heartbeat_timeout: float = Backend.heartbeat_timeout,
    ) -> None:
        self.spark_context, self.num_workers, self.nics = spark_context, num_workers, nics
        super().__init__(
            reader=reader,
            prefetch=prefetch,
            num_data_readers=num_data_readers,
            memory_cache_gb=memory_cache_gb,
            disk_cache_size_gb=disk_cache_size_gb,
            data_readers_pool_type=data_readers_pool_type,
            start_timeout=start_timeout,
            heartbeat_timeout=heartbeat_timeout,
            verbose=verbose,
        )

    def _make_engine(self) -> Engine:
        options = self._check_options(self.num_workers)
        address = None if self.nics is None else find_interface_address(self.nics)
        with require_extra("spark", "SparkBackend"):
            from cerebro.backend.spark.engine import SparkEngine
            from cerebro.backend.spark.sessions import find_cluster
        cluster = find_cluster(self.spark_context)
        if self.num_workers is None and not cluster.counts_slots:
            raise ConfigError(
                "num_workers is required with Spark Connect, which does not tell how many tasks "
                "its cluster can run. Give the number of workers that you want."
            )
        return SparkEngine(cluster, address, options)


def spark_session(
    name: str, master: str | None, settings: dict[str, str]
) -> AbstractContextManager[Any]:
    """A session for one job. Under spark-submit, it has that command's settings too.

    A `master` that begins with sc:// is a Spark Connect server. SPARK_REMOTE may name it instead.
    """
    with require_extra("spark", "Spark"):
        from cerebro.backend.spark.sessions import classic_session, connect_session
    url = master or os.environ.get("SPARK_REMOTE", "")
    if url.startswith("sc://") or ";" in url:  # the JVM would log a mistyped one, with its token
        return connect_session(url, settings)
    return classic_session(name, master, settings)
