"""Two passes over a large table: a grid of 32, beside ASHA that judges on a part of a pass."""

import argparse
import tempfile
import time

from benchmarks.workloads import WORKERS, build_model
from cerebro.backend import LocalBackend
from cerebro.events import HopFinished
from cerebro.tune import ASHASearch, GridSearch, hp_choice
from cerebro.tune.result import get_journal

PASSES, EPOCHS_PER_PASS, VALIDATION_ROWS = 2, 8, 20_000
SPACE = {
    "lr": hp_choice([1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2, 2e-2]),
    "width": hp_choice([16, 32, 64, 128]),
    "batch": 256,
}


def table_of(rows):
    """Labelled by a random network, so that a model goes on learning for both passes."""
    import numpy as np
    import pyarrow as pa

    rng = np.random.default_rng(0)
    x, first = rng.standard_normal((rows, 64), "float32"), rng.standard_normal((64, 16), "float32")
    scores = np.tanh(x @ first / 4) @ rng.normal(size=(16, 10)) + rng.gumbel(size=(rows, 10))
    features = pa.FixedSizeListArray.from_arrays(x.ravel(), 64)
    return pa.table({"features": features, "label": scores.argmax(axis=1)})


def build(params):
    import keras

    from cerebro.keras import Estimator

    rate = params["lr"]
    if params["decay_steps"]:
        rate = keras.optimizers.schedules.CosineDecay(rate, params["decay_steps"])
    optimizer = keras.optimizers.Adam(rate)
    return Estimator(
        model=build_model("A", params), optimizer=optimizer, batch_size=params["batch"]
    )


def timed(search):
    started = time.perf_counter()
    result = search.fit_on_prepared_data()
    return time.perf_counter() - started, result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--constant", action="store_true", help="rates that do not decay")
    given = parser.parse_args()
    rows, steps = given.rows, PASSES * (given.rows - VALIDATION_ROWS) // SPACE["batch"]
    with tempfile.TemporaryDirectory() as store:
        LocalBackend(WORKERS).prepare_data(store, table_of(rows), VALIDATION_ROWS / rows)
        common = (
            LocalBackend(WORKERS),
            store,
            build,
            SPACE | {"decay_steps": 0 if given.constant else steps},
        )
        options = {"epochs_per_pass": EPOCHS_PER_PASS, "reduction_factor": 4, "verbose": 0}
        halving, asha = timed(ASHASearch(*common, 32, PASSES * EPOCHS_PER_PASS, **options))
        whole, grid = timed(GridSearch(*common, PASSES, verbose=0))
        print(f"Grid {whole:.1f} s: {grid.best_params}, loss {grid.best_score:.4f}")
        print(f"ASHA {halving:.1f} s: {asha.best_params}, loss {asha.best_score:.4f}")
        print(f"ASHA takes {halving / whole:.2f} of the grid's time")
        hops = [e for e in get_journal(asha)[0].journal().read() if isinstance(e, HopFinished)]
        for kind in dict.fromkeys(hop.kind for hop in hops):
            seconds = sum(hop.seconds for hop in hops if hop.kind == kind) / WORKERS
            print(f"  {kind}: {seconds:.1f} s of each worker's")
        (same,) = (trial for trial in grid.trials if trial.params == asha.best_params)
        if same.id == grid.best_trial.id:
            print("Both chose the same point")
        else:
            print("ASHA's point against the grid's:", grid.compare(same.id, grid.best_trial.id))
