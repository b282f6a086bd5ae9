"""What a Spark application's settings say of its executors. It needs no Spark."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from cerebro.comm.messages import Grant

_MOST_BY_DEFAULT = 8  # a cluster that may grow to a thousand slots is not asked for them all
_DATABRICKS = "spark.databricks.clusterUsageTags"
_KUBERNETES_FACTOR = "spark.kubernetes.memoryOverheadFactor"


@dataclass(frozen=True)
class SparkSettings:
    """A Spark application's settings, read with Spark's own defaults."""

    values: Mapping[str, str]

    @property
    def master(self) -> str:
        return self.values.get("spark.master", "")

    @property
    def on_one_machine(self) -> bool:
        return self.master.startswith("local")

    @property
    def in_one_jvm(self) -> bool:
        return bool(re.fullmatch(r"local(\[.*\])?", self.master))

    @property
    def in_containers(self) -> bool:
        """Whether executors are YARN's containers or Kubernetes's pods, which have fixed sizes."""
        return self.master == "yarn" or self.master.startswith("k8s://")

    @property
    def allocates_dynamically(self) -> bool:
        return self._is_on("spark.dynamicAllocation.enabled") and not self.in_one_jvm

    @property
    def grows(self) -> bool:
        """Whether executors are added when tasks wait."""
        return self.allocates_dynamically or self._autoscales

    @property
    def copies_lone_tasks(self) -> bool:
        """Whether Spark speculates even on a job of one task, such as a worker's."""
        has_threshold = "spark.speculation.task.duration.threshold" in self.values
        return self._is_on("spark.speculation") and has_threshold and not self.in_one_jvm

    @property
    def task_cpus(self) -> int:
        return max(1, int(self.number("spark.task.cpus", 1)))

    @property
    def slots_per_executor(self) -> int | None:
        """An executor's task slots; None if it takes its whole machine, and no GPU limits it."""
        limits = []
        if cores := self.number("spark.executor.cores", int(self.in_containers)):
            limits.append(int(cores / self.number("spark.task.cpus", 1)))
        gpus = self.number("spark.executor.resource.gpu.amount", 0)
        if gpus and (each := self.number("spark.task.resource.gpu.amount", 0)):
            limits.append(int(gpus // each if each >= 1 else gpus * math.floor(1 / each)))
        return max(1, min(limits)) if limits else None

    @property
    def most_slots(self) -> int | None:
        """How many tasks can run once all executors are up; None if no setting says."""
        if threads := re.fullmatch(r"local(?:\[(\d+)(?:,.*)?\])?", self.master):
            return max(1, int(threads[1] or 1) // self.task_cpus)
        executors, each = self._most_executors, self.slots_per_executor
        return executors * each if executors and each else None

    def default_workers(self, slots_now: int) -> int:
        """How many workers to ask of a cluster that grows, and now has `slots_now`."""
        keys = ("dynamicAllocation.minExecutors", "dynamicAllocation.initialExecutors")
        initial = max(int(self.number(f"spark.{key}", 0)) for key in (*keys, "executor.instances"))
        each = self.slots_per_executor or 1
        most = (self._most_executors or _MOST_BY_DEFAULT) * each
        return max(slots_now, initial * each, min(most, _MOST_BY_DEFAULT))

    def grant(self, workers: int, slots: int) -> Grant:
        """What Spark sets aside for each of `workers`. In local mode they share all the `slots`."""
        cores = self.task_cpus * (max(1, slots / workers) if self.in_one_jvm else 1)
        together = workers if self.on_one_machine else min(workers, self.slots_per_executor or 1)
        if not self.in_containers:  # nothing enforces an executor's overhead
            return Grant(cores, workers=together)
        memory, setting = self._overhead, "spark.executor.memoryOverhead"
        is_python = self.values.get("spark.kubernetes.resource.type") == "python"
        is_python = is_python or self._is_on("spark.yarn.isPython")
        if is_python and (own := self._size("spark.executor.pyspark.memory", "0")):
            memory, setting = memory + own, f"{setting} plus spark.executor.pyspark.memory"
        return Grant(cores, memory=memory, memory_setting=setting, workers=together)

    def number(self, key: str, default: float) -> float:
        return float(self.values.get(key, default))

    @property
    def _autoscales(self) -> bool:
        """Databricks adds machines of its own accord, with Spark's dynamic allocation off."""
        return self.values.get(f"{_DATABRICKS}.clusterScalingType") == "autoscaling"

    @property
    def _most_executors(self) -> int:
        """0 if there is no limit."""
        if self._autoscales:
            return int(self.number(f"{_DATABRICKS}.clusterMaxWorkers", 0))
        if self.allocates_dynamically:
            return int(self.number("spark.dynamicAllocation.maxExecutors", 0))
        return int(self.number("spark.executor.instances", 2)) if self.in_containers else 0

    @property
    def _overhead(self) -> int:
        """The bytes that an executor's container has beyond the JVM's heap."""
        if "spark.executor.memoryOverhead" in self.values:
            return self._size("spark.executor.memoryOverhead", "0")
        # For a Python program in cluster mode, Spark on Kubernetes itself sets this one to 0.4.
        usual = 0.1 if self.master == "yarn" else self.number(_KUBERNETES_FACTOR, 0.1)
        factor = self.number("spark.executor.memoryOverheadFactor", usual)
        mebibytes = int(factor * (self._size("spark.executor.memory", "1g") >> 20))
        return max(mebibytes << 20, self._size("spark.executor.minMemoryOverhead", "384m"))

    def _size(self, key: str, default: str) -> int:
        """The bytes of a size such as "2g" or "512MB". A bare number is of mebibytes."""
        text = self.values.get(key, default).strip().lower()
        unit = text.lstrip("0123456789")
        return int(text.removesuffix(unit)) << 10 * "bkmgtp".index(unit[:1] or "m")

    def _is_on(self, key: str) -> bool:
        return self.values.get(key, "").strip().lower() == "true"
