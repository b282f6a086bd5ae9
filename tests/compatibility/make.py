"""Stores one of everything in the current format: python -m tests.compatibility.make FOLDER

Pickles keep the paths of source files, and journals the host's name. So run it from a copy of the
project, on a machine whose name may be published.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import mlflow
from pyspark.ml import PipelineModel

from cerebro.backend import LocalBackend
from cerebro.backend.spark.backend import spark_session
from cerebro.storage import LocalStore
from cerebro.tracking import Logger, MLflowLogger
from tests.compatibility import program
from tests.compatibility.outcomes import outcome_of
from tests.integration import serving


class Interrupter(Logger):
    def on_epoch_end(self, trial, epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt


def serve(backend, home):
    """The store's first search: one epoch, with a second from an unbroken run to compare."""
    shutil.copy(program.__file__, home)
    backend.prepare_data(home / "store", program.table(), 0.25, num_partitions=1)
    with serving.server(home) as (_, client):
        client.post("/searches", json=program.JOB).raise_for_status()
        serving.await_status(client, "served", "completed")
        longer = {"name": "longer", "search": program.JOB["search"] | {"epochs": 2}}
        client.post("/searches", json=program.JOB | longer).raise_for_status()
        serving.await_status(client, "longer", "completed")
        history = client.get("/searches/longer/trials/0/history").json()
    shutil.rmtree(home / "store/runs/longer")
    return history


def main(folder, scratch):
    store, other, table = LocalStore(scratch / "store"), scratch / "other", program.table()
    with LocalBackend(2) as backend:
        expected = {"served": serve(backend, scratch)}
        finished = program.grid(backend, store, 2).fit(table)
        with suppress(KeyboardInterrupt):
            program.asha(backend, store, loggers=[Interrupter()]).fit(table)
        expected["finished"] = outcome_of(finished)
        expected["extended"] = outcome_of(program.grid(backend, other, 3).fit(table))
        logger = MLflowLogger(f"sqlite:///{scratch}/mlflow.db")
        expected["resumed"] = outcome_of(program.asha(backend, other, loggers=[logger]).fit(table))
    shutil.copytree(store.prefix_path, folder / "store")
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    mlflow.set_tracking_uri(logger.tracking_uri)
    mlflow.artifacts.download_artifacts(logger.model_uri, dst_path=str(folder / "mlflow"))
    with spark_session("make", "local[1]", {"spark.ui.enabled": "false"}):
        PipelineModel([finished.to_spark()]).save(str(folder / "pipeline"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary))
