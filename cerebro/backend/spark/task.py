"""One worker in one Spark job. In a shared job, one task's death would abort the others."""

import re
import threading
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace

from pyspark import TaskContext

from cerebro.backend.spark.cluster import NEEDS_CEREBRO, StartJob
from cerebro.comm.messages import Grant, Ticket
from cerebro.comm.standby import stand_by
from cerebro.worker.memory import killed_for_memory
from cerebro.worker.process import WorkerProcess

_LOOK_EVERY_S = 2
_REASON_S = 15  # YARN and Kubernetes take a while to tell Spark why an executor has gone
_LOST_EXECUTOR = "lost its Spark executor."
_OUT_OF_MEMORY = re.compile(r"OOMKilled|exceeding (physical )?memory limits")
_WRONG_PYTHON = re.compile(r"No module named|PYTHON_VERSION_MISMATCH|Cannot run program")
_PYTHONS_ERROR = re.compile(r"^[\w.]+Error: .*", re.MULTILINE)


class SparkTask:
    """The `WorkerHandle` of a worker in a Spark task."""

    def __init__(self, start: StartJob, ticket: Ticket) -> None:
        self._job = start(_host_worker, [ticket], "worker")
        self._grant = ticket.grant
        self._has_left = False
        threading.Thread(target=self._leave_if_decommissioned, daemon=True).start()

    def ending(self, wait_s: float | None) -> str | None:
        future = self._job.future
        if wait_s and self._grant.memory is not None:
            wait_s = max(wait_s, _REASON_S)
        if not wait([future], wait_s).done:
            reason = self._job.first_failure() if wait_s else None  # a retry may lack a slot
            return reason and explain_loss(reason, self._grant)
        if self._has_left:
            return "was on an executor that Spark is decommissioning."
        if error := future.exception():
            return explain_loss(str(getattr(error, "java_exception", None) or error), self._grant)
        ending = str(future.result()[0])
        reason = self._job.first_failure() if ending == _LOST_EXECUTOR else None
        return explain_loss(reason, self._grant) if reason else ending

    def stop(self) -> None:
        self._job.cancel()

    def _leave_if_decommissioned(self) -> None:
        """Cancels the job on an executor that Spark gives up, which would wait for it for ever."""
        while not wait([self._job.future], _LOOK_EVERY_S).done:
            if self._job.is_decommissioned():
                self._has_left = True
                self._job.cancel()


def explain_loss(reason: str, grant: Grant) -> str:
    """Spark's reason for a task's failure, in words that follow "It", with any known fix."""
    if _OUT_OF_MEMORY.search(reason):
        return killed_for_memory(grant)
    errors = _PYTHONS_ERROR.findall(reason)
    gist = errors[-1] if errors else reason.strip().partition("\n")[0]
    fix = f" {NEEDS_CEREBRO}" if _WRONG_PYTHON.search(gist) else ""
    return f"lost its Spark task: {gist.rstrip('.')}.{fix}"


def read_task_gpus() -> tuple[str, ...]:
    """The addresses of the GPUs that Spark has given the current task."""
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    return tuple(gpus.addresses) if gpus else ()


def _host_worker(ticket: Ticket) -> str | None:
    """Run a worker from a Spark task, and return how it ended.

    Spark reuses its Python processes and pins nothing, so the worker is a fresh child.

    A later attempt starts none: the driver, not Spark, starts replacements. It may be a speculative
    copy, whose end would have Spark kill the first, so it waits until that one's worker is gone.
    """
    context = TaskContext.get()
    assert context is not None
    if context.attemptNumber():
        with suppress(OSError):
            stand_by(ticket.host, ticket.port, bytes.fromhex(ticket.secret), ticket.launch)
        return _LOST_EXECUTOR
    process = WorkerProcess(replace(ticket, grant=replace(ticket.grant, gpus=read_task_gpus())))
    try:
        return process.ending(None)
    finally:
        process.stop()
