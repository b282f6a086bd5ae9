"""The API on stored searches and on bad input. No search is run here."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from starlette.testclient import TestClient

from cerebro import events
from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.server.admission import Admission
from cerebro.server.app import create_app
from cerebro.server.stored_job import MARK, StoredJob
from cerebro.space.tree import Space
from cerebro.storage.search_folder import SearchFolder
from cerebro.tune import KFold, hp_uniform
from tests.models import features, make_table, search, tiny
from tests.scheduling.test_scheduler import FULL, POLICIES, SPACE
from tests.simulation import Simulation
from tests.tracking import stepping

JOB = {
    "name": "job",
    "estimator": "model.py:build",
    "data": {"path": "rows.csv"},
    "search": {"method": "grid", "epochs": 2},
    "space": {"lr": [0.1, 0.01]},
}


@pytest.fixture
def client(store, tmp_path):
    """It is not entered, so the server's queue stands still."""
    home = tmp_path / "home"
    for folder in (home, tmp_path / "outside", tmp_path / "root"):
        (folder / "parts").mkdir(parents=True)
        (folder / "model.py").write_text("def build(params): ...")
        (folder / "rows.csv").write_text("features,label\n1,0\n")
    (home / "broken.py").write_text("def build(")
    (home / "link.py").symlink_to(tmp_path / "outside/model.py")
    (home / "package").mkdir()
    (home / "package/model.py").write_text("def build(params): ...")
    (home / "package/__init__.py").symlink_to(tmp_path / "outside/model.py")
    (home / "parts/0.csv").symlink_to(tmp_path / "outside/rows.csv")
    admission = Admission(home, [str(tmp_path / "root"), "s3://bucket/open"], ["yarn"])
    app = create_app(store.prefix_path, admission, "token")
    return TestClient(app, "http://test/api/v1", headers={"Authorization": "Bearer token"})


def stored(store, name, events_kept=None, **options):
    simulation = Simulation(FULL, SPACE, (3, 2), **options)
    simulation.run()
    SearchFolder(store, name).journal().append(simulation.journal[:events_kept])
    return simulation


def test_every_route_needs_the_token(client):
    paths = client.get("http://test/openapi.json").json()["paths"]
    assert len(paths) > 15
    for path, methods in paths.items():
        for method in methods:
            for header in ("", "Bearer other", "Basic token", "token"):
                url = "http://test" + re.sub(r"\{\w+\}", "0", path)
                reply = client.request(method, url, headers={"Authorization": header}, content="{")
                assert reply.status_code == 401


@pytest.mark.slow
def test_a_cross_validated_winner_is_downloaded_as_one_model(client, store, backend, tmp_path):
    import keras

    table = make_table()
    result = search(backend, store, tiny, None, 1, table, name="s", validation=KFold(2))
    (tmp_path / "best.keras").write_bytes(client.get("/searches/s/model").content)
    found = keras.saving.load_model(tmp_path / "best.keras").predict(features(table), verbose=0)
    expected = np.stack(result.transform(table)["label__output"]).reshape(found.shape)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_job_replaces_a_search_of_its_name_only_with_overwrite(client, store):
    stored(store, "job")
    assert client.post("/searches", json=JOB).status_code == 409
    reply = client.post("/searches", json=JOB | {"search": JOB["search"] | {"overwrite": True}})
    assert (reply.status_code, reply.json()["status"], reply.json()["events"]) == (202, "queued", 0)


def test_a_search_run_elsewhere_is_shown_and_not_steered(client, store):
    state = stored(store, "s", fate=lambda hop: "raise" if hop.trial == 1 else None).state
    search, best = client.get("/searches/s").json(), state.ranking()[0]
    assert (search["status"], search["best_params"]) == ("completed", best.params)
    assert search["progress"]["trials"] == {"completed": 2, "failed": 1}
    page = client.get("/searches/s/trials?offset=1&limit=1").json()
    assert (page["total"], [t["error"] for t in page["items"]]) == (3, ["bug in 1"])
    assert client.get("/searches/s/histories?trial=2").json() == {"2": state.trials[2].history}
    assert client.get("/searches/s/trials/2/history").json() == state.trials[2].history
    assert sum(hop["kind"] == "train" for hop in client.get("/searches/s/hops").json()) == 8
    assert client.get("/searches/s/trials/3").status_code == 404
    assert client.get("/searches/s/trials/1/model").status_code == 409
    assert client.get("/searches/s/job").status_code == 409
    reply = client.post("/searches/s/trials/0/extend", json={"epochs": 1})
    assert (reply.status_code, "can only show it" in reply.text) == (409, True)


