"""What a hop costs beside its training: for a small model, and for workload C's large one."""

import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.visits import visits
from cerebro.backend import LocalBackend
from cerebro.events import HopFinished
from cerebro.keras import Estimator
from cerebro.storage.checksums import checksum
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


def added(width, rows, trials, epochs):
    """Medians over training hops, from the driver's order to its hearing of the checkpoint.

    Only hops that load the state from another worker count. Those in which a worker first meets a
    trial, and so builds its model, do not.
    """
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"features": list(rng.normal(size=(rows, 64))), "label": rng.integers(0, 10, rows)}
    )
    space = {"width": width, "lr": hp_choice(np.geomspace(1e-4, 1e-3, trials).tolist())}
    with tempfile.TemporaryDirectory() as folder:
        result = GridSearch(
            LocalBackend(2), folder, build, space, epochs, validation=0.05, verbose=0
        ).fit(table)
        hops = journalled(folder, result.name, HopFinished)
        state = max((file.read_bytes() for file in Path(folder).rglob("*.safetensors")), key=len)
    size, hashing = (
        len(state),
        2 * statistics.median(timeit.repeat(lambda: checksum(state), number=1)),
    )
    built = [visit for visit in visits(hops) if not visit.builds]
    all_moving = sum(visit.beside for visit in built if visit.hop.kind != "finish")
    found = [(v.beside, v.hop.seconds) for v in built if v.arrives and v.hop.kind == "train"]
    moving, training = map(statistics.median, zip(*found, strict=True))
    print(
        f"{size / 1e6:.1f} MB of state, {len(found)} hops: {1000 * moving:.0f} ms beside "
        f"{1000 * training:.0f} ms of training ({moving / (moving + training):.1%} of the hop); "
        f"over all kinds of hop, {all_moving / sum(hop.at - hop.sent for hop in hops):.1%}; "
        f"checksums of the state in and out, {1000 * hashing:.1f} ms "
        f"({hashing / (moving + training):.2%} of the hop)",
        flush=True,
    )


if __name__ == "__main__":
    if "C" not in sys.argv:
        added(64, 4000, 8, 20)
    if "small" not in sys.argv:
        added(2900, 12_000, 2, 4)
