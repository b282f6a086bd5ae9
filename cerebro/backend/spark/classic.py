"""A Spark application whose driver is this process, reached through its `SparkContext`."""

import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

from pyspark.sql import SparkSession

from cerebro.backend.network import LOOPBACK
from cerebro.backend.slots import WAIT_LONGER, await_slots, fit_workers
from cerebro.backend.spark.cluster import SPARK_ERRORS, SparkCluster, SparkJob, portable_call
from cerebro.backend.spark.settings import SparkSettings
from cerebro.checks import counted
from cerebro.errors import ConfigError, SearchFailed

_PYTHON_LOCK = threading.RLock()
_MOST_ATTEMPTS = 100


class ClassicCluster(SparkCluster):
    """The application of a `SparkContext`."""

    def __init__(self, context: Any) -> None:
        self.context = context
        self._has_waited = False

    @property
    def session(self) -> Any:
        return SparkSession.builder.getOrCreate()

    @cached_property
    def settings(self) -> SparkSettings:
        return SparkSettings(dict(self.context.getConf().getAll()))

    def slots(self) -> int:
        scala = self.context._jsc.sc()
        return int(
            scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile())
        )

    def workers_for(self, wanted: int | None, timeout: float) -> int:
        if self.context._jsc is None:
            raise ConfigError("The SparkContext has been stopped. Make a backend on a new one.")
        settings = self.settings
        if settings.grows and wanted is None:
            workers = settings.default_workers(self.slots())
            warnings.warn(
                "This Spark cluster grows with its load, and num_workers is not given, so Cerebro "
                f"asks it for {counted(workers, 'worker')}. Set num_workers to choose.",
                stacklevel=3,
            )
            return workers
        if settings.grows or settings.in_containers:  # executors that are late will still come
            slots = max(self.slots(), settings.most_slots or wanted or 1)
        else:
            slots = self._await_slots(wanted, timeout)
        return fit_workers(wanted or slots, slots, "Spark", "task slot")

    def driver_addresses(self) -> tuple[str, str]:
        if self.settings.on_one_machine:
            return LOOPBACK, LOOPBACK
        host = self.settings.values["spark.driver.host"]
        bound = self.settings.values.get("spark.driver.bindAddress", host)
        return bound.strip("[]"), host.strip("[]")

    def job(self, function: Callable[[Any], Any], items: Sequence[Any], title: str) -> SparkJob:
        return _RddJob(
            self,
            portable_call(partial(_call_on_pickle, function)),
            list(map(pickle.dumps, items)),
            title,
        )

    def share(self, content: bytes) -> Callable[[], bytes]:
        broadcast = self.context.broadcast(content)
        return lambda: broadcast.value

    @contextmanager
    def without_progress_bar(self) -> Iterator[None]:
        scala, field = self.context._jsc.sc(), None
        with suppress(*SPARK_ERRORS):
            if scala.progressBar().isDefined():
                field = scala.getClass().getDeclaredField("_progressBar")
                field.setAccessible(True)
                scala.progressBar().get().stop()
        try:
            yield
        finally:
            if field is not None and self.context._jsc is not None:
                with suppress(*SPARK_ERRORS):
                    jvm = self.context._jvm
                    bar = jvm.org.apache.spark.ui.ConsoleProgressBar(scala)
                    field.set(scala, jvm.scala.Some(bar))

    @contextmanager
    def drivers_python(self) -> Iterator[None]:
        """Has tasks use this Python in local mode. Spark's default is the first on the PATH."""
        with _PYTHON_LOCK:
            chosen = self.context.pythonExec
            if self.settings.on_one_machine and chosen == "python3":
                self.context.pythonExec = sys.executable
            try:
                yield
            finally:
                self.context.pythonExec = chosen

    def _await_slots(self, wanted: int | None, timeout: float) -> int:
        """The slots, when executors have had time to register."""

        def enough(slots: int) -> bool:
            has_wanted = wanted is not None and slots >= wanted
            return self.settings.in_one_jvm or self._has_waited or has_wanted

        slots = await_slots(self.slots, enough, timeout)
        if not slots:
            raise SearchFailed(
                f"Spark had no task slot after {timeout:g} s. Check that the cluster has room for "
                f"this application's executors, or {WAIT_LONGER}."
            )
        self._has_waited = True
        return slots


class _RddJob(SparkJob):
    """A job over an RDD of pickled items, in a job group of its own."""

    def __init__(
        self, cluster: ClassicCluster, call: Callable[[bytes], Any], items: list[bytes], title: str
    ) -> None:
        self._cluster, self._context = cluster, cluster.context
        self._call, self._items, self._title = call, items, title
        self._executor: str | None = None
        super().__init__()

    def is_decommissioned(self) -> bool:
        with suppress(*SPARK_ERRORS):
            if self._executor is None and (task := self._first_task()):
                self._executor = task.executorId()
            if self._executor and (java := self._context._jsc):
                state = java.sc().taskScheduler().getExecutorDecommissionState(self._executor)
                return bool(state.isDefined())
        return False

    def first_failure(self) -> str | None:
        with suppress(*SPARK_ERRORS):
            task = self._first_task()
            if task and task.errorMessage().isDefined():
                return str(task.errorMessage().get())
        return None

    def _collect(self) -> list[Any]:
        self._context.setJobGroup(self._name, f"Cerebro: {self._title}")
        with self._cluster.drivers_python():
            rdd = self._context.parallelize(self._items, len(self._items)).map(self._call)
            rdd._jrdd  # noqa: B018  # reads the choice of Python
        return list(rdd.collect())

    def _has_started(self) -> bool:
        stages = map(self._context.statusTracker().getStageInfo, self._stages())
        return any(stage and stage.numActiveTasks + stage.numCompletedTasks for stage in stages)

    def _interrupt(self) -> None:
        if java := self._context._jsc:
            java.sc().cancelJobGroup(self._name)

    def _stages(self) -> list[int]:
        tracker = self._context.statusTracker()
        jobs = map(tracker.getJobInfo, tracker.getJobIdsForGroup(self._name))
        return [stage for job in jobs if job for stage in job.stageIds]

    def _first_task(self) -> Any:
        """Spark's record of the first attempt at a task, as its UI has it; None before that."""
        java = self._context._jsc
        for stage in self._stages() if java else ():
            tasks = java.sc().statusStore().taskList(stage, 0, _MOST_ATTEMPTS)
            for task in map(tasks.apply, range(tasks.size())):
                if not task.attempt():
                    return task
        return None


def _call_on_pickle(function: Callable[[Any], Any], item: bytes) -> Any:
    """Unpickles the item only now, when the executor has found Cerebro."""
    return function(pickle.loads(item))
