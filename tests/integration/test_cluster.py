"""A real Spark with two executors, each of which has a declared GPU address."""

import os
import re
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyspark
import pytest
from pyspark.sql import SparkSession

from cerebro.backend import SparkBackend
from cerebro.backend.spark.sessions import find_cluster
from cerebro.backend.spark.transform import transform
from cerebro.driver import worker_group
from cerebro.events import HopFinished, HopLost
from cerebro.tune import hp_choice
from tests import faults, linear
from tests.backend.gpu_spy import GpuSpy
from tests.models import make_table, search, stateful


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert not SparkSession.getActiveSession(), "run this module before any that uses `spark`"
    script = tmp_path_factory.mktemp("gpus") / "discover.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["14", "16"]}'\n""")
    script.chmod(0o755)
    settings = {
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "4",
        "spark.executor.cores": "1",
        "spark.worker.resource.gpu.amount": "2",
        "spark.worker.resource.gpu.discoveryScript": str(script),
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "1",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(Path(pyspark.__file__).parent))
        patch.setenv("SPARK_WORKER_DIR", str(tmp_path_factory.mktemp("work")))
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        builder = SparkSession.builder.master("local-cluster[1,2,2048]")
        session = builder.config(map=settings).getOrCreate()
        session.sparkContext.setLogLevel("ERROR")
        yield session
        session.stop()
        for key in settings:  # a later session has this JVM, and its tasks would wait for GPUs
            pyspark.SparkContext._jvm.System.clearProperty(key)


def test_workers_are_pinned_and_outlive_every_kind_of_death(cluster, store, tmp_path):
    plan = dict(enumerate([faults.kill_executor, faults.kill_task, faults.freeze, faults.kill]))

    def build(params):
        (tmp_path / f"gpu-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        strike = faults.numpy_striker(tmp_path, plan if params["lr"] > 0.05 else {})
        return linear.linear(params, on_batch_end=strike)

    backend = SparkBackend(cluster, 2, heartbeat_timeout=10)
    backend.prepare_data(store, cluster.createDataFrame(pa.table(make_table())), 0.25)
    result = search(backend, store, build, {"lr": hp_choice([0.1, 0.01])}, 4, name="s")

    assert len(faults.journalled(store, "s", HopLost)) == 4
    places = {hop.place for hop in faults.journalled(store, "s", HopFinished)}
    assert {place.device for place in places} == {"gpu:14", "gpu:16"}
    for place in places:
        assert f"gpu:{(tmp_path / f'gpu-{place.pid}').read_text()}" == place.device
    assert faults.still_alive(faults.victims(tmp_path)) == []
    linear.assert_sequential(result, linear.linear, store)


def test_a_granted_gpu_that_keras_cannot_use_is_an_error(cluster, prepared):
    (fault,) = SparkBackend(cluster, 1).check(prepared, stateful).faults
    assert re.search(r"was given gpu:1[46], but .*tensorflow\[and-cuda\]", fault)


def test_transform_predicts_on_its_tasks_gpu(cluster, numpy_backend, prepared, tmp_path):
    result = search(numpy_backend, prepared, linear.linear)
    spy, table = GpuSpy(result, tmp_path), make_table()
    assert faults.wait_until(lambda: find_cluster(cluster).slots() == 2)
    frame = cluster.createDataFrame(pa.table(table.assign(n=range(200)))).repartition(4)
    rows = transform(frame, spy, spy.predictions).orderBy("n").collect()
    assert [row.label__class for row in rows] == result.transform(table)["label__class"].tolist()
    assert {gpu for _, gpu in spy.loads()} == {"14", "16"}


def test_a_search_goes_on_while_another_job_holds_a_slot(cluster, prepared, monkeypatch, caplog):
    backend = SparkBackend(cluster, 2)
    assert faults.wait_until(lambda: find_cluster(cluster).slots() == 2)
    hog = find_cluster(cluster).job(time.sleep, [600], "hog")
    monkeypatch.setattr(worker_group, "LATE_AFTER_S", 2)
    try:
        assert hog.starts_within(120)
        result = search(backend, prepared, linear.linear)
    finally:
        hog.cancel()
    assert "has not started; going on with 1" in caplog.text
    linear.assert_sequential(result, linear.linear, prepared)
