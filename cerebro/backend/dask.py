"""Workers as long-lived Dask tasks."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, TypeVar

from cerebro.backend.base import Backend
from cerebro.backend.engines import engine_of
from cerebro.backend.local import LocalBackend
from cerebro.backend.network import LOOPBACK, address_facing, address_of
from cerebro.backend.pool import Plan
from cerebro.backend.slots import workers_within
from cerebro.data.reading import Reading
from cerebro.data.source import Source, Wanted
from cerebro.errors import ConfigError, SearchFailed
from cerebro.storage.open_store import OpenStore

T = TypeVar("T")
R = TypeVar("R")


class DaskBackend(Backend):
    """Runs each worker as a child of a Dask worker, and ends them all when `fit` returns.

    Args:
        client: A `distributed.Client`; the current one by default.
        num_workers: One for each Dask worker by default, and at most one for each of their threads.
        nics: Network interfaces, on the first of which the driver listens for remote workers.
            By default it listens on the one that leads to them.
        start_timeout: Seconds to wait while there is no worker.
        heartbeat_timeout: Seconds of silence after which a worker is replaced.
        verbose: 0 hides what builders and callbacks print.

    `LocalBackend` describes the arguments for reading, and keeping workers warm in a `with` block.

    >>> backend = DaskBackend(Client("tcp://scheduler:8786"))
    """

    def __init__(
        self,
        client: Any = None,
        num_workers: int | None = None,
        *,
        nics: str | Sequence[str] | None = None,
        reader: Literal["arrow", "petastorm"] = "arrow",
        prefetch: int = 8,
        num_data_readers: int = 10,
        memory_cache_gb: float = 2,
        disk_cache_size_gb: float = 10,
        data_readers_pool_type: Literal["thread", "process"] = "thread",
        start_timeout: float = 600,
        heartbeat_timeout: float = 30,
        verbose: int = 1,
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
            from cerebro.backend.dask_cluster import Cluster
        except ImportError as error:
            raise _no_dask(error) from error
        self._cluster = Cluster(client, self._start_timeout)

    def _plan(self) -> Plan:
        from cerebro.backend.dask_task import Seats, WorkerTask

        cluster = self._cluster
        hosts = cluster.ready_hosts(self._asked)
        threads = [host.threads for host in hosts]
        workers = workers_within(self._asked or len(hosts), sum(threads), "Dask", "thread")
        cores = max(
            share
            for share in range(1, min(threads) + 1)
            if sum(count // share for count in threads) >= workers
        )
        address = self._address or address_facing(host.machine for host in hosts)
        return Plan(
            workers,
            partial(WorkerTask, cluster, Seats(cores)),
            self._start_timeout,
            self._heartbeat_timeout,
            cores,
            address,
            address,
        )

    def _source(self, store: OpenStore, data: Any, wanted: Wanted) -> Source:
        """A Dask DataFrame is prepared on this cluster, even if another client is current."""
        from cerebro.backend import dask_tables

        if engine_of(data) is dask_tables:
            return dask_tables.source(store, data, wanted, self._cluster)
        return super()._source(store, data, wanted)

    def _map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self._cluster.map(function, items)


@contextmanager
def dask_client(address: str | None, workers: int | None) -> Iterator[Any]:
    """A client for one job. Without an address, the job also gets a cluster on this machine."""
    try:
        from distributed import Client, LocalCluster
    except ImportError as error:
        raise _no_dask(error) from error
    with ExitStack() as stack:
        cluster = address or stack.enter_context(
            LocalCluster(
                n_workers=LocalBackend(workers)._plan().workers,
                processes=False,  # training is in processes of its own in any case
                protocol="tcp",
                host=LOOPBACK,
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},  # or it takes port 8787
                memory_limit=0,
                silence_logs=logging.ERROR,
            )
        )
        try:
            client = Client(cluster, set_as_default=False)
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f'"backend.address" must be like "tcp://scheduler:8786"; got {address!r} ({error}).'
            ) from error
        except OSError as error:
            raise SearchFailed(
                f"No Dask scheduler answers at {address}: {error}. Start it, or leave out "
                '"backend.address" to run on this machine.'
            ) from error
        yield stack.enter_context(client)


def _no_dask(error: ImportError) -> ConfigError:
    return ConfigError(f'Dask needs an extra: pip install "cerebro-hopper[dask]" ({error})')
