"""`DaskBackend`, and a client for one job. Dask is imported only when one is made."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

from cerebro.backend.base import Backend
from cerebro.backend.engine import Engine
from cerebro.backend.local import default_workers
from cerebro.backend.network import find_interface_address
from cerebro.checks import require_extra
from cerebro.errors import ConfigError, SearchFailed


@dataclass(eq=False, repr=False)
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

    client: Any = None
    num_workers: int | None = None
    _: KW_ONLY
    nics: str | Sequence[str] | None = None

    def _make_engine(self) -> Engine:
        options = self._check_options(self.num_workers)
        address = None if self.nics is None else find_interface_address(self.nics)
        with require_extra("dask", "Dask"):
            from cerebro.backend.dask.cluster import DaskCluster
            from cerebro.backend.dask.engine import DaskEngine
        return DaskEngine(DaskCluster(self.client, options.start_timeout), address, options)


@contextmanager
def dask_client(address: str | None, workers: int | None) -> Iterator[Any]:
    """A client for one job. Without an address, the job also gets a cluster on this machine."""
    with require_extra("dask", "Dask"):
        from distributed import Client

        from cerebro.backend.dask.private_cluster import start_private_cluster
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
