"""`cerebro serve` in a process of its own, and jobs for it."""

from contextlib import contextmanager

import httpx

from tests.cli.running import COMMAND, example_job
from tests.faults import wait_until
from tests.integration import servers

TOKEN = "test-token"
MODEL = """
import time

import model


def build(params, summary):
    if params["note"] != "plain":
        raise ValueError(f"cannot build {params['note']}")
    estimator = model.build(params, summary)
    estimator.on_epoch_end = lambda *_: time.sleep(params["nap"])
    return estimator
"""


def home_in(folder):
    example_job(folder)
    (folder / "slow.py").write_text(MODEL)
    return folder


def job(name, epochs, nap=0.0, **space):
    return {
        "name": name,
        "estimator": "slow.py:build",
        "data": {"path": "rings.csv", "features": ["x", "y"], "labels": ["ring"]},
        "search": {"method": "grid", "epochs": epochs, "metric": "accuracy"},
        "space": {"lr": [0.01, 0.001], "width": 8, "note": "plain", "nap": nap} | space,
        "backend": {"workers": 2},
    }


@contextmanager
def server(home, port=None):
    """Yields its process and a client, whose paths start after /api/v1."""
    port = port or servers.free_port()
    command = [*COMMAND, "serve", "store", "--port", port]
    options = {"headers": {"Authorization": f"Bearer {TOKEN}"}, "timeout": 120, "trust_env": False}
    with (
        servers.serving(command, home / "log", port, CEREBRO_TOKEN=TOKEN) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", **options) as client,
    ):
        yield process, client


def await_status(client, name, *statuses):
    wanted = (*statuses, "failed")
    wait_until(lambda: client.get(f"/searches/{name}").json()["status"] in wanted, 300)
    search = client.get(f"/searches/{name}").json()
    assert search["status"] in statuses, search
    return search


def trials_of(client, name):
    return client.get(f"/searches/{name}/trials").json()["items"]
