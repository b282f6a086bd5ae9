"""`cerebro serve` in a process of its own, and jobs on the NumPy framework."""

from contextlib import contextmanager

import httpx
import numpy as np
import pandas as pd

from tests.cli.running import COMMAND
from tests.faults import wait_until
from tests.integration import servers

TOKEN = "test-token"
MODEL = """
from cerebro_numpy import Estimator, Linear

EDITION = 1


def build(params, summary):
    return Estimator(Linear(summary.features.shape[0]), lr=float(params["lr"]))


def note_edition(logs):
    logs["edition"] = EDITION
"""
SLOW = """
import os
import time

import model


def build(params, summary):
    def end_epoch(_, epoch, logs):
        model.note_edition(logs)
        if not os.path.exists("hurry"):
            time.sleep(params["nap"])

    if params["note"] != "plain":
        raise ValueError(f"cannot build {params['note']}")
    estimator = model.build(params, summary)
    estimator.on_epoch_end = end_epoch
    return estimator
"""


def home_in(folder):
    """Writes a job's table and builder there. Its epochs nap until the file "hurry" exists."""
    x, y = np.random.default_rng(0).normal(size=(2, 400))
    table = pd.DataFrame({"x": x, "y": y, "side": np.where(x > y, "right", "left")})
    table.to_csv(folder / "points.csv", index=False)
    (folder / "model.py").write_text(MODEL)
    (folder / "slow.py").write_text(SLOW)
    return folder


def job(name, epochs, nap=0.0, **space):
    return {
        "name": name,
        "estimator": "slow.py:build",
        "data": {"path": "points.csv", "features": ["x", "y"], "labels": ["side"]},
        "search": {"method": "grid", "epochs": epochs, "metric": "accuracy"},
        "space": {"lr": [0.01, 0.001], "note": "plain", "nap": nap} | space,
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
