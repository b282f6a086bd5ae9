"""Workers as processes on this machine."""

from cerebro.backend.base import Backend
from cerebro.backend.pool import Plan
from cerebro.worker.devices import visible_cores, visible_gpus
from cerebro.worker.process import WorkerProcess

_MOST_BY_DEFAULT = 8  # each worker holds its own TensorFlow


class LocalBackend(Backend):
    """Runs a search in local processes. It needs neither Spark nor Java.

    Args:
        num_workers: By default one for each GPU, or else one for each core, up to 8.
        start_timeout: Seconds to wait while there is no worker.
        heartbeat_timeout: Seconds of silence after which a worker is replaced.
        verbose: 0 hides what builders and callbacks print.

    As a context manager it keeps its workers warm between searches:

    >>> with LocalBackend(2) as backend:
    ...     coarse = GridSearch(backend, store, build, coarse_space, 2).fit(df)
    ...     fine = GridSearch(backend, store, build, fine_space, 10).fit(df)
    """

    def __init__(
        self,
        num_workers: int | None = None,
        *,
        start_timeout: float = 600,
        heartbeat_timeout: float = 30,
        verbose: int = 1,
    ) -> None:
        super().__init__(num_workers, start_timeout, heartbeat_timeout, verbose)

    def plan(self) -> Plan:
        workers = self._asked or len(visible_gpus()) or min(len(visible_cores()), _MOST_BY_DEFAULT)
        return Plan(workers, WorkerProcess, self.start_timeout, self.heartbeat_timeout)