def test_json_is_compressed_for_a_client_that_takes_it_and_the_stream_is_not(client, store):
    stored(store, "s")
    plain = client.get("/searches/s/hops", headers={"Accept-Encoding": "identity"})
    packed = client.get("/searches/s/hops", headers={"Accept-Encoding": "gzip"})
    assert packed.json() == plain.json()
    assert int(packed.headers["Content-Length"]) < int(plain.headers["Content-Length"]) / 3
    assert "Content-Encoding" not in client.get("/searches/s/events").headers


def test_the_view_follows_the_journal_also_when_it_starts_afresh(client, store):
    simulation, folder = stored(store, "s", 10), SearchFolder(store, "s")
    assert client.get("/searches/s").json()["status"] == "paused"
    with folder.lock():
        assert client.get("/searches/s").json()["status"] == "running"
    folder.journal().append(simulation.journal[10:])
    assert client.get("/searches/s").json()["events"] == len(simulation.journal)
    folder.journal().clear()
    first = simulation.journal[0]
    folder.journal().append([events.SearchCreated("s", {}, first.settings, first.layout, at=9)])
    assert client.get("/searches/s/trials").json()["items"] == []


def test_the_stream_has_each_event_once_and_resumes(client, store):
    journal = stored(store, "s").journal
    lines = client.get("/searches/s/events").text.splitlines()
    sent = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event["type"] for event in sent] == [type(event).__name__ for event in journal]
    rest = client.get("/searches/s/events", headers={"Last-Event-ID": "5"}).text
    assert rest.splitlines() == lines[15:]


def test_searches_come_in_pages_and_a_damaged_one_hides_no_other(client, store):
    stored(store, "old")
    SearchFolder(store, "damaged").write("journal/00000000.jsonl", b"nonsense\n")
    for name in "abc":
        assert client.post("/searches", json=JOB | {"name": name}).status_code == 202
    pages = [client.get(f"/searches?offset={n}&limit=3").json() for n in (0, 3)]
    assert [search["name"] for search in pages[0]["items"]] == ["c", "b", "a"]
    assert {(s["name"], s["status"]) for s in pages[1]["items"]} == {
        ("old", "completed"),
        ("damaged", "failed"),
    }


def test_a_connect_token_is_neither_stored_nor_shown(store, tmp_path):
    url = "sc://127.0.0.1:1/;token=hush"
    (tmp_path / "model.py").write_text("def build(params): ...")
    app = create_app(store.prefix_path, Admission(tmp_path, [], [url]), "token")
    client = TestClient(app, "http://test/api/v1", headers={"Authorization": "Bearer token"})
    for backend, words in [
        ([{"conf": {"spark.hadoop.fs.s3a.key": "hush"}}], "must be a"),
        ({"kind": "spark", "master": [url]}, "must be a valid string"),
        ({"kind": "dask", "address": f"{url}ed"}, "no --allow"),
        (url, "must be a"),
    ]:
        reply = client.post("/searches", json=JOB | {"data": {}, "backend": backend})
        assert (reply.status_code, words in reply.text, "hush" in reply.text) == (422, True, False)
    assert store.files(store.prefix_path) == []
    backend = {"kind": "spark", "master": url}
    assert client.post("/searches", json=JOB | {"data": {}, "backend": backend}).status_code == 202
    assert client.get("/searches/job/job").json()["backend"]["master"] == "sc://127.0.0.1:1/;..."
    assert b"hush" not in SearchFolder(store, "job").read("job.json")


def test_a_search_from_python_that_takes_a_name_is_not_steered_by_its_old_job(client, store):
    client.post("/searches", json=JOB)
    stored(store, "job", 10)
    search = client.get("/searches/job").json()
    assert (search["status"], search["steerable"]) == ("paused", False)


def test_a_client_that_asks_only_for_changes_has_all_trials_as_they_are(client, store):
    simulation = Simulation(POLICIES[2], SPACE, (4, 6), fate=lambda hop: hop.trial == 1 and "raise")
    simulation.run()
    assert any(getattr(event, "replaces", None) is not None for event in simulation.journal)
    journal, known, sizes = SearchFolder(store, "s").journal(), {}, []
    for seen in range(0, len(simulation.journal), 3):
        journal.append(simulation.journal[seen : seen + 3])
        changed = client.get(f"/searches/s/trials?after={seen}").json()["items"]
        known |= {trial["id"]: trial for trial in changed}
        assert list(known.values()) == client.get("/searches/s/trials").json()["items"]
        sizes.append(len(changed))
    assert sum(sizes) < 3 * len(sizes) < len(known) * len(sizes)


