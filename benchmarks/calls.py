"""The calls around a search, each beside the plain libraries' way of doing the same.

It prints how many times as long Cerebro's call takes, for the least of a few tries.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count

import numpy as np
import pandas as pd

from cerebro.backend import LocalBackend
from cerebro.tune import GridSearch, hp_choice, load_result

EPOCHS, BATCH, CLASSES = 2, 64, 10


def make_frame(rows, columns):
    values = np.random.default_rng(0).normal(size=(rows, columns)).astype("float32")
    frame = pd.DataFrame(values, columns=[f"x{n}" for n in range(columns)])
    return frame.assign(label=values[:, :CLASSES].argmax(axis=1))


def read_features(frame):
    return frame.drop(columns="label").to_numpy(copy=True)


class Torch:
    """The builder, and the plain ways to predict, train and export."""

    @staticmethod
    def build(params):
        import torch
        from torch import nn

        from cerebro.torch import Estimator

        layers = nn.Linear(params["columns"], 64), nn.ReLU(), nn.Linear(64, CLASSES)
        model = nn.Sequential(*layers)
        optimizer = torch.optim.Adam(model.parameters(), params["lr"])
        loss = nn.CrossEntropyLoss()
        return Estimator(model=model, optimizer=optimizer, loss=loss, batch_size=BATCH)

    @staticmethod
    def predict(result, features):
        import torch

        with torch.no_grad():
            return result.torch()(torch.from_numpy(features)).numpy()

    @staticmethod
    def train(estimator, frame):
        import torch

        from benchmarks.harness import torch_loop

        rows = torch.from_numpy(read_features(frame)), torch.tensor(frame["label"].to_numpy())
        for _ in range(EPOCHS):
            batches = torch_loop.sliced(rows, BATCH, True)
            torch_loop.train(estimator.model, estimator.optimizer, batches)

    @staticmethod
    def export(result, features, path):
        import torch

        program = torch.export.export(result.torch(), (torch.from_numpy(features),))
        torch.export.save(program, f"{path}.pt2")


class Keras:
    """The same as `Torch`."""

    @staticmethod
    def build(params):
        import keras

        from cerebro.keras import Estimator

        layers = keras.layers.Dense(64, "relu"), keras.layers.Dense(CLASSES, "softmax")
        model = keras.Sequential([keras.Input((params["columns"],)), *layers])
        model.compile(keras.optimizers.Adam(params["lr"]), "sparse_categorical_crossentropy")
        return Estimator(model=model, batch_size=BATCH)

    @staticmethod
    def predict(result, features):
        return result.keras().predict_on_batch(features)

    @staticmethod
    def train(estimator, frame):
        estimator.model.fit(read_features(frame), frame["label"], BATCH, EPOCHS, verbose=0)

    @staticmethod
    def export(result, features, path):
        result.keras().export(path, verbose=False)


def transform_by_hand(library, result, frame):
    outputs = library.predict(result, read_features(frame))
    return frame.assign(label__output=list(outputs), label__class=outputs.argmax(axis=1))


def bootstrap_by_hand(library, result, frame):
    """An interval of the mean loss, from 1,000 resamples of the rows' losses."""
    outputs = library.predict(result, read_features(frame))
    losses = np.log(np.exp(outputs).sum(axis=1)) - outputs[np.arange(len(frame)), frame["label"]]
    rng = np.random.default_rng(0)
    means = [losses[rng.integers(len(losses), size=len(losses))].mean() for _ in range(1000)]
    return np.quantile(means, [0.025, 0.975])


def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def list_calls(library, backend, rows, columns, folder):
    """Yields each call's name, Cerebro's way and the plain way."""
    frame, space = make_frame(rows, columns), {"lr": hp_choice([1e-3, 1e-2]), "columns": columns}
    options = {"feature_columns": list(frame.columns[:-1]), "validation": 0.2, "verbose": 0}

    def fit():
        store = tempfile.mkdtemp(dir=folder)
        return store, GridSearch(backend, store, library.build, space, EPOCHS, **options).fit(frame)

    store, result = fit()
    best, path = result.best_params, f"{folder}/export"

    def train(times=1):
        for _ in range(times):
            library.train(library.build(best), frame)

    def load_and_predict():
        load_result(store, result.name, library.build).transform(frame[:1])

    def build_and_predict():
        library.build(best)
        transform_by_hand(library, result, frame[:1])

    yield (
        "prepare_data",
        lambda: backend.prepare_data(tempfile.mkdtemp(dir=folder), frame, 0.2),
        lambda: frame.sample(frac=1).to_parquet(f"{folder}/plain.parquet"),
    )
    yield "fit, 2 trials", fit, partial(train, 2)
    for name, part in (("transform, 1 row", frame[:1]), ("transform", frame)):
        yield (
            name,
            partial(result.transform, part),
            partial(transform_by_hand, library, result, part),
        )
    bootstrap = partial(bootstrap_by_hand, library, result, frame)
    yield "evaluate", partial(result.evaluate, frame), bootstrap
    yield "compare", partial(result.compare, 0, 1, frame), lambda: [bootstrap(), bootstrap()]
    yield "load_result, and predict", load_and_predict, build_and_predict
    table = result.to_pandas().to_dict("records")
    yield "to_pandas", result.to_pandas, partial(pd.DataFrame, table)
    yield "replay", partial(result.replay, 0), train
    names = (f"refit-{number}" for number in count())
    yield "refit", lambda: result.refit(frame, name=next(names), verbose=0), train
    features = read_features(frame[:2])
    yield (
        "export",
        partial(result.export, path),
        partial(library.export, result, features, f"{path}2"),
    )
    plain = partial(run_python, "-c", "import pandas")
    yield "import", partial(run_python, "-c", "import cerebro.tune"), plain
    yield "cerebro show", partial(run_python, "-m", "cerebro", "show", store, result.name), plain


def measure(call):
    """The least seconds of 2 to 20 tries, which stop after half a second."""
    seconds = []
    while len(seconds) < 2 or (len(seconds) < 20 and sum(seconds) < 0.5):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=("keras", "torch"), default="keras")
    parser.add_argument("--sizes", nargs="+", default=["1000x20", "20000x200"])
    parser.add_argument("--only", nargs="+", default=[""], help="the calls whose names start so")
    given = parser.parse_args()
    library = Torch if given.framework == "torch" else Keras
    with LocalBackend(1) as backend:
        for size in given.sizes:
            print(f"\n{size + ' table':26} Cerebro, ms  Plain, ms   Ratio")
            with tempfile.TemporaryDirectory() as folder:
                calls = list_calls(library, backend, *map(int, size.split("x")), folder)
                for name, ours, plain in calls:
                    if name.startswith(tuple(given.only)):
                        own, other = measure(ours) * 1e3, measure(plain) * 1e3
                        print(f"{name:26} {own:11.2f} {other:10.2f} {own / other:7.1f}", flush=True)
