"""The searches that every contender runs. Their data is made up, from a seed."""

import itertools
from dataclasses import dataclass
from pathlib import Path

WORKERS = 2


@dataclass(frozen=True)
class Workload:
    rows: int
    shape: tuple
    epochs: int
    space: dict

    @property
    def grid(self):
        points = itertools.product(*self.space.values())
        return [dict(zip(self.space, point, strict=True)) for point in points]


WORKLOADS = {
    "A": Workload(
        256_000, (64,), 3, {"lr": [3e-4, 1e-3, 3e-3, 1e-2], "width": [64, 256], "batch": [64, 256]}
    ),
    "B": Workload(
        10_000, (32, 32, 3), 2, {"lr": [2e-4, 4e-4, 7e-4, 1e-3], "width": [16, 24], "batch": [64]}
    ),
}


def model_of(workload, params):
    """Compiled, and with first weights that depend on its parameters alone."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(params["width"] + params["batch"] + int(params["lr"] * 1e4))
    width = params["width"]
    hidden = [layers.Dense(width, "relu"), layers.Dense(width, "relu")]
    if workload == "B":
        hidden = [
            layers.Conv2D(width, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(2 * width, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
        ]
    model = keras.Sequential(
        [keras.Input(WORKLOADS[workload].shape), *hidden, layers.Dense(10, "softmax")]
    )
    model.compile(
        keras.optimizers.Adam(params["lr"]), "sparse_categorical_crossentropy", jit_compile=False
    )
    return model


def prepare(workload, folder):
    """Each row is its class's pattern, under much noise. A fifth are for validation."""
    import numpy as np
    import pyarrow as pa

    from cerebro.backend import LocalBackend

    rng, rows, shape = np.random.default_rng(0), WORKLOADS[workload].rows, WORKLOADS[workload].shape
    patterns = rng.normal(size=(10, 64)) * 0.3
    if workload == "B":
        patterns = rng.normal(size=(10, 4, 4, 3)).repeat(8, 1).repeat(8, 2).reshape(10, -1) * 0.3
    labels = rng.integers(0, 10, rows)
    x = (patterns[labels] + rng.normal(size=(rows, np.prod(shape)))).astype("float32")
    if workload == "B":  # wrong labels set a floor under the loss, at which contenders can meet
        labels = np.where(rng.random(rows) < 0.2, rng.integers(0, 10, rows), labels)
    features = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    LocalBackend(WORKERS).prepare_data(
        folder, pa.table({"features": features, "label": labels}), 0.2
    )


def arrays(workload, folder, split):
    import pyarrow.parquet as pq

    table = pq.read_table(Path(folder, f"{split}_data"))
    x = table["features"].combine_chunks().flatten().to_numpy()
    return x.reshape(-1, *WORKLOADS[workload].shape), table["label"].to_numpy()
