"""`cerebro serve`, running real searches."""

import json
import subprocess
import sys

import psutil
import pytest

from cerebro import events
from cerebro.storage import Store
from cerebro.storage.store import opened
from cerebro.tune import load_result
from tests.cli.running import COMMAND, cerebro
from tests.faults import journalled, still_alive, wait_until
from tests.integration import servers
from tests.integration.serving import TOKEN, await_status, home_in, job, server, trials_of
from tests.linear import assert_same_weights

ON_KERAS = """
from cerebro.keras import Estimator


def build(params):
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "sigmoid")])
    options = {"loss": "binary_crossentropy", "metrics": ["accuracy"]}
    return Estimator(model=model, optimizer=keras.optimizers.Adam(params["lr"]), **options)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server whose search "done" has ended."""
    home = home_in(tmp_path_factory.mktemp("home"))
    with server(home) as (_, client):
        assert client.post("/searches", json=job("done", 2)).status_code == 202
        with client.stream("GET", "/searches/done/events") as reply:
            last = [line for line in reply.iter_lines() if line.startswith("data: ")][-1]
        assert json.loads(last[6:])["status"] == "completed"
        yield home, client


def test_an_ended_search_is_extended_and_takes_a_new_trial(served):
    home, client = served
    assert client.post("/searches/done/trials/1/extend", json={"epochs": 1}).status_code == 200
    added = client.post("/searches/done/trials", json={"params": {"lr": 0.05}})
    assert (added.status_code, added.json()["id"]) == (201, 2)
    search = await_status(client, "done", "completed")
    assert [trial["epochs"] for trial in trials_of(client, "done")] == [2, 3, 2]
    assert search["best_params"] == load_result(home / "store", "done").best_params


def test_a_keras_search_is_extended_by_its_kept_builder_and_its_model_downloaded(served):
    import keras

    home, client = served
    (home / "on_keras.py").write_text(ON_KERAS)
    changes = {"estimator": "on_keras.py:build", "backend": {"workers": 1}}
    client.post("/searches", json=job("keras", 1) | changes)
    await_status(client, "keras", "completed")
    (home / "on_keras.py").unlink()
    assert client.post("/searches/keras/trials/1/extend", json={"epochs": 1}).status_code == 200
    await_status(client, "keras", "completed")
    assert [trial["epochs"] for trial in trials_of(client, "keras")] == [1, 2]
    (home / "best.keras").write_bytes(client.get("/searches/keras/model").content)
    best = load_result(home / "store", "keras").keras()
    assert_same_weights(keras.saving.load_model(home / "best.keras"), best)


def test_a_search_that_is_cancelled_in_the_queue_is_stopped_and_stores_its_models(served):
    _, client = served
    client.post("/searches", json=job("halted", 10_000, 0.1))
    assert wait_until(lambda: sum(t["epochs"] > 0 for t in trials_of(client, "halted")) == 2, 300)
    assert client.post("/searches/halted/pause").json()["status"] == "paused"
    assert client.post("/searches/halted/trials/0/stop").json()["status"] == "stopped"
    assert wait_until(lambda: trials_of(client, "halted")[0]["has_model"], 300)
    client.post("/searches", json=job("long", 10_000, 0.1))
    await_status(client, "long", "running")
    assert client.post("/searches/halted/stop").json()["status"] == "stopped"
    client.post("/searches/long/stop")
    assert wait_until(lambda: trials_of(client, "halted")[1]["has_model"], 300)
    await_status(client, "halted", "stopped")


def test_a_search_of_countless_epochs_trains_and_gives_way_when_paused(served):
    _, client = served
    client.post("/searches", json=job("countless", 10**30, 0.1))
    assert wait_until(lambda: any(t["epochs"] for t in trials_of(client, "countless")), 60)
    assert client.post("/searches/countless/pause").json()["status"] == "paused"


def test_a_job_that_fails_says_why_and_can_be_resumed(served):
    home, client = served
    (home / "crash.py").write_text("import os\nos._exit(0)\nbuild = None")
    client.post("/searches", json=job("crash", 1) | {"estimator": "crash.py:build"})
    client.post("/searches", json=job("column", 1) | {"data": {"path": "points.csv"}})
    assert "exited with status 0" in await_status(client, "crash", "failed")["error"]
    assert '"features"' in await_status(client, "column", "failed")["error"]
    (home / "crash.py").write_text("import time\ntime.sleep(1000)\nbuild = None")
    client.post("/searches/crash/resume")
    await_status(client, "crash", "running")
    assert client.post("/searches/crash/stop").json()["status"] == "stopped"


def test_a_second_server_on_the_store_is_refused(served):
    ended = cerebro("serve", "store", "--port", 0, cwd=served[0])
    assert (ended.returncode, "already has a server" in ended.stderr) == (2, True)


