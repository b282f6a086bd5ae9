"""A real Spark Connect server with two executors, whose declared GPUs no task gets by default."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pyarrow as pa
import pytest
from pyspark.ml import PipelineModel
from pyspark.sql.connect import proto
from pyspark.sql.connect.proto import base_pb2_grpc

from cerebro.backend import SparkBackend
from cerebro.backend.spark import connect
from cerebro.backend.spark.sessions import find_cluster
from cerebro.backend.spark.source import SparkSource
from cerebro.errors import ConfigError, SearchFailed
from cerebro.events import HopFinished, HopLost
from cerebro.tune import hp_choice, load_result
from tests import faults
from tests.backend.connect_servers import connect_server, connect_session
from tests.cli.running import COMMAND, cerebro
from tests.linear import assert_sequential, linear
from tests.models import make_table, search

JOB = """
name = "s"
estimator = "model.py:build"
store = "{store}"
[data]
[search]
method = "grid"
epochs = 2
shuffle = false
[backend]
kind = "spark"
master = "{url}"
workers = 2
"""
BUILD = """
import os, pathlib, time
from cerebro_numpy import Estimator, Linear

HERE = str(pathlib.Path(__file__).parent)

def hang_once(model, epoch, batch):
    if not list(pathlib.Path(HERE).glob("struck-*")):
        pathlib.Path(HERE, "struck-0").write_text(str(os.getpid()))
        time.sleep(600)

def build(params):
    return Estimator(Linear(seed=1), 0.1, dropout=0.2, on_batch_end=hang_once)
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    script = folder / "discover.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["14", "16"]}'\n""")
    script.chmod(0o755)
    settings = {
        "spark.executor.cores": 1,
        "spark.worker.resource.gpu.amount": 2,
        "spark.worker.resource.gpu.discoveryScript": script,
        "spark.executor.resource.gpu.amount": 1,
    }
    with connect_server(folder, "local-cluster[1,2,2048]", settings) as url:
        yield url


@pytest.fixture
def session(url):
    with connect_session(url) as session:
        yield session


@pytest.fixture
def closed_port():
    """A port that is ours, and takes no connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def test_workers_get_gpus_are_replaced_and_no_row_comes_to_the_client(
    session, store, tmp_path, monkeypatch
):
    frame = session.createDataFrame(pa.table(make_table().assign(n=range(200))))
    plan = dict(enumerate([faults.kill_executor, faults.kill_task, faults.kill]))
    fetched, fetch = [], session.client.to_table

    def noting_columns(*arguments, **options):
        answer = fetch(*arguments, **options)
        fetched.extend(answer[0].column_names)
        return answer

    def build(params):
        (tmp_path / f"gpu-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        strike = faults.numpy_striker(tmp_path, plan if params["lr"] > 0.05 else {})
        return linear(params, on_batch_end=strike)

    monkeypatch.setattr(session.client, "to_table", noting_columns)
    for way in ("__arrow_c_stream__", "toArrow", "toPandas", "toLocalIterator"):
        monkeypatch.setattr(type(frame), way, lambda *_, way=way: pytest.fail(f"called {way}"))
    backend = SparkBackend(num_workers=2, heartbeat_timeout=20)
    backend.prepare_data(store, frame, 0.25)
    result = search(backend, store, build, {"lr": hp_choice([0.1, 0.01])}, 4, name="s")
    predicted = result.transform(frame)

    assert "result" in fetched
    assert not set(fetched) & {*frame.columns, "c0", "c1", "c2"}
    assert session.interruptAll() == []
    assert len(faults.journalled(store, "s", HopLost)) == 3
    places = {hop.place for hop in faults.journalled(store, "s", HopFinished)}
    assert {place.device for place in places} == {"gpu:14", "gpu:16"}
    for place in places:
        assert f"gpu:{(tmp_path / f'gpu-{place.pid}').read_text()}" == place.device
    assert faults.still_alive([place.pid for place in places]) == []
    assert_sequential(result, linear, store)
    outputs = [row[0] for row in predicted.orderBy("n").select("label__output").collect()]
    np.testing.assert_allclose(outputs, result.transform(make_table())["label__output"], rtol=1e-5)


def test_a_pipeline_is_saved_and_loaded(session, numpy_backend, prepared, tmp_path):
    frame = session.createDataFrame(pa.table(make_table().assign(n=range(200))))
    result = search(numpy_backend, prepared, linear)
    PipelineModel([result.to_spark()]).save(str(tmp_path / "saved"))
    predicted = PipelineModel.load(str(tmp_path / "saved")).transform(frame).orderBy("n")
    expected = result.transform(make_table())["label__class"].tolist()
    assert [row[0] for row in predicted.select("label__class").collect()] == expected


def test_a_worker_that_never_got_a_slot_is_cancelled_and_other_queries_are_not(
    session, prepared, monkeypatch
):
    monkeypatch.setattr("cerebro.driver.worker_group.LATE_AFTER_S", 1)
    hog = find_cluster(session).job(time.sleep, [600], "hog")
    assert hog.starts_within(120)
    assert_sequential(search(SparkBackend(session, 2), prepared, linear), linear, prepared)
    assert not hog.future.done()
    assert len(session.interruptAll()) == 1


def test_an_unreachable_client_is_told_what_to_set_before_anything_is_prepared(
    session, store, closed_port, monkeypatch
):
    deaf = SimpleNamespace(port=closed_port, secret=b"", close=lambda: None)
    monkeypatch.setattr(connect, "Acceptor", lambda address: deaf)
    backend = SparkBackend(session, 2)
    with pytest.raises(SearchFailed, match=r"cannot reach this machine at 127.0.0.1: .* nics"):
        search(backend, store, linear, data=make_table())
    assert not [file for file in store.files(store.prefix_path) if file.endswith(".parquet")]
    assert "workers dial the client" in backend.check(store, linear).faults[0]
    assert backend.prepare_data(store, make_table(), 0.25) == (150, 50), "that needs no worker"


def test_a_job_names_the_server_and_its_workers_end_with_a_killed_client(url, prepared, tmp_path):
    (tmp_path / "job.toml").write_text(JOB.format(store=prepared.prefix_path, url=url))
    (tmp_path / "model.py").write_text(BUILD)
    with subprocess.Popen([*COMMAND, "run", "job.toml"], cwd=tmp_path, stdout=sys.stderr) as client:
        assert faults.wait_until(lambda: [f for f in tmp_path.glob("struck-*") if f.read_text()])
        client.kill()
    assert faults.still_alive(faults.victims(tmp_path)) == []

    checked = cerebro("check", "job.toml", "--json", "--timeout", 300, cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    workers = json.loads(checked.stdout)["workers"]
    assert {worker["device"] for worker in workers} == {"gpu:14", "gpu:16"}, "both slots are free"
    resumed = cerebro("run", "job.toml", cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    assert_sequential(load_result(prepared, "s"), linear, prepared)


ONLY_A_CLIENT = """
import sys
sys.path[:0] = sys.argv[1], "."
sys.modules["py4j"] = None
import pyarrow as pa, pyspark
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from cerebro.backend import SparkBackend
from tests.linear import linear
from tests.models import make_table, search

