"""What Cerebro asks of a Spark application, through the classic API or through Spark Connect."""

import pickle
import re
import sys
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pyspark.errors import PySparkException

import cerebro
from cerebro.backend.slots import WAIT_LONGER
from cerebro.backend.spark.settings import SparkSettings
from cerebro.credentials import hide_credentials
from cerebro.errors import CerebroError, SearchFailed

T = TypeVar("T")
R = TypeVar("R")

SPARK_ERRORS: tuple[type[Exception], ...] = (PySparkException,)
with suppress(ImportError):  # pyspark-client has no Py4J
    from py4j.protocol import Py4JError

    SPARK_ERRORS += (Py4JError,)
NEEDS_CEREBRO = (
    "Executors need Cerebro installed in the Python that PYSPARK_PYTHON names, and that must have "
    "the driver's minor version."
)
_CANCEL_S = 10
_GRPC_DETAILS = re.compile(r'<_\w+ of RPC .*?details = "(.*?)"\n', re.DOTALL)


class SparkJob(ABC):
    """A Spark job that runs in a thread, and can be cancelled alone. `future` gets its results."""

    def __init__(self) -> None:
        self.future: Future[list[Any]] = Future()
        self._name = f"cerebro-{uuid.uuid4().hex}"
        threading.Thread(target=self._run, daemon=True).start()

    def starts_within(self, timeout: float) -> bool:
        """Wait until a task has started or the job has ended. False if `timeout` comes first."""
        deadline = time.monotonic() + timeout
        while not (wait([self.future], 0.5).done or self._has_started()):
            if time.monotonic() > deadline:
                return False
        return True

    def cancel(self) -> None:
        """End the job. It returns in a few seconds, even if Spark does not answer."""
        if not self.future.done():
            threading.Thread(target=self._keep_interrupting, daemon=True).start()
            wait([self.future], _CANCEL_S)

    def is_decommissioned(self) -> bool:
        """Whether its first task is known to be on an executor that Spark means to give up."""
        return False

    def first_failure(self) -> str | None:
        """Spark's reason, if its first task is known to have failed. Spark may have retried it."""
        return None

    @abstractmethod
    def _collect(self) -> list[Any]:
        """Submit the job, and wait for its results."""

    @abstractmethod
    def _has_started(self) -> bool: ...

    @abstractmethod
    def _interrupt(self) -> None: ...

    def _run(self) -> None:
        try:
            self.future.set_result(self._collect())
        except Exception as error:
            self.future.set_exception(error)

    def _keep_interrupting(self) -> None:
        """Interrupts the job until it ends, since it may not have been submitted yet."""
        while not self.future.done():
            with suppress(*SPARK_ERRORS, OSError):
                self._interrupt()
            wait([self.future], 0.25)


class SparkCluster(ABC):
    """A Spark application. `find_cluster` makes the right kind for a session.

    Attributes:
        counts_slots: Whether it can always tell its slots, and so choose a number of workers.
    """

    counts_slots = True

    @property
    @abstractmethod
    def session(self) -> Any: ...

    @property
    @abstractmethod
    def settings(self) -> SparkSettings: ...

    @abstractmethod
    def slots(self) -> int:
        """How many tasks can run at once now; 0 if that is not known."""

    @abstractmethod
    def workers_for(self, wanted: int | None, timeout: float) -> int:
        """How many workers to ask for. It warns unless that is what the user would expect."""

    @abstractmethod
    def driver_addresses(self) -> tuple[str, str]:
        """The address on which the driver listens, and the one to which workers connect."""

    @abstractmethod
    def job(self, function: Callable[[Any], Any], items: Sequence[Any], title: str) -> SparkJob:
        """Start a job that calls `function` on each item, in a task each."""

    def worker_jobs(self, listen_on: str, dial: str, timeout: float) -> "StartJob":
        """What starts workers' jobs, in place of `job`. Raises if such workers would be no use."""
        return self.job

    @abstractmethod
    def share(self, content: bytes) -> Callable[[], bytes]:
        """Send `content` to each executor once. A task calls the result to get it."""

    @abstractmethod
    def without_progress_bar(self) -> AbstractContextManager[None]:
        """Hide Spark's progress bar, which it would draw for each worker across Cerebro's table."""

    def drivers_python(self) -> AbstractContextManager[None]:
        """Functions that are made within this run in this Python, where Cerebro can choose that."""
        return nullcontext()

    def map(self, function: Callable[[T], R], items: Sequence[T], timeout: float) -> list[R]:
        job = self.job(partial(_call_and_report, function), items, "check")
        try:
            if not job.starts_within(timeout):
                raise SearchFailed(
                    f"Spark ran no task in {timeout:g} s. Other jobs hold its slots, or the "
                    f"cluster has no room for an executor. Free some of it, or {WAIT_LONGER}."
                )
            results = job.future.result()
        except SPARK_ERRORS as error:
            raise SearchFailed(
                f"Spark's executors could not run a task. {NEEDS_CEREBRO} They must also see the "
                f"store. {str(error)[:2000]}"
            ) from error
        finally:
            job.cancel()
        for result in results:
            if isinstance(result, CerebroError):
                raise result
        return results


StartJob = Callable[[Callable[[Any], Any], Sequence[Any], str], SparkJob]


def first_line(error: Exception) -> str:
    """The line of Spark's error that says what went wrong. It is safe to show."""
    text = str(getattr(error, "java_exception", None) or error).strip()
    if from_grpc := _GRPC_DETAILS.match(text):
        text = from_grpc[1]
    return str(hide_credentials(text.partition("\n")[0]))


def portable_call(function: Callable[..., R]) -> Callable[..., R]:
    """Wraps `function` for an executor, which first puts this copy of Cerebro on its path.

    The wrapper is a closure, and so pickled by value: it needs no Cerebro to be installed there.
    """
    root, packed = str(Path(cerebro.__file__).parent.parent), pickle.dumps(function)

    def call(*arguments: Any) -> Any:
        if root not in sys.path:
            sys.path.append(root)
        return pickle.loads(packed)(*arguments)

    return call


def _call_and_report(function: Callable[[T], R], item: T) -> R | CerebroError:
    """Call `function`, and return a CerebroError rather than raise it.

    A task that raised would be retried, and bury the message in a Java trace.
    """
    try:
        return function(item)
    except CerebroError as error:
        return error