def test_a_trials_metrics_are_those_of_the_epoch_that_it_keeps(client, store):
    def objective(params, epochs):
        return params["x"] + epochs

    state = stored(store, "s", objective=objective, keep="best").state
    trial = client.get("/searches/s/trials/0").json()
    assert trial["metrics"] == {"val_loss": state.trials[0].params["x"] + 1}


def test_importances_go_by_the_metric_that_is_asked_for(client, store):
    space = Space({"x": hp_uniform(0, 1), "deep": {"y": hp_uniform(0, 1)}})
    simulation = Simulation(FullTraining(random_sampler(space)), space, (40, 1))
    trials = simulation.run().trials
    for event in simulation.journal:
        if isinstance(event, events.HopFinished) and event.outcome.logs:
            event.outcome.logs["size"] = trials[event.trial].params["deep"]["y"]
    SearchFolder(store, "s").journal().append(simulation.journal)
    assert client.get("/searches/s/importances").json()["x"] > 0.7
    assert client.get("/searches/s/importances?metric=size&mode=max").json()["deep.y"] > 0.7
    assert '"mode" must be' in client.get("/searches/s/importances?metric=size").json()["detail"]
    assert client.get("/searches/s/importances?metric=absent&mode=min").status_code == 422


def test_a_request_that_is_sent_again_with_its_key_is_carried_out_once(client, store, tmp_path):
    job = JOB | {"space": {"x": [0.1, 0.5]}}
    client.post("/searches", json=job)
    assert client.get("/searches/job/job").json() == job
    folder, simulation = SearchFolder(store, "job"), Simulation(FULL, SPACE, (1, 2))
    simulation.run()
    created, *rest = simulation.journal
    mark = {MARK: StoredJob.read(folder).mark}
    folder.journal().append([replace(created, fingerprint=mark), *rest])
    app = create_app(store.prefix_path, Admission(tmp_path / "home", [], []), "token")
    restarted = TestClient(app, str(client.base_url), headers=client.headers)

    def sent(server, path, body, key):
        reply = server.post(f"/searches/job/{path}", json=body, headers={"Idempotency-Key": key})
        return reply.json()["id"], reply.json()["target_epochs"]

    for server in (client, client, restarted):
        assert sent(server, "trials", {"params": {"x": 1}}, "a") == (1, 2)
        assert sent(server, "trials/0/clone", {"weights": False}, "a") == (2, 2)
        assert sent(server, "trials/0/extend", {"epochs": 3}, "a") == (0, 5)
    assert [sent(client, "trials", {"params": {"x": 1}}, key)[0] for key in ("b", "", "")] == [
        3,
        4,
        5,
    ]
    assert repr(client.get("/searches/job/trials/1").json()["params"]) == "{'x': 1.0}"


def test_a_queued_search_can_be_paused_and_cancelled(client):
    assert client.post("/searches", json=JOB).json()["status"] == "queued"
    assert client.post("/searches", json=JOB).status_code == 409
    assert client.post("/searches/job/trials", json={"params": {}}).status_code == 409
    steps = ("pause", "resume", "stop", "resume")
    statuses = [client.post(f"/searches/job/{step}").json().get("status") for step in steps]
    assert statuses == ["paused", "queued", "stopped", None]
    assert client.post("/searches", json=JOB).json()["status"] == "queued"


