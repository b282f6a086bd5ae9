"""What a hop costs beside its training: for a small model, and for workload C's large one."""

import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.visits import visits
from cerebro.backend import LocalBackend
from cerebro.events import HopFinished
from cerebro.keras import Estimator
from cerebro.tune import GridSearch, hp_choice
from tests.faults import journalled


def build(params):
    import keras

    hidden = [keras.layers.Dense(params["width"], "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    optimizer = keras.optimizers.Adam(params["lr"])
    return Estimator(
        model=model, optimizer=optimizer, loss="sparse_categorical_crossentropy", batch_size=256
    )


def searched(width, rows, trials, epochs):
    """The hops of a grid search, and the bytes of its largest state."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"features": list(rng.normal(size=(rows, 64))), "label": rng.integers(0, 10, rows)}
    )
    space = {"width": width, "lr": hp_choice(np.geomspace(1e-4, 1e-3, trials).tolist())}
    with tempfile.TemporaryDirectory() as folder:
        result = GridSearch(
            LocalBackend(2), folder, build, space, epochs, validation=0.05, verbose=0
        ).fit(table)
        size = max(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))
        return journalled(folder, result.name, HopFinished), size


def report(width, rows, trials, epochs):
    """Prints what keeps a worker from computing.

    Hops in which a worker first meets a trial, and so builds its model, do not count.
    """
    hops, size = searched(width, rows, trials, epochs)
    built = [v for v in visits(hops) if not v.builds and v.hop.kind in ("train", "validate")]
    print(f"{size / 1e6:.1f} MB of state, {trials} trials on 2 workers")
    for kind in ("train", "validate"):
        found = [v for v in built if v.arrives and v.hop.kind == kind]
        moving = statistics.median(v.beside for v in found)
        durable = statistics.median(v.hop.at - v.hop.sent - v.hop.seconds for v in found)
        print(
            f"  {len(found)} {kind} hops from another worker, as medians: "
            f"{1000 * statistics.median(v.hop.seconds for v in found):.0f} ms of computing; "
            f"the worker is held {1000 * moving:.0f} ms more ({moving / 10:.1%} of 10 s), "
            f"and the trial {1000 * durable:.0f} ms more"
        )
    followed = [v for v in built if math.isfinite(v.next_sent)]
    between = [v.next_sent - v.hop.sent - v.hop.seconds for v in followed]
    print(
        f"  between a worker's computing, waits for the other included: median "
        f"{1000 * statistics.median(between):.0f} ms, mean {1000 * statistics.mean(between):.0f} "
        f"ms, of which moving state {1000 * statistics.mean(v.beside for v in followed):.0f} ms",
        flush=True,
    )


# Width, rows, trials and epochs. "C" is workload C, and "queued" has trials to fetch meanwhile.
CASES = {"small": (64, 4000, 8, 20), "C": (2900, 12_000, 2, 3), "queued": (2900, 2000, 5, 3)}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        report(*CASES[name])
