"""How CPU time grows with ten times the columns, and with ten times the trials.

Columns: a search of the NumPy framework and its `transform`, workers included, from each kind of
table. Trials: the real scheduler and policies on a simulated clock, and then reading the journal.
"""

import argparse
import gc
import math
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa

from cerebro.backend import LocalBackend
from cerebro.scheduling.policies.asha import ASHA
from cerebro.scheduling.policies.full import AdaptiveFullTraining, FullTraining, random_sampler
from cerebro.scheduling.policies.model import ModelSampler
from cerebro.scheduling.policies.patient_asha import PatientASHA
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.policies.tpe import TPESampler
from cerebro.space.tree import Space
from cerebro.storage import LocalStore
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.store import opened
from cerebro.tune import GridSearch, hp_choice, hp_loguniform, hp_uniform, load_result
from tests.simulation import Simulation

FRAMEWORKS = str(Path(__file__).parents[1] / "tests" / "frameworks")
SPACE = Space({"x": hp_uniform(-3, 3), "lr": hp_loguniform(low=1e-6, high=1)})
TABLES = ("pandas", "arrow", "parquet", "csv")


def cpu_seconds():
    """Of this process and its workers."""
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def timed(work):
    gc.collect()
    started = cpu_seconds()
    work()
    return cpu_seconds() - started


def table_of(kind, rows, columns, folder):
    values = np.random.default_rng(0).normal(size=(rows, columns)).round(4)
    frame = pd.DataFrame(values, columns=[f"x{n}" for n in range(columns)])
    frame["label"] = (values[:, 0] > 0).astype("int64")
    if kind in ("parquet", "csv"):
        path = f"{folder}/table.{kind}"
        getattr(frame, f"to_{kind}")(path, index=False)
        return path
    return pa.Table.from_pandas(frame) if kind == "arrow" else frame


def search_and_transform(backend, kind, rows, columns):
    from cerebro_numpy import Estimator, Linear

    def build(params):
        return Estimator(model=Linear(columns), lr=params["lr"], batch_size=64)

    with tempfile.TemporaryDirectory() as folder:
        table, names = table_of(kind, rows, columns, folder), [f"x{n}" for n in range(columns)]
        space, store = {"lr": hp_choice([1e-3, 1e-4])}, LocalStore(f"{folder}/store")
        search = GridSearch(backend, store, build, space, 2, feature_columns=names, verbose=0)
        return timed(lambda: search.fit(table).transform(table))


def bowl(params, epochs):
    """A score whose ranking changes from one epoch to the next."""
    wobble = math.sin(1000 * params["x"] * epochs) / 2
    return (params["x"] - 1) ** 2 + (math.log10(params["lr"]) + 2) ** 2 + 1 / epochs + wobble


def simulation_of(method, trials, journal=None, epochs=4):
    grid = [SPACE.random_point(0, number) for number in range(trials)]
    model = ModelSampler(SPACE)
    policy = {
        "grid": FullTraining(lambda state: grid[len(state.searched)]),
        "random": FullTraining(random_sampler(SPACE)),
        "ASHA": ASHA(random_sampler(SPACE), 1, 3, 1),
        "PBT": PBT(SPACE, 1, 0.25, 0.25),
        "TPE": AdaptiveFullTraining(TPESampler(SPACE), None),
        "ASHA with TPE": ASHA(TPESampler(SPACE, (1, 3)), 1, 3, 1),
        "ASHA with a model": PatientASHA(model, 1, 3, 1, math.inf, model),
    }[method]
    return Simulation(policy, SPACE, (trials, epochs), objective=bowl, journal=journal)


def decide(method, trials):
    def forget(simulation):  # a driver keeps neither
        del simulation.journal[:], simulation.hops[:], simulation.groups[:]

    return timed(partial(simulation_of(method, trials).run, forget))


def ended(trials):
    simulation = simulation_of("random", trials, epochs=1)
    simulation.run()
    return simulation.journal


def extend(trials):
    journal = ended(trials)
    return timed(lambda: simulation_of("random", trials, journal, epochs=2).run())


def load(trials):
    with tempfile.TemporaryDirectory() as folder:
        journal = SearchFolder(opened(LocalStore(folder)), "s").journal()
        journal.append(ended(trials))
        journal.close()
        return timed(lambda: load_result(folder, "s").to_pandas())


def report(name, measure, size):
    """The short run is the mean of two, one on each side of the long one."""
    measure(max(size // 10, 12))  # for imports, and to start the workers
    before, large, after = measure(size), measure(10 * size), measure(size)
    small = (before + after) / 2
    print(f"{name:18} {small:6.2f} s {large:7.2f} s {large / small:6.1f} times", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["columns", "trials"])
    parser.add_argument("--size", type=int, default=200, help="the smaller count")
    parser.add_argument("--rows", type=int, default=500)
    arguments = parser.parse_args()
    size, rows = arguments.size, arguments.rows
    if arguments.only != "trials":
        sys.path.append(FRAMEWORKS)
        os.environ["PYTHONPATH"] = os.pathsep.join([FRAMEWORKS, os.environ.get("PYTHONPATH", ".")])
        print(f"{size:,} and {10 * size:,} columns of {rows:,} rows")
        with LocalBackend(2) as backend:
            for kind in TABLES:
                report(kind, partial(search_and_transform, backend, kind, rows), size)
    if arguments.only != "columns":
        print(f"{size:,} and {10 * size:,} trials")
        for method in (
            "grid",
            "random",
            "ASHA",
            "PBT",
            "TPE",
            "ASHA with TPE",
            "ASHA with a model",
        ):
            report(method, partial(decide, method), size)
        report("one more epoch", extend, size)
        report("load_result", load, size)


if __name__ == "__main__":
    main()