@pytest.mark.parametrize(
    "change",
    [
        {"name": None},
        {"estimator": "../root/model.py:build", "data": {"path": "../root/rows.csv"}},
        {"data": {"path": "s3://bucket/open/rows"}},
        {"backend": {"kind": "spark", "master": "yarn", "conf": {"spark.executor.cores": 2}}},
        {"mlflow": {"tracking_uri": "sqlite:///runs.db"}},
    ],
)
def test_what_the_server_was_told_of_is_admitted(client, change):
    assert client.post("/searches", json=JOB | change).status_code == 202


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "../up"}, "name"),
        ({"name": "漢" * 100}, "name"),
        ({"name": "x "}, "name"),
        ({"estimator": "package.model:build"}, '"estimator" must lie under'),
        ({"space": {"\ud800": [1]}}, '"space" must hold only valid Unicode'),
        ({"space": {"a": json.loads("[" * 50 + "]" * 50)}}, '"space" must be nested at most'),
        ({"search": {"method": "grid", "epochs": 2, "seed": -1}}, "seed must be"),
        ({"search": {"method": "grid", "epochs": 2, "metric": ""}}, '"search.metric" must'),
        ({"store": "elsewhere"}, 'Unknown key "store"'),
        ({"estimator": "../outside/model.py:build"}, '"estimator" must lie under'),
        ({"estimator": "link.py:build"}, '"estimator" must lie under'),
        ({"estimator": "os:getcwd"}, '"estimator" names os.py, and there is no such file'),
        ({"estimator": "model.py:biuld"}, '"estimator": model.py has no "biuld". Did you mean'),
        ({"estimator": "broken.py:build"}, '"estimator" names a file that cannot be run'),
        ({"data": {"path": "../outside/rows.csv"}}, '"data.path" must lie under'),
        ({"data": {"path": "parts"}}, '"data.path" must lie under'),
        ({"data": {"path": "absent.csv"}}, '"data.path" names'),
        ({"data": {"path": "a\0b"}}, '"data.path" is not a path'),
        ({"data": {"path": "file:/etc/hosts"}}, '"data.path" must be a plain URI'),
        ({"mlflow": {"tracking_uri": "sqlite:///file:/a.db"}}, '"mlflow.tracking_uri"'),
        ({"data": {"path": "s3://bucket/opener"}}, '"data.path" must be a plain URI'),
        ({"data": {"path": "s3://bucket/open/../shut"}}, '"data.path" must be a plain URI'),
        ({"data": {"path": "rows.csv", "validation": 2}}, "validation must be a fraction"),
        ({"search": {"method": "grid", "epochs": "2"}}, '"search.epochs" must be'),
        ({"search": {"method": "random", "epochs": 2}}, '"search.models" is missing'),
        ({"space": {"lr": {"uniform": [1]}}}, '"space.lr.uniform" must be'),
        ({"backend": {"workers": 10**6}}, '"backend.workers" must be at most'),
        ({"backend": {"kind": "spark", "master": "other"}}, '"backend.master"'),
        ({"backend": {"kind": "spark", "conf": {"spark.jars": "a.jar"}}}, '"backend.conf"'),
        ({"mlflow": {"tracking_uri": "sqlite:///../outside/a.db"}}, '"mlflow.tracking_uri"'),
    ],
)
def test_a_bad_job_names_its_field_and_stores_nothing(client, store, change, words):
    headers = {"Content-Type": "application/json"}
    reply = client.post("/searches", content=json.dumps(JOB | change), headers=headers)
    assert reply.status_code == 422
    assert words in reply.json()["detail"]
    assert not store.exists(store.runs_path)


def test_other_bad_requests_say_what_is_wrong(client):
    def said(method, path, **options):
        reply = client.request(method, path, **options)
        return f"{reply.status_code} {reply.json()['detail']}"

    as_json = {"Content-Type": "application/json"}
    assert said("GET", "/searches?limit=0").startswith('422 "limit" must be')
    assert said("GET", "/searches/%2E%2E").startswith("404 There is no search")
    assert said("POST", "/searches", json=[]).startswith("422 The body must be a JSON object")
    assert said("POST", "/searches", content="{", headers=as_json).startswith("422 The body is not")
    assert said("POST", "/searches", content=iter([b" " * 2**19] * 3)).startswith("413 ")
    assert 'Did you mean "weights"' in said(
        "POST", "/searches/s/trials/0/clone", json={"weight": 1}
    )


def test_steps_are_shown_only_while_a_driver_runs_and_their_curves_stay(client, store):
    folder = SearchFolder(store, "s")
    folder.journal().append(stepping.until(stepping.run(), 30))
    with folder.lock():
        search, trial = (client.get(f"/searches/s{path}").json() for path in ("", "/trials/0"))
        changed = client.get(f"/searches/s/trials?after={search['events'] - 1}").json()
    assert (search["progress"]["fraction"], search["progress"]["seconds_left"]) == (0.25, 75)
    assert [trial["progress"][key] for key in ("steps", "planned_steps", "loss")] == [50, 200, 0.2]
    assert changed["total"] == 1
    assert client.get("/searches/s/trials/0").json()["progress"] is None
    assert client.get("/searches/s").json()["progress"]["seconds_left"] is None
    points = client.get("/searches/s/steps?trial=0").json()["0"]
    assert [point["step"] for point in points] == [10, 20, 30, 40, 50]
