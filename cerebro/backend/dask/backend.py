"""`DaskBackend`, and a client for one job. Dask is imported only when one is made."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from cerebro.backend.base import Backend
from cerebro.backend.engine import EngineOptions
from cerebro.backend.local import default_workers
from cerebro.backend.network import address_of
from cerebro.data.loading.options import ReadOptions
from cerebro.errors import ConfigError, SearchFailed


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
        reading = ReadOptions(
            reader,
            prefetch,
            num_data_readers,
            memory_cache_gb,
            disk_cache_size_gb,
            data_readers_pool_type,
        )
        options = EngineOptions(num_workers, start_timeout, heartbeat_timeout, verbose, reading)
        options = options.checked()
        address = None if nics is None else address_of(nics)
        try:
            from cerebro.backend.dask.cluster import Cluster
            from cerebro.backend.dask.engine import DaskEngine
        except ImportError as error:
            raise _no_dask(error) from error
        super().__init__(DaskEngine(Cluster(client, options.start_timeout), address, options))


@contextmanager
def dask_client(address: str | None, workers: int | None) -> Iterator[Any]:
    """A client for one job. Without an address, the job also gets a cluster on this machine."""
    try:
        from distributed import Client

        from cerebro.backend.dask.private_cluster import start_private_cluster
    except ImportError as error:
        raise _no_dask(error) from error
    if address and "@" in address:  # Dask would take it for a host's name, and log it
        raise ConfigError(
            '"backend.address" has a user or a password, which Dask does not take. Remove it, and '
            "give the scheduler's TLS keys in Dask's own configuration."
        )
    with ExitStack() as stack:
        cluster = address or stack.enter_context(
            start_private_cluster(workers or default_workers())
        )
        try:
            client = Client(cluster, set_as_default=False)
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f'"backend.address" must be like "tcp://scheduler:8786"; got {address!r} ({error}).'
            ) from None
        except OSError as error:
            raise SearchFailed(
                f"No Dask scheduler answers at {address}: {error}. Start it, or leave out "
                '"backend.address" to run on this machine.'
            ) from None
        yield stack.enter_context(client)


def _no_dask(error: ImportError) -> ConfigError:
    return ConfigError(f'Dask needs an extra: pip install "cerebro-hopper[dask]" ({error})')
