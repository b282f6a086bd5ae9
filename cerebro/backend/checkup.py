"""`Backend.check`: start the workers, and ask each what it has and whether it reaches the store."""

import importlib.metadata
import importlib.util
import platform
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty

from cerebro.backend.engine import Engine
from cerebro.backend.pool import Heard, Joined, Link, Lost, Pool
from cerebro.checks import counted, listed
from cerebro.errors import SearchFailed, StoreError
from cerebro.space.tree import Space
from cerebro.storage.open_store import OpenStore
from cerebro.training import frameworks
from cerebro.usercode.code import Builder, UserCode
from cerebro.worker.memory import in_gb
from cerebro.worker.messages import Answer, Inspect
from cerebro.worker.resources import Description

# A builder is pickled by value, and a model is saved by one process and loaded by another.
_MUST_AGREE = ("python", "keras", "tensorflow", "jax", "torch")
_LIBRARIES = ("cerebro", "numpy", "pandas", "pyarrow", *_MUST_AGREE[1:])
_SHARE_THE_STORE = (
    "Every machine must see the store at the same path: use a shared mount, or a URI such as "
    "s3://BUCKET/FOLDER or hdfs://HOST/FOLDER."
)


@dataclass(frozen=True)
class WorkerReport:
    """What one worker has, and what it reaches. What it did not live to tell is None.

    Attributes:
        worker: Its number.
        reaches_driver: Whether it has connected to the driver.
        reaches_store: Whether it reads and writes the same store as the driver.
        host: Its machine's name.
        device: Its GPU or its cores.
        threads: How many it trains with.
        memory: The bytes that it may use.
        memory_source: What sets that limit.
        versions: Those of Python and of each library, by name.
        faults: What is wrong with it, each with its fix.
    """

    worker: int
    reaches_driver: bool = False
    reaches_store: bool | None = None
    host: str | None = None
    device: str | None = None
    threads: int | None = None
    memory: int | None = None
    memory_source: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    faults: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.threads is None or self.memory is None:
            state = "reaches the driver, and said no more" if self.reaches_driver else "not started"
            return f"Worker {self.worker}: {state}"
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return (
            f"Worker {self.worker} on {self.host}: {self.device}, "
            f"{counted(self.threads, 'thread')}, {in_gb(self.memory)} of {self.memory_source}\n"
            f"  reaches the driver{' and' if self.reaches_store else ', but not'} the store\n"
            f"  {versions}"
        )


