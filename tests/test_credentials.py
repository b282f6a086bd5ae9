"""No credential is stored, returned or logged."""

import json
import logging
import traceback
from dataclasses import asdict
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from cerebro.credentials import hide_credentials
from cerebro.errors import ConfigError, DamagedData, StoreError
from cerebro.jobs import assembly, schema
from cerebro.server import job_queue
from cerebro.server.admission import Admission
from cerebro.server.app import create_app
from cerebro.server.stored_job import StoredJob
from cerebro.storage.formats import dump_header
from cerebro.storage.retry import with_retries
from cerebro.storage.search_folder import SearchFolder

ROOT, TRACKER = "s3://hushed:hush/1@bucket/open", "http://ann:hush@127.0.0.1:1"
JOB = {
    "name": "s",
    "estimator": "model.py:build",
    "data": {"path": f"{ROOT}/rows", "validation_data": f"{ROOT}/other@rows"},
    "search": {"method": "grid", "epochs": 1},
    "mlflow": {"tracking_uri": TRACKER},
}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("to http://ann:hush@host:5000/health failed", "to http://...@host:5000/health failed"),
        ("'postgresql+pg://a@b.c:hush@db/x'", "'postgresql+pg://...@db/x'"),
        ("mysql://ann:p@ss@db/x, mail a@b.c", "mysql://...@db/x, mail a@b.c"),
        ("http://ann:my hush@host", "http://...@host"),
        ("s3://AKIA:12/hu+sh@bucket/a@b", "s3://...@bucket/a@b"),
        ("s3:/AKIA:hush@bucket", "s3:/...@bucket"),
        ("https://hush@host/x", "https://...@host/x"),
        (
            "s3://b?region=x&access_key=a&secret_key=b/c",
            "s3://b?region=x&access_key=...&secret_key=...",
        ),
        ("url: /a?sv=1&sig=hush%3D (Caused", "url: /a?sv=1&sig=... (Caused"),
        ("/a?X-Amz-Credential=a&X-Amz-Signature=b", "/a?X-Amz-Credential=...&X-Amz-Signature=..."),
        ("'sc://host:1/;user_id=me;x-own=hush'", "'sc://host:1/;...'"),
        ("postgresql://u:1234/5@h/db", "postgresql://...@h/db"),
        ("{'user': 'ann', 'password': 'hush'}", "{'user': 'ann', 'password': '...'}"),
        ("Authorization: Bearer hush, sent", "Authorization: Bearer ... sent"),
        ("Server=a;UID=b;PWD=hush", "Server=a;UID=b;PWD=..."),
        ("spark.hadoop.fs.s3a.secret.key=hush", "spark.hadoop.fs.s3a.secret.key=..."),
        ("fs.azure.account.key.me.dfs.example=hush", "fs.azure.account.key.me.dfs.example=..."),
        ("login(token=\"hush\", password='a b')", "login(token=..., password=...)"),
    ],
)
def test_credentials_are_hidden(text, shown):
    assert hide_credentials(text) == hide_credentials(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "abfs://box@me.dfs.example/at 12:30@home",
        "hdfs://ann@master:9000/runs/a@b",
        "tcp://host:8786 refused ann@example.com",
        "http://[::1]:80/a@b",
        "sqlite:///runs.db?timeout=30",
        'sorted(rows, key=len), pad_token="[PAD]", max_tokens=5, the column "token=the"',
    ],
)
def test_other_text_stays(text):
    assert hide_credentials(text) == text


def test_errors_their_causes_and_the_log_show_none(caplog):
    def refuse():
        raise PermissionError("https://127.0.0.1/a?sig=" + "hu" + "sh")

    with pytest.raises(StoreError) as refusal:
        with_retries("read", refuse)
    try:
        refuse()
    except OSError:
        logging.getLogger("cerebro").exception("%s failed", TRACKER)
    said = [
        caplog.text,
        repr(DamagedData(ROOT)),
        "".join(traceback.format_exception(refusal.value)),
    ]
    assert [("hush" in text, "..." in text) for text in said] == [(False, True)] * 3


@pytest.mark.parametrize(
    "backend",
    [
        {"kind": "dask", "address": "ann:hush@127.0.0.1:1"},
        {"kind": "spark", "master": "spark://ann:hush@127.0.0.1:1"},
    ],
)
def test_a_password_that_a_cluster_would_only_log_is_refused(backend):
    job = schema.parse(JOB | {"store": "store", "backend": backend})
    with pytest.raises(ConfigError, match="Remove it") as refusal, assembly.open_backend(job, 0):
        pass
    assert "hush" not in str(refusal.value)


@pytest.fixture
def serve(store, tmp_path):
    """Starts a server whose queue stands still."""
    (tmp_path / "model.py").write_text("def build(params): ...")

    def start(roots, addresses):
        app = create_app(store.prefix_path, Admission(tmp_path, roots, addresses), "token")
        return TestClient(app, "http://test/api/v1", headers={"Authorization": "Bearer token"})

    return start


def take_turn(client, monkeypatch):
    """The job that the server gives to the search's process; None if it starts none."""
    started = [None]

    def start(job, *rest):
        started.append(job)
        raise OSError("It is not run here.")

    monkeypatch.setattr(job_queue, "SearchProcess", start)
    client.post("/searches/s/resume")
    client.app.state.job_queue._take_turn("s")
    return started[-1]


def test_a_job_is_stored_without_credentials_and_runs_with_the_servers(serve, store, monkeypatch):
    client = serve([ROOT], [TRACKER])
    assert client.post("/searches", json=JOB).status_code == 202
    job = take_turn(client, monkeypatch)
    assert (job.data.given("features", "labels"), job.mlflow.given()) == (
        JOB["data"],
        JOB["mlflow"],
    )

    lacking = serve([ROOT], [])
    assert take_turn(lacking, monkeypatch) is None
    assert "no --allow for. Start the server with" in lacking.get("/searches/s").json()["error"]

    renewed = TRACKER.replace("hush", "hushier")
    assert take_turn(serve([ROOT], [renewed]), monkeypatch).mlflow.tracking_uri == renewed
    stored = [file.read_text() for file in Path(store.prefix_path).rglob("*.json")]
    assert len(stored) > 3
    assert "hush" not in "".join([*stored, client.get("/searches/s/job").text])


def test_a_job_that_was_stored_with_credentials_runs_and_shows_none(serve, store, monkeypatch):
    old = StoredJob(JOB, str(Path(store.prefix_path).parent), 1.5, error=f"{TRACKER} is down")
    SearchFolder(store, "s").write("job.json", dump_header(asdict(old)))
    client = serve([ROOT], [TRACKER])
    replies = [client.get(path).json() for path in ("/searches", "/searches/s/job")]
    assert "hush" not in json.dumps(replies)
    assert take_turn(client, monkeypatch).data.path == f"{ROOT}/rows"
    assert b"hush" not in SearchFolder(store, "s").read("job.revisions/00000000.json")


def test_what_the_server_could_not_store_or_tell_apart_is_refused(serve):
    reply = serve([ROOT], [TRACKER]).post("/searches", json=JOB | {"space": {"db": [TRACKER]}})
    assert (reply.status_code, "from the environment" in reply.text) == (422, True)
    with pytest.raises(ConfigError, match=r"http://\.\.\.@127.0.0.1:1 is given twice"):
        serve([], [TRACKER, TRACKER.replace("ann", "bob")])
