"""Workers as processes on this machine."""

from dataclasses import dataclass

from cerebro.backend.base import Backend
from cerebro.backend.engine import Engine
from cerebro.backend.pool import Plan
from cerebro.comm.messages import Grant
from cerebro.worker.devices import usable_cores
from cerebro.worker.gpus import visible_gpus
from cerebro.worker.process import WorkerProcess

_MOST_BY_DEFAULT = 8  # each worker loads its own copy of the framework


@dataclass(eq=False, repr=False)
class LocalBackend(Backend):
    """Runs a search in local processes. It needs neither Spark nor Java.

    Args:
        num_workers: By default one for each GPU, or else one for each core, up to 8.
        reader: "arrow", or "petastorm", which needs the extra of that name.
        prefetch: How many blocks of 4 MiB a worker may read ahead of training; 0 for none.
        num_data_readers: The most threads with which a worker reads.
        memory_cache_gb: The most decoded rows that a worker keeps, if it has the memory.
        disk_cache_size_gb: How much of a remote store's data a worker keeps on its disk.
        data_readers_pool_type: "thread", or for Petastorm "process".
        start_timeout: Seconds to wait while there is no worker.
        heartbeat_timeout: Seconds of silence after which a worker is replaced.
        verbose: 0 hides what builders and callbacks print.

    As a context manager it keeps its workers warm between searches:

    >>> with LocalBackend(2) as backend:
    ...     coarse = GridSearch(backend, store, build, coarse_space, 2).fit(df)
    ...     fine = GridSearch(backend, store, build, fine_space, 10).fit(df)
    """

    num_workers: int | None = None

    def _make_engine(self) -> Engine:
        return LocalEngine(self._check_options(self.num_workers))


class LocalEngine(Engine):
    """Starts each worker as a child of the driver."""

    plans_at_once = True
    passes_on_environment = True

    def plan(self, wait_s: float | None = None) -> Plan:
        options = self.options
        workers = options.num_workers or default_workers()
        timeouts = options.start_timeout, options.heartbeat_timeout
        return Plan(workers, WorkerProcess, *timeouts, Grant(workers=workers))


def default_workers() -> int:
    return len(visible_gpus()) or min(usable_cores(), _MOST_BY_DEFAULT)
