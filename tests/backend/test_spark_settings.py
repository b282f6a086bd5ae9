"""Clusters that cannot run here, by what Spark's source and the vendors' settings say of them."""

import traceback
import warnings

import pytest

from cerebro.backend.spark.backend import SparkBackend, spark_session
from cerebro.backend.spark.classic import ClassicCluster
from cerebro.backend.spark.settings import SparkSettings
from cerebro.backend.spark.task import explain_loss
from cerebro.comm.messages import Grant
from cerebro.errors import ConfigError
from cerebro.worker.memory import shortfall

YARN, KUBERNETES, STANDALONE = "yarn", "k8s://https://api:6443", "spark://master:7077"
DYNAMIC = "dynamicAllocation.enabled=true"
TAGS = "databricks.clusterUsageTags"
AUTOSCALING = f"{TAGS}.clusterScalingType=autoscaling"


def settings(master, words=""):
    pairs = (word.split("=") for word in words.split())
    return SparkSettings({"spark.master": master} | {f"spark.{key}": value for key, value in pairs})


@pytest.mark.parametrize(
    ("master", "words", "mebibytes"),
    [
        (YARN, "", 384),
        (YARN, "executor.memory=16g", 1638),
        (YARN, "executor.memory=16GB executor.memoryOverheadFactor=0.25", 4096),
        (YARN, "executor.memory=16g executor.memoryOverhead=512", 512),
        (YARN, "executor.memoryOverhead=2097152k executor.memoryOverheadFactor=0.9", 2048),
        (YARN, "executor.minMemoryOverhead=1g", 1024),
        (YARN, "executor.memory=16g kubernetes.memoryOverheadFactor=0.4", 1638),
        (YARN, "executor.pyspark.memory=8g", 384),
        (YARN, "executor.pyspark.memory=8g yarn.isPython=true", 384 + 8192),
        (KUBERNETES, "executor.memory=10g", 1024),
        (KUBERNETES, "executor.memory=10g kubernetes.memoryOverheadFactor=0.4", 4096),
        (KUBERNETES, "kubernetes.memoryOverheadFactor=0.4 executor.memoryOverheadFactor=2", 2048),
        (KUBERNETES, "executor.pyspark.memory=1g kubernetes.resource.type=python", 384 + 1024),
    ],
)
def test_a_container_leaves_workers_what_spark_adds_to_the_heap(master, words, mebibytes):
    assert settings(master, words).grant(4, 0).memory == mebibytes << 20


@pytest.mark.parametrize(
    ("master", "words", "cores", "together"),
    [
        (YARN, "", 1, 1),
        (YARN, "executor.cores=8 task.cpus=2", 2, 4),
        (YARN, "executor.cores=64", 1, 9),
        (YARN, "executor.cores=8 executor.resource.gpu.amount=2 task.resource.gpu.amount=1", 1, 2),
        (YARN, "executor.cores=8 executor.resource.gpu.amount=2 task.resource.gpu.amount=.3", 1, 6),
        (STANDALONE, "task.cpus=4", 4, 1),
        ("local[16]", "", 16 / 9, 9),
    ],
)
def test_nine_workers_share_executors_as_spark_packs_tasks(master, words, cores, together):
    grant = settings(master, words).grant(9, 16)
    assert (grant.cores, grant.workers) == (cores, together)
    assert (grant.memory is None) == (master != YARN)


def test_the_default_overhead_is_too_little_and_the_advice_is_enough():
    advice = shortfall(settings(YARN, "executor.cores=2").grant(2, 0))
    assert "Raise spark.executor.memoryOverhead from 0.4 GB to 6g" in advice
    assert not shortfall(settings(YARN, "executor.cores=2 executor.memoryOverhead=6g").grant(2, 0))


class Described(ClassicCluster):
    """A cluster that is only its settings and a count of slots."""

    def __init__(self, described, slots):
        super().__init__(type("Context", (), {"_jsc": "running"}))
        self.settings, self.slots, self._has_waited = described, lambda: slots, True