def refuse(frame):
    raise AnalysisException("[NOT_SUPPORTED_WITH_SERVERLESS] PERSIST TABLE is not supported")

assert not hasattr(pyspark, "SparkContext")
spark = SparkSession.builder.remote(sys.argv[2]).getOrCreate()
frame = spark.createDataFrame(pa.table(make_table()))
type(frame).persist = refuse
result = search(SparkBackend(num_workers=1), sys.argv[3], linear, epochs=1, data=frame)
print(result.transform(frame).where("label__class is not null").count())
"""


def test_a_search_needs_only_pyspark_client_and_no_cache(url, tmp_path):
    root, script = Path(__file__).parents[2], tmp_path / "client.py"
    script.write_text(ONLY_A_CLIENT)
    command = [sys.executable, script, root / ".tools/spark-client", url, tmp_path / "store"]
    assert subprocess.check_output(command, text=True, cwd=root).split()[-1] == "200"


def test_nothing_waits_for_a_server_that_has_gone():
    class Greeter(base_pb2_grpc.SparkConnectServiceServicer):
        def AnalyzePlan(self, request, context):
            version = {"version": "4"}
            return proto.AnalyzePlanResponse(session_id=request.session_id, spark_version=version)

    server = grpc.server(ThreadPoolExecutor(1))
    base_pb2_grpc.add_SparkConnectServiceServicer_to_server(Greeter(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with connect_session(f"sc://127.0.0.1:{port}") as session:
        server.stop(0).wait()
        job = find_cluster(session).job(abs, [1], "late")
        SparkSource.close(SimpleNamespace(_frame=session.range(1)))
        assert not job.future.done(), "a server that is only out of reach may come back"
    assert job.future.exception(120), "Spark's client alone would try for ten minutes"


def test_bad_sessions_and_settings_are_refused(url, session, closed_port):
    with pytest.raises(ConfigError, match="num_workers is required with Spark Connect"):
        SparkBackend(session)
    for master, settings, error, words in [
        (f"sc://127.0.0.1:{closed_port}/;token=hush", {}, SearchFailed, "no session: .*refused"),
        (f"{url}/;token=hush", {}, SearchFailed, "(?i)no session: .*(tls|ssl)"),  # it has no TLS
        (f"{url}/;Token=hush", {}, SearchFailed, "no session: Invalid metadata"),
        (f"{url[1:]}/;token=hush", {}, ConfigError, "must name a Spark Connect server"),
        ("sc://127.0.0.1:port/;token=hush", {}, ConfigError, "must name a Spark Connect server"),
        (url, {"spark.executor.memory": "2g"}, ConfigError, 'set "spark.executor.memory"'),
    ]:
        with pytest.raises(error, match=words) as raised, connect_session(master, settings):
            pass
        assert "hush" not in str(raised.value)
    backend = SparkBackend(session, 2)
    session.stop()
    with pytest.raises(ConfigError, match="has been stopped"):
        backend._engine.plan()
