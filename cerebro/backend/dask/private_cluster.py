"""The Dask cluster of a job that names no scheduler. Only the job's own process can use it."""

import logging
import math
from typing import Any

import cryptography  # noqa: F401  # Dask makes keys with it, and would miss it only later
from dask.system import CPU_COUNT
from distributed import Scheduler, Security, SpecCluster, Worker

from cerebro.backend.network import LOOPBACK


class _WithoutHTTP:
    """Leaves out a node's web server, which shows its logs and tasks even with no dashboard."""

    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        pass


class _Scheduler(_WithoutHTTP, Scheduler):  # type: ignore[misc]
    pass


class _DaskWorker(_WithoutHTTP, Worker):  # type: ignore[misc]
    pass


def start_private_cluster(workers: int) -> SpecCluster:
    """Start a scheduler and workers that admit only peers with a key that is made for them.

    The workers are threads, with no nannies, since training has processes of its own in any case.
    """
    security = Security.temporary()
    node = {"host": LOOPBACK, "protocol": "tls", "security": security, "dashboard": False}
    worker = node | {"nthreads": math.ceil(CPU_COUNT / workers), "memory_limit": 0}
    return SpecCluster(
        scheduler={"cls": _Scheduler, "options": node | {"port": 0}},
        workers={number: {"cls": _DaskWorker, "options": worker} for number in range(workers)},
        security=security,
        silence_logs=logging.ERROR,
    )