@dataclass(frozen=True)
class CheckReport:
    """What a backend's `check` has found. `str` gives it as it is printed.

    Attributes:
        workers: A `WorkerReport` for each worker.
        faults: All faults, each once and with its fix.
    """

    workers: tuple[WorkerReport, ...]
    faults: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether there is no fault."""
        return not self.faults

    def __repr__(self) -> str:
        found = counted(len(self.workers), "worker"), counted(len(self.faults), "fault")
        return f"<CheckReport: {', '.join(found)}>"

    def __str__(self) -> str:
        faults = [f"FAULT: {fault}" for fault in self.faults] or ["No fault was found."]
        return "\n".join([*map(str, self.workers), *faults])


def check(
    engine: Engine, store: OpenStore, builder: Builder | None, timeout_s: float
) -> CheckReport:
    deadline, setup = (
        time.monotonic() + timeout_s,
        frameworks.read_setup(_choose_frameworks(builder)),
    )
    try:
        with (
            _make_temporary_folder(store) as folder,
            engine.workers(engine.plan(timeout_s), setup) as pool,
        ):
            heard = _collect_reports(pool, store, folder, deadline)
            workers = [_confirm(each, store, folder) for each in heard]
    except SearchFailed as error:
        return CheckReport((), (str(error),))
    except StoreError as error:
        return CheckReport((), (f"The driver cannot write to the store. {error}",))
    sufferers = defaultdict(list)
    for each in workers:
        for fault in each.faults:
            sufferers[fault].append(each.worker)
    faults = (
        f"Worker{'s' * (len(numbers) > 1)} {listed(numbers)}: {fault}"
        for fault, numbers in sufferers.items()
    )
    return CheckReport(tuple(workers), tuple(faults))


def _choose_frameworks(builder: Builder | None) -> tuple[str, ...]:
    if builder is not None:
        return frameworks.find_used(UserCode(builder, Space({})))
    return tuple(filter(importlib.util.find_spec, frameworks.BUILT_IN))[:1]


@contextmanager
def _make_temporary_folder(store: OpenStore) -> Iterator[str]:
    """A passing folder in the store, with a file from the driver."""
    folder = f"{store.prefix_path}/_check-{uuid.uuid4().hex}"
    store.write(f"{folder}/driver", b"driver")
    try:
        yield folder
    finally:
        store.delete(folder)


def _collect_reports(
    pool: Pool, store: OpenStore, folder: str, deadline: float
) -> list[WorkerReport]:
    """A report of each worker, from its answer, its first loss, or its silence."""
    news, reports = pool.subscribe(), dict[int, WorkerReport]()
    asked: dict[int, Link] = {}
    try:
        with suppress(Empty):
            while len(reports) < pool.plan.workers:
                match news.get(timeout=max(deadline - time.monotonic(), 0)):
                    case Joined(link) if link.place.worker not in reports:
                        worker = link.place.worker
                        asked[worker] = link
                        link.send(Inspect(worker, partial(_inspect, worker, store, folder)))
                    case Heard(Answer(worker, report)) if asked.pop(worker, None):
                        reports[worker] = report
                    case Lost(worker, reason) if worker not in reports:
                        joined = asked.pop(worker, None) is not None
                        reports[worker] = WorkerReport(worker, joined, faults=(_shorten(reason),))
    finally:
        pool.unsubscribe(list(asked.values()))
    return [reports.get(n) or _report_silence(n, asked.get(n)) for n in range(pool.plan.workers)]


def _shorten(reason: str) -> str:
    """How a worker ended, with only the last line of its output, which in a traceback says why."""
    first, *others = reason.splitlines()
    return " ".join(["It", first, *others[-1:]])


def _report_silence(worker: int, link: Link | None) -> WorkerReport:
    if link is None:
        fault = (
            "It did not start in time. Free some of the cluster, or lower num_workers. If the "
            "cluster is still adding machines, check again, or with a longer timeout."
        )
        return WorkerReport(worker, faults=(fault,))
    fault = "It did not answer in time. Let its machine reach the store, or use a longer timeout."
    place = link.place
    return WorkerReport(worker, True, host=place.host, device=place.device, faults=(fault,))


def _confirm(report: WorkerReport, store: OpenStore, folder: str) -> WorkerReport:
    """The report, with the faults that only the driver can see."""
    faults = list(report.faults)
    if report.reaches_store and not store.exists(f"{folder}/{report.worker}"):
        report = replace(report, reaches_store=False)
        faults.append(f"The driver does not see the file that it wrote. {_SHARE_THE_STORE}")
    for name in filter(report.versions.__contains__, _MUST_AGREE):
        theirs, own = report.versions[name], _read_version(name)
        if own and theirs.split(".")[:2] != own.split(".")[:2]:
            faults.append(f"It has {name} {theirs}, and the driver {own}. Install one on both.")
    return replace(report, faults=tuple(faults))


def _read_version(name: str) -> str | None:
    """The driver's version of a library, which it does not import."""
    with suppress(importlib.metadata.PackageNotFoundError):
        return platform.python_version() if name == "python" else importlib.metadata.version(name)
    return None


def _inspect(worker: int, store: OpenStore, folder: str, own: Description) -> WorkerReport:
    """Runs on the worker, which has loaded its framework."""
    versions = {name: sys.modules[name].__version__ for name in _LIBRARIES if sys.modules.get(name)}
    fault = _try_store(worker, store, folder)
    return WorkerReport(
        worker,
        reaches_driver=True,
        reaches_store=fault is None,
        host=own.host,
        device=own.device,
        threads=own.threads,
        memory=own.memory,
        memory_source=own.memory_source,
        versions={"python": platform.python_version()} | {k: str(v) for k, v in versions.items()},
        faults=(*own.faults, fault) if fault else own.faults,
    )


def _try_store(worker: int, store: OpenStore, folder: str) -> str | None:
    try:
        if store.read_if_present(f"{folder}/driver") is None:
            return f"It does not see the driver's files in {store.prefix_path}. {_SHARE_THE_STORE}"
        store.write(f"{folder}/{worker}", b"worker")
    except Exception as error:  # the report is the place for whatever it is
        return f"It cannot use the store. Give its machine and its user access to that. {error}"
    return None
