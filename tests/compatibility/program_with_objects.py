"""A user's program whose builder refers to a store and to libraries' objects.

It made `objects_in_format_1`, under the release of that format, when run as a module with that
folder as its argument. Add to it and change nothing.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from pandas import Timedelta

from cerebro.backend import LocalBackend
from cerebro.storage import LocalStore, Store
from cerebro.tracking import Logger
from cerebro.tune import GridSearch, hp_choice
from tests.compatibility import program
from tests.compatibility.outcomes import outcome_of
from tests.integration import serving

FEATURES = LocalStore("/features")
ARCHIVE = Store("s3://bucket/models", region="eu-west-1")
WINDOW = Timedelta(days=2)


def build(params, summary):
    width = len(FEATURES.runs_path) // len(ARCHIVE.prefix_path) + WINDOW.days
    return program.build({"lr": params["lr"], "layer": (width, "tanh")}, summary)


def narrow(params):
    """Format 1 kept only the search's own columns for it, since it makes its Estimator itself."""
    import keras

    from cerebro.keras import Estimator

    layer = keras.layers.Dense(
        1, "sigmoid", kernel_initializer="zeros", name=FEATURES.runs_path[-4:]
    )
    optimizer, model = (
        keras.optimizers.SGD(params["lr"]),
        keras.Sequential([keras.Input((3,)), layer]),
    )
    return Estimator(model=model, optimizer=optimizer, loss="binary_crossentropy")


def table():
    return program.table().assign(unused=range(80))


def on_table(backend, store, **options):
    """It has no name."""
    space = {"lr": hp_choice([0.1, 0.3])}
    options |= {"tensorboard": False, **program.OPTIONS}
    return GridSearch(backend, store, narrow, space, 3, **options).fit(table())


def on_prepared(backend, store, **options):
    """It prepares its rows each time, as a scheduled script does."""
    backend.prepare_data(store, table(), 0.25)
    options |= {"name": "prepared", "tensorboard": False, **program.OPTIONS}
    return GridSearch(backend, store, build, {"lr": 0.03}, 3, **options).fit_on_prepared_data()


JOB = program.JOB | {"estimator": "served.py:build", "space": {"lr": [0.03]}}
SERVED = """
import program
from cerebro.storage import LocalStore, Store

STORES = LocalStore("/features"), Store("s3://bucket/models", region="eu-west-1")


def build(params, summary):
    width = len(STORES[0].runs_path + STORES[1].runs_path) % 5 + 1
    return program.build({"lr": params["lr"], "layer": (width, "tanh")}, summary)
"""


class Interrupter(Logger):
    def on_epoch_end(self, trial, epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt


def make(folder, scratch):
    expected = {}
    with LocalBackend(2) as backend:
        for search in (on_table, on_prepared):
            with suppress(KeyboardInterrupt):
                search(backend, scratch / "store", loggers=[Interrupter()])
            expected[search.__name__] = outcome_of(search(backend, scratch / "other"))
    shutil.copy(program.__file__, scratch)
    (scratch / "served.py").write_text(SERVED)
    with serving.server(scratch) as (_, client):
        for name, epochs in (("served", 1), ("longer", 2)):
            job = JOB | {"name": name, "search": JOB["search"] | {"epochs": epochs}}
            client.post("/searches", json=job).raise_for_status()
            serving.await_status(client, name, "completed")
        expected["served"] = client.get("/searches/longer/trials/0/history").json()
    shutil.rmtree(scratch / "store/runs/longer")
    shutil.copytree(scratch / "store", folder / "store")
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    from tests.compatibility import program_with_objects

    with tempfile.TemporaryDirectory() as temporary:
        program_with_objects.make(Path(sys.argv[1]).resolve(), Path(temporary))