def test_schemathesis_finds_no_server_error(served):
    home, client = served
    origin = f"http://127.0.0.1:{client.base_url.port}"
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{origin}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {TOKEN}", "--checks", checks, "--seed", "0"]
    command += ["--max-examples", "20", "--request-timeout", "120", "--phases"]

    def run(phases, parameters):
        (home / "schemathesis.toml").write_text(
            f'[parameters]\n"query.follow" = false\n{parameters}'
        )
        ended = subprocess.run([*command, phases], cwd=home, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout[-5000:]
        assert "Tested: 23" in ended.stdout

    client.post("/searches", json=job("fuzzed", 10_000, 0.5))
    assert wait_until(lambda: any(t["epochs"] for t in trials_of(client, "fuzzed")), 300)
    run("coverage,fuzzing", '"path.name" = "fuzzed"\n"path.trial_id" = 0\n')
    client.post("/searches/fuzzed/pause")
    run("fuzzing", "")  # with names and ids that it makes up
    for search in client.get("/searches").json()["items"]:
        client.post(f"/searches/{search['name']}/pause")
    assert "Exception in ASGI" not in (home / "log").read_text()


def test_killing_the_server_loses_nothing(tmp_path):
    home, store = home_in(tmp_path), opened(Store(tmp_path / "store"))
    with server(home) as (process, client):
        for name in ("first", "second", "held"):
            client.post("/searches", json=job(name, 30 if name == "first" else 1, 0.5))
        client.post("/searches/held/pause")
        assert wait_until(
            lambda: sum(t["epochs"] > 0 for t in trials_of(client, "first")) == 2, 300
        )
        assert client.get("/searches/second").json()["status"] == "queued"
        client.post("/searches/first/trials/1/stop")
        client.post("/searches/first/trials/0/clone", json={"params": {"lr": 0.5}, "epochs": 2})
        children = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.kill()
    assert still_alive(children, 60) == []
    before = journalled(store, "first", events.Event)
    assert not isinstance(before[-1], events.SearchEnded)
    rows = (home / "points.csv").read_text().splitlines()
    (home / "points.csv").write_text("\n".join(rows[:100]))  # a search that has begun has its rows
    (home / "model.py").write_text((home / "model.py").read_text().replace("= 1", "= 2"))
    (home / "hurry").touch()

    with server(home) as (_, client):
        await_status(client, "first", "completed")
        await_status(client, "second", "completed")
        assert client.get("/searches/held").json()["status"] == "paused"
        trials = trials_of(client, "first")
    assert [trial["status"] for trial in trials] == ["completed", "stopped", "completed"]
    editions = {
        name: {n for trial in load_result(store, name).trials for n in trial.history["edition"]}
        for name in ("first", "second")
    }
    assert editions == {"first": {1}, "second": {2}}, "a search that has begun has its builder"
    assert journalled(store, "first", events.Event)[: len(before)] == before
    hops = [e for e in journalled(store, "first", events.HopFinished) if e.kind == "train"]
    assert sum(hop.trial == 0 for hop in hops) == 2 * 30


def test_without_a_token_it_prints_one_and_listens_on_loopback(tmp_path):
    command = [*COMMAND, "serve", "new/store", "--port", 0]
    with servers.serving(command, tmp_path / "log", "#token=", CEREBRO_TOKEN="") as process:
        sockets = psutil.Process(process.pid).net_connections("tcp")
        assert [each.laddr.ip for each in sockets] == ["127.0.0.1"]
    assert (tmp_path / "new/store").is_dir()


def test_a_cross_validation_keeps_its_scorer_and_gives_each_folds_model(served):
    home, client = served
    (home / "own.py").write_text("def gap(y, p): return abs(y - p).mean()")
    order = job("folds", 1)
    order["data"] |= {"validation": {"k": 2}}
    order["search"] |= {"scorer": "own.py:gap", "metric": "gap", "mode": "min"}
    for table, key in (("search", "scorer"), ("data", "validation_data")):
        outside = order | {table: order[table] | {key: "../own.py:gap"}}
        refusal = client.post("/searches", json=outside).json()["detail"]
        assert f'"{table}.{key}" must lie under' in refusal
    assert client.post("/searches", json=order).status_code == 202
    await_status(client, "folds", "completed")
    (home / "own.py").unlink()
    client.post("/searches/folds/trials/0/extend", json={"epochs": 1})
    assert await_status(client, "folds", "completed")["metric"] == "val_gap"
    trial = trials_of(client, "folds")[0]
    assert (trial["epochs"], trial["score"]) == (2, pytest.approx(sum(trial["fold_scores"]) / 2))
    assert "the folds 0 to 1" in client.get("/searches/folds/model?fold=2").json()["detail"]
    models = [client.get("/searches/folds/model", params={"fold": n}) for n in (0, 1)]
    assert [reply.status_code for reply in models] == [200, 200]
    assert models[0].content != models[1].content
