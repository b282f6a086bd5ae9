"""Workers as long-lived Dask tasks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from cerebro.backend.dask.cluster import DaskCluster
from cerebro.backend.dask.source import open_frame
from cerebro.backend.dask.task import DaskTask, Seats
from cerebro.backend.engine import Engine, EngineOptions
from cerebro.backend.network import find_route_address
from cerebro.backend.pool import Plan
from cerebro.backend.slots import fit_workers
from cerebro.comm.messages import Grant
from cerebro.data.sources.source import ColumnRequest, Source
from cerebro.data.sources.tables import is_instance
from cerebro.storage.open_store import OpenStore

T = TypeVar("T")
R = TypeVar("R")


class DaskEngine(Engine):
    """Launches each worker in a Dask task.

    `address` is where the driver listens for workers, if the user has chosen that.
    """

    def __init__(self, cluster: DaskCluster, address: str | None, options: EngineOptions) -> None:
        super().__init__(options)
        self._cluster = cluster
        self._address = address

    def plan(self, wait_s: float | None = None) -> Plan:
        cluster = self._cluster
        hosts = cluster.ready_hosts(self.options.num_workers, wait_s or self.options.start_timeout)
        threads = [host.threads for host in hosts]
        workers = fit_workers(
            self.options.num_workers or len(hosts), sum(threads), "Dask", "thread"
        )
        cores = max(
            share
            for share in range(1, min(threads) + 1)
            if sum(count // share for count in threads) >= workers
        )
        on_each = math.ceil(workers / len(hosts))
        address = self._address or find_route_address(host.machine for host in hosts)
        return Plan(
            workers,
            partial(DaskTask, cluster, Seats(cores)),
            self.options.start_timeout,
            self.options.heartbeat_timeout,
            Grant(max(cores, min(threads) / on_each), workers=on_each),
            address,
            address,
        )

    def source(self, store: OpenStore, data: Any, columns: ColumnRequest) -> Source:
        """The user's table, opened to be prepared.

        A Dask DataFrame is prepared on this cluster, even if another client is current.
        """
        if is_instance(data, "dask.dataframe", "DataFrame"):
            return open_frame(store, data, columns, self._cluster)
        return super().source(store, data, columns)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self._cluster.map(function, items)