@pytest.mark.parametrize(
    ("master", "words", "slots", "wanted", "workers", "warning"),
    [
        (YARN, DYNAMIC, 0, None, 8, "asks it for 8 workers"),
        (YARN, f"{DYNAMIC} dynamicAllocation.maxExecutors=3", 0, None, 3, "asks it for 3"),
        (YARN, f"{DYNAMIC} dynamicAllocation.maxExecutors=999", 0, None, 8, "asks it for 8"),
        (YARN, f"{DYNAMIC} dynamicAllocation.minExecutors=5 executor.cores=4", 0, None, 20, "20"),
        (YARN, DYNAMIC, 12, None, 12, "asks it for 12"),
        (YARN, DYNAMIC, 0, 50, 50, None),
        (YARN, f"{DYNAMIC} dynamicAllocation.maxExecutors=3", 0, 5, 3, "has 3 task slot"),
        (STANDALONE, f"{DYNAMIC} dynamicAllocation.maxExecutors=3", 0, 5, 5, None),
        (KUBERNETES, "executor.instances=3 executor.cores=2", 2, None, 6, None),
        (KUBERNETES, "executor.instances=3 executor.cores=2", 0, 5, 5, None),
        (KUBERNETES, "", 0, 5, 2, "has 2 task slot"),
        (STANDALONE, AUTOSCALING, 4, 16, 16, None),
        (STANDALONE, f"{AUTOSCALING} {TAGS}.clusterMaxWorkers=6", 1, None, 6, "6"),
        (STANDALONE, "", 4, 16, 4, "has 4 task slot"),
        ("local[2]", DYNAMIC, 2, None, 2, None),
    ],
)
def test_executors_that_will_come_are_counted_and_a_guess_is_told(
    master, words, slots, wanted, workers, warning
):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert Described(settings(master, words), slots).workers_for(wanted, 1) == workers
    assert [warning in str(each.message) for each in told] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        (
            "ExecutorLostFailure (executor 1 exited caused by one of the running tasks) Reason: "
            "Container killed by YARN for exceeding physical memory limits. 1.5 GB of 1.4 GB",
            "memory ran out. Raise spark.executor.memoryOverhead from 1.0 GB to 3g.",
        ),
        (
            "ExecutorLostFailure (executor 1) Reason: \nThe executor with id 1 exited with exit "
            "code 137(SIGKILL, possible container OOM).\n\t termination reason: OOMKilled",
            "memory ran out. Raise spark.executor.memoryOverhead from 1.0 GB to 3g.",
        ),
        (
            "ExecutorLostFailure (executor 1) Reason: Command exited with code 137",
            "lost its Spark task: ExecutorLostFailure (executor 1) Reason: Command exited with",
        ),
        (
            "Job aborted: Traceback (most recent call last):\n  File 'worker.py'\n"
            "ModuleNotFoundError: No module named 'cerebro'\n\n\tat org.apache.spark",
            "No module named 'cerebro'. Executors need Cerebro installed in the Python that",
        ),
    ],
)
def test_sparks_reason_for_a_lost_task_comes_with_its_fix(reason, words):
    grant = Grant(memory=1 << 30, memory_setting="spark.executor.memoryOverhead")
    assert words in explain_loss(reason, grant)


def test_a_connect_url_in_the_wrong_place_is_refused_without_its_token(monkeypatch):
    url = "sc://127.0.0.1:1/;user_id=me;token=hush"
    with pytest.raises(ConfigError, match="needs a SparkContext") as no_session:
        SparkBackend(url)
    monkeypatch.setenv("SPARK_REMOTE", url)
    with pytest.raises(ConfigError, match="only one of") as both, spark_session("s", "local", {}):
        pass
    for raised in (no_session, both):
        assert "sc://127.0.0.1:1/;..." in str(raised.value)
        assert "hush" not in "".join(traceback.format_exception(raised.value))
