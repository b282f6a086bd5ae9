"""Against a real `mlflow server`."""

import json
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mlflow
import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
import requests

from cerebro.errors import ConfigError, SearchFailed
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking import Logger, MLflowLogger, databricks, export_thread
from cerebro.tracking.mlflow_runs import MLflowRuns
from cerebro.tune import KFold, hp_choice
from tests.integration import servers
from tests.linear import linear
from tests.models import features, make_table, search, tiny
from tests.tracking import stepping
from tests.tracking.replaying import tell


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), servers.free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port]
    command += ["--workers", 1, "--backend-store-uri", f"sqlite:///{folder}/db"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with servers.serving(command, folder / "log", "Application startup complete", **quiet):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def client(uri):
    return mlflow.MlflowClient(uri, uri)


@pytest.fixture
def logger(uri):
    return MLflowLogger(uri, uuid.uuid4().hex)


def runs_of(client, logger):
    experiment = client.get_experiment_by_name(logger.experiment).experiment_id
    return {run.info.run_name: run for run in client.search_runs([experiment])}, len(
        client.search_runs([experiment])
    )


def assert_mirrored(client, logger, result):
    runs, _ = runs_of(client, logger)
    assert runs[result.name].info.status == "FINISHED"
    assert runs[result.name].data.metrics["best_score"] == result.best_trial.score
    for trial in result.trials:
        run = runs[f"{result.name}/{trial.id}"]
        assert run.data.tags["mlflow.parentRunId"] == runs[result.name].info.run_id
        assert run.info.status == {"completed": "FINISHED", "failed": "FAILED"}[trial.status]
        for name, values in trial.history.items():
            points = client.get_metric_history(run.info.run_id, name)
            assert sorted((point.step, point.value) for point in points) == list(enumerate(values))


def build(params):
    return linear({"lr": 1 / params["n"]})


def on_keras(params):
    return tiny({"lr": 1 / params["n"]}, metrics=["accuracy"])


def test_a_search_is_logged_and_its_keras_model_loads_and_registers(
    backend, store, client, uri, tmp_path
):
    logger = MLflowLogger(uri, uuid.uuid4().hex, registered_model_name="winner")
    space = {"n": hp_choice([2, 0, 10]), "long": "x" * 10_000, "odd [name]": {"a": 1}}
    table = make_table()
    result = search(backend, store, on_keras, space, data=table, name="s", loggers=[logger])
    assert_mirrored(client, logger, result)
    runs, count = runs_of(client, logger)
    params = runs["s/2"].data.params
    assert (count, params["n"], len(params["long"]), len(params)) == (4, "10", 6000, 3)
    assert "ZeroDivisionError" in runs["s/1"].data.tags["cerebro.error"]

    table[["features"]].to_parquet(tmp_path / "rows.parquet")
    script = f"""
import mlflow, pandas
mlflow.set_tracking_uri({uri!r})
assert mlflow.register_model({logger.model_uri!r}, "winner").version == "2"
for uri in ({logger.model_uri!r}, "models:/winner/1", "models:/winner/2"):
    model = mlflow.pyfunc.load_model(uri)
    assert model.metadata.signature.inputs.input_names() == ["features"]
    model.predict(pandas.read_parquet("rows.parquet")).to_parquet("predicted.parquet")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    predicted = pd.read_parquet(tmp_path / "predicted.parquet")
    pd.testing.assert_frame_equal(predicted, result.transform(table)[list(predicted)], rtol=1e-5)
    assert_kerass_flavor_loads(client, logger, result, tmp_path)


def assert_kerass_flavor_loads(client, logger, result, folder):
    model = mlflow.keras.load_model(client.download_artifacts(logger.run_id, "model", str(folder)))
    table = make_table(9)
    expected = result.transform(table)["label__output"]
    np.testing.assert_allclose(model(features(table))[:, 0], expected, rtol=1e-5)


def test_kerass_flavor_of_a_cross_validated_winner_averages_its_folds(
    backend, store, client, logger, tmp_path
):
    result = search(backend, store, tiny, data=make_table(), validation=KFold(2), loggers=[logger])
    assert_kerass_flavor_loads(client, logger, result, tmp_path)
    table = make_table(9)[["features"]]
    predicted = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(table)
    pd.testing.assert_frame_equal(predicted, result.transform(table)[list(predicted)], rtol=1e-5)


class Interrupter(Logger):
    def on_epoch_end(self, trial, epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt


def test_a_resumed_search_reuses_its_runs_and_another_shares_the_experiment(
    numpy_backend, prepared, client, logger
):
    space = {"n": hp_choice([2, 10])}
    with pytest.raises(KeyboardInterrupt):
        search(numpy_backend, prepared, build, space, 4, name="s", loggers=[logger, Interrupter()])
    assert {run.info.status for run in runs_of(client, logger)[0].values()} == {"KILLED"}
    for epochs in (4, 6, 6):
        result = search(numpy_backend, prepared, build, space, epochs, name="s", loggers=[logger])
        assert_mirrored(client, logger, result)
        assert logger.model_uri == f"runs:/{logger.run_id}/model"
    with pytest.raises(SearchFailed):
        search(numpy_backend, prepared, build, {"n": 0}, name="other", loggers=[logger])
    runs, count = runs_of(client, logger)
    assert (count, runs["other"].info.status) == (5, "FAILED")


def test_inside_an_active_run_the_search_is_its_child(
    numpy_backend, store, client, uri, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    table = make_table().assign(count=np.arange(200, dtype="int32") % 3, ratio=np.float32(0.5))
    table["features"] = [row[:2].astype("float32") for row in table["features"]]
    columns = ["features", "count", "ratio"]
    with mlflow.start_run() as outer:
        logger = MLflowLogger()
        result = search(
            numpy_backend, store, linear, data=table, feature_columns=columns, loggers=[logger]
        )
        assert mlflow.active_run().info.run_id == outer.info.run_id
        assert client.get_run(outer.info.run_id).info.status == "RUNNING"
    assert client.get_run(logger.run_id).data.tags["mlflow.parentRunId"] == outer.info.run_id
    predicted = mlflow.pyfunc.load_model(logger.model_uri).predict(table[columns])
    np.testing.assert_allclose(
        predicted["label__output"], result.transform(table)["label__output"], 1e-5
    )


def test_an_absent_server_stops_nothing_and_is_caught_up_later(
    numpy_backend, prepared, client, logger, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setattr(export_thread, "PATIENCE_S", 1)
        absent = MLflowLogger(f"http://127.0.0.1:{servers.free_port()}", logger.experiment)
        assert (
            search(numpy_backend, prepared, build, {"n": 2}, name="s", loggers=[absent]).status
            == "completed"
        )
    assert any('MLflow lacks the end of "s"' in message for message in caplog.messages)
    assert_mirrored(
        client, logger, search(numpy_backend, prepared, build, {"n": 2}, name="s", loggers=[logger])
    )


def test_no_tag_outlives_the_winner_that_it_describes(numpy_backend, prepared, client, logger):
    def late_starter(params):
        def score(model, epoch, logs):
            logs["val_gap"] = 1.0 if "early" in params else 1.5 - epoch

        return linear(params, on_epoch_end=score)

    space = hp_choice([{"early": 1}, {"late": 1}])
    options = {"name": "s", "loggers": [logger], "evaluation_metric": "gap", "mode": "min"}
    for epochs, tag in [(1, "best.early"), (2, "best.late")]:
        search(numpy_backend, prepared, late_starter, space, epochs, **options)
        tags = client.get_run(logger.run_id).data.tags
        assert [key for key in tags if key.startswith("best.")] == [tag]


def test_trials_on_different_rows_have_no_model_to_log(numpy_backend, store, logger, caplog):
    def of_group(params):
        return linear(params, row_filter=pc.field("group") == params["group"])

    table, space = make_table().assign(group=np.arange(200) % 2), {"group": hp_choice([0, 1])}
    search(numpy_backend, store, of_group, space, data=table, loggers=[logger])
    assert logger.model_uri is None
    assert "No model is logged" in caplog.text


def test_a_database_takes_the_model_without_a_server(
    numpy_backend, prepared, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    logger = MLflowLogger(f"sqlite:///{tmp_path}/runs.db")
    search(numpy_backend, prepared, linear, loggers=[logger])
    assert logger.model_uri == f"runs:/{logger.run_id}/model"
    with pytest.raises(ConfigError, match='scheme "htp"'):
        MLflowLogger("htp://127.0.0.1")


@pytest.fixture
def workspace(uri, monkeypatch, tmp_path):
    """A stand-in for Databricks, in front of that server. It takes only paths as experiments."""

    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.endswith("/scim/v2/Me"):
                status, reply = 200, b'{"userName": "ada@example.com"}'
            elif "experiments/create" in self.path and json.loads(body)["name"][0] != "/":
                status, reply = 400, b'{"error_code": "INVALID_PARAMETER_VALUE"}'
            else:
                kind = {"Content-Type": "application/json"}
                passed = requests.request(self.command, uri + self.path, data=body, headers=kind)
                status, reply = passed.status_code, passed.content
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DATABRICKS_TOKEN", "test")
        monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "pat")  # so that it tries no cloud's identity
        monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "none"))
        monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
        yield
        server.shutdown()


def experiment_on_databricks(backend, store, client, experiment):
    logger = MLflowLogger("databricks", experiment, log_model=False)
    search(backend, store, linear, epochs=1, loggers=[logger])
    run = client.get_run(logger.run_id).info
    assert run.status == "FINISHED"
    return client.get_experiment(run.experiment_id).name


def test_on_databricks_an_experiment_is_a_path(workspace, numpy_backend, prepared, client):
    given = [None, "digits", "/Workspace/Shared/digits"]
    assert [experiment_on_databricks(numpy_backend, prepared, client, each) for each in given] == [
        "/Users/ada@example.com/cerebro",
        "/Users/ada@example.com/digits",
        "/Shared/digits",
    ]


def test_a_databricks_notebook_logs_to_its_own_experiment(
    workspace, numpy_backend, prepared, client, monkeypatch
):
    own = client.create_experiment("/Users/ada@example.com/notebook")
    monkeypatch.setattr(mlflow, "get_tracking_uri", lambda: "databricks")
    monkeypatch.setattr(databricks, "is_in_databricks_notebook", lambda: True)
    monkeypatch.setattr(databricks, "get_experiment_id", lambda: own)
    assert experiment_on_databricks(numpy_backend, prepared, client, None).endswith("/notebook")


def test_a_name_in_three_parts_is_registered_in_unity_catalog():
    assert databricks.registry_for("databricks://dev", "main.ml.digits") == "databricks-uc://dev"
    assert databricks.registry_for("databricks", "digits") == "databricks"


def test_a_curve_has_each_step_once_after_a_retry_and_a_resume(store, client, uri):
    logger = MLflowLogger(uri, uuid.uuid4().hex, log_model=False)
    journal, folder = stepping.run(fate=stepping.losing_once(0)), SearchFolder(store, "s")
    for start, stop in [(2, 15), (30, 40), (45, None)]:
        tell(MLflowRuns(logger, None), folder, journal, start, stop)
    points = client.get_metric_history(runs_of(client, logger)[0]["s/0"].info.run_id, "steps/loss")
    expected = [(step, 10 / step) for step in range(10, 201, 10)]
    assert sorted((point.step, point.value) for point in points) == expected
