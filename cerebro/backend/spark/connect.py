"""A Spark application on a server, reached through a Spark Connect session.

Such a session has no `SparkContext`, no RDD and no count of slots, so each job is a query.
"""

import hashlib
import os
import pickle
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark import TaskContext
from pyspark.resource import ExecutorResourceRequests, ResourceProfileBuilder, TaskResourceRequests

from cerebro.backend.network import LOOPBACK, find_route_address, is_own
from cerebro.backend.slots import fit_workers
from cerebro.backend.spark.cluster import SparkCluster, SparkJob, StartJob, portable_call
from cerebro.backend.spark.settings import SparkSettings
from cerebro.comm.acceptor import Acceptor
from cerebro.comm.standby import stand_by
from cerebro.errors import ConfigError, SearchFailed

_GPU_DETAILS = "discoveryScript", "vendor"
_PROGRESS_BAR = "SPARK_CONNECT_PROGRESS_BAR_ENABLED"


class _Scouted(NamedTuple):
    """What a task found: its host, why it cannot reach the driver, and whether it has a GPU."""

    host: str
    fault: str | None
    has_gpu: bool


class ConnectCluster(SparkCluster):
    """The application of a Spark Connect session. Cerebro's driver is the session's client."""

    counts_slots = False

    def __init__(self, session: Any) -> None:
        if not hasattr(session, "registerProgressHandler"):
            raise ConfigError(
                'Spark Connect needs pyspark 4 or later: pip install "cerebro-hopper[connect]"'
            )
        self._session = session

    @property
    def session(self) -> Any:
        return self._session

    @property
    def settings(self) -> SparkSettings:
        if self._session.is_stopped:
            raise ConfigError("The Spark session has been stopped. Make a backend on a new one.")
        return SparkSettings(self._session.conf.getAll)

    def slots(self) -> int:
        return self.settings.most_slots or 0

    def workers_for(self, wanted: int | None, timeout: float) -> int:
        assert wanted is not None
        return fit_workers(wanted, self.slots() or wanted, "Spark", "task slot")

    def driver_addresses(self) -> tuple[str, str]:
        settings, address = (
            self.settings,
            find_route_address([self._session.client.host.strip("[]")]),
        )
        host = settings.values.get("spark.driver.host", "").strip("[]")
        if address == LOOPBACK and host and not settings.on_one_machine:
            # The server is on this machine, or behind a tunnel, but its executors are not.
            address = host if is_own(host) else find_route_address([host])
        return address, address

    def job(
        self, function: Callable[[Any], Any], items: Sequence[Any], title: str, profile: Any = None
    ) -> SparkJob:
        query = self._session.range(0, len(items), 1, len(items))  # a row for each task
        run = _make_task(portable_call(partial(_call_on_one, function, items)))
        results = partial(query.mapInArrow, run, "number long, result binary", profile=profile)
        return _QueryJob(self._session, results, title)

    def worker_jobs(self, listen_on: str, dial: str, timeout: float) -> StartJob:
        with closing(Acceptor(listen_on)) as acceptor:
            (found,) = self.map(_scout, [(dial, acceptor.port, acceptor.secret)], timeout)
        if found.fault:
            raise SearchFailed(
                f"Spark's executor on {found.host} cannot reach this machine at {dial}: "
                f"{found.fault}. With Spark Connect, workers dial the client. Set the backend's "
                "nics to an interface that executors can reach, and let them in on any port. From "
                "behind NAT, a tunnel or a proxy, run the client on the cluster's network instead."
            )
        return partial(self.job, profile=None if found.has_gpu else self._gpu_profile())

    def share(self, content: bytes) -> Callable[[], bytes]:
        """Uploads `content` in chunks, as a file of the session. A query holds only 128 MiB."""
        name = f"cerebro-{hashlib.sha256(content).hexdigest()}"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, name).write_bytes(content)
            self._session.addArtifact(str(Path(folder, name)), file=True)

        def read() -> bytes:
            from pyspark import SparkFiles  # which a client alone may lack

            return Path(SparkFiles.get(name)).read_bytes()

        return read

    @contextmanager
    def without_progress_bar(self) -> Iterator[None]:
        shown = os.environ.pop(_PROGRESS_BAR, None)  # the pyspark shell sets it
        try:
            yield
        finally:
            if shown is not None:
                os.environ[_PROGRESS_BAR] = shown

    def _gpu_profile(self) -> Any:
        """A `ResourceProfile` that gives a task a GPU; None if the executors have none."""
        settings, gpu = self.settings, "spark.executor.resource.gpu"
        gpus = int(settings.number(f"{gpu}.amount", 0))
        if not gpus:
            return None
        task = TaskResourceRequests().cpus(settings.task_cpus)
        task.resource("gpu", settings.number("spark.task.resource.gpu.amount", 1))
        builder = ResourceProfileBuilder().require(task)
        if settings.allocates_dynamically:  # Spark then starts executors for the profile alone
            script, vendor = (settings.values.get(f"{gpu}.{k}", "") for k in _GPU_DETAILS)
            cores = int(settings.number("spark.executor.cores", gpus * settings.task_cpus))
            executor = ExecutorResourceRequests().cores(cores)
            builder.require(executor.resource("gpu", gpus, script, vendor))
        profile = builder.build
        profile.id  # noqa: B018  # registers it, which only a thread with an active session can
        return profile


class _QueryJob(SparkJob):
    """A query with a tag of its own, whose rows are numbered and pickled results.

    The query is made in the job's thread, since even that waits for the server.
    """

    def __init__(self, session: Any, make_query: Callable[[], Any], title: str) -> None:
        self._session, self._make_query, self._title = session, make_query, title
        self._started = False
        super().__init__()

    def _collect(self) -> list[Any]:
        own = threading.current_thread()

        def note_progress(stages: Any, inflight_tasks: int, **_: Any) -> None:
            if threading.current_thread() is own:  # every query of the session reports here
                self._started |= bool(inflight_tasks or any(s.num_completed_tasks for s in stages))

        self._session.addTag(self._name)  # tags belong to the thread
        self._session.addTag(f"Cerebro: {self._title}")
        self._session.registerProgressHandler(note_progress)
        try:
            return [pickle.loads(result) for _, result in sorted(self._make_query().collect())]
        finally:
            self._session.removeProgressHandler(note_progress)

    def _has_started(self) -> bool:
        return self._started

    def _interrupt(self) -> None:
        if not self._session.is_stopped:
            self._session.interruptTag(self._name)


def _make_task(call: Callable[[int], Any]) -> Callable[[Any], Iterator[pa.RecordBatch]]:
    """A function for `mapInArrow`, which calls `call` on each number. It is pickled by value."""

    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for number in [number for batch in batches for number in batch["id"].to_pylist()]:
            result = pickle.dumps(call(number))
            yield pa.RecordBatch.from_pydict({"number": [number], "result": [result]})

    return run


def _call_on_one(function: Callable[[Any], Any], items: Sequence[Any], number: int) -> Any:
    return function(items[number])


def _scout(driver: tuple[str, int, bytes]) -> _Scouted:
    context, fault = TaskContext.get(), None
    assert context is not None
    try:
        stand_by(*driver, launch=0)
    except OSError as error:
        fault = str(error) or "timed out"
    return _Scouted(socket.gethostname(), fault, "gpu" in context.resources())
