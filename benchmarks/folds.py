"""Five folds in one search, beside five searches that each hold out one of the same folds."""

import argparse
import statistics
import tempfile
import time

import numpy as np
import pandas as pd

from benchmarks.harness.grids import bytes_under
from benchmarks.workloads import WORKERS, build_model
from cerebro.backend import LocalBackend
from cerebro.events import HopFinished
from cerebro.tune import GridSearch, KFold, hp_choice
from cerebro.tune.result import get_journal

FOLDS = 5
SPACE = {"lr": hp_choice([1e-3, 3e-3]), "width": 64, "batch": 64}


def build(params):
    from cerebro.keras import Estimator

    return Estimator(model=build_model("A", params), batch_size=params["batch"])


def timed(backend, table, validations):
    """Seconds in all, seconds in hops of training, and the bytes of prepared data."""
    with tempfile.TemporaryDirectory() as store:
        started, training = time.perf_counter(), 0.0
        for validation in validations:
            search = GridSearch(backend, store, build, SPACE, 2, validation=validation, verbose=0)
            hops = get_journal(search.fit(table))[0].journal().read()
            training += sum(h.seconds for h in hops if type(h) is HopFinished and h.kind == "train")
        return time.perf_counter() - started, training, bytes_under(f"{store}/data")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128_000)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    x = np.random.default_rng(0).normal(size=(given.rows, 64)).astype("float32")
    marks = {f"fold{n}": np.arange(given.rows) % FOLDS == n for n in range(FOLDS)}
    table = pd.DataFrame({"features": list(x), "label": x[:, :10].argmax(axis=1), **marks})
    with LocalBackend(WORKERS) as warm:
        timed(warm, table[:1000], [0.2])
        rounds = [
            (timed(warm, table, [KFold(FOLDS)]), timed(warm, table, marks))
            for _ in range(given.repeats)
        ]
    for number, (name, unit) in enumerate([("whole, s", 1), ("training, s", 1), ("data, MB", 1e6)]):
        folds, apart = (statistics.median(each[n][number] for each in rounds) for n in (0, 1))
        print(
            f"{name:12} KFold {folds / unit:6.1f}, apart {apart / unit:6.1f}: {folds / apart:.2f}"
        )
