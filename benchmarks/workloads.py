"""The searches that every contender runs. Their data is made up, from a seed."""

import itertools
import random
from dataclasses import dataclass, replace
from pathlib import Path

WORKERS = 2


@dataclass(frozen=True)
class Workload:
    """A search. Its `space` has each parameter's values, or is a list of whole points."""

    rows: int
    shape: tuple
    epochs: int
    space: dict | list
    asha: bool = False
    folds: int = 0

    @property
    def grid(self):
        if isinstance(self.space, list):
            return self.space
        points = itertools.product(*self.space.values())
        return [dict(zip(self.space, point, strict=True)) for point in points]


def draw_points(widths):
    """Draw a learning rate, a weight decay and a dropout rate for a network of each width."""
    rng = random.Random(0)
    return [
        {
            "width": width,
            "batch": 64,
            "lr": 10 ** rng.uniform(-3.7, -2.3),
            "decay": 10 ** rng.uniform(-4, -1),
            "dropout": rng.uniform(0.02, 0.4),
        }
        for width in widths
    ]


SMALL_NETWORKS = Workload(80_000, (64,), 6, draw_points([32, 64, 128] * 16))
WORKLOADS = {
    "A": Workload(
        256_000, (64,), 3, {"lr": [3e-4, 1e-3, 3e-3, 1e-2], "width": [64, 256], "batch": [64, 256]}
    ),
    "B": Workload(
        10_000, (32, 32, 3), 2, {"lr": [2e-4, 4e-4, 7e-4, 1e-3], "width": [16, 24], "batch": [64]}
    ),
    "C": Workload(12_000, (64,), 4, {"lr": [1e-4, 1e-3], "width": [2900], "batch": [256]}),
    "F": SMALL_NETWORKS,
    "F-asha": replace(SMALL_NETWORKS, asha=True),
    "F-folds": replace(SMALL_NETWORKS, folds=5),
    "F-shapes": replace(SMALL_NETWORKS, space=draw_points(range(32, 128, 6))),
}
IMAGES = Workload(
    5000, (32, 32, 3), 4, {"lr": [2e-4, 4e-4, 7e-4, 1e-3], "dropout": [0.1, 0.3], "batch": [64]}
)
STREAMED = Workload(
    500_000,
    (64,),
    1,
    {"lr": [1e-3, 2e-3, 4e-3, 8e-3], "width": [24, 32, 48, 64], "batch": [1024]},
)
ALL = WORKLOADS | {"D": IMAGES, "D-resnet": IMAGES, "E": STREAMED}


def seed_of(params):
    """So that a trial's first weights depend on its parameters alone."""
    return params.get("width", 0) + params["batch"] + int(params["lr"] * 1e4)


def build_model(workload, params):
    """A compiled Keras model of one of `WORKLOADS`."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(seed_of(params))
    width = params["width"]
    hidden = [layers.Dense(width, "relu"), layers.Dense(width, "relu")]
    optimizer = keras.optimizers.Adam(params["lr"])
    if workload.startswith("F"):
        first, second = hidden
        rate = params["dropout"]
        hidden = [first, layers.Dropout(rate), second, layers.Dropout(rate)]
        optimizer = keras.optimizers.AdamW(params["lr"], params["decay"])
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
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


def torch_model_of(workload, params, **optimizer_options):
    """The same network in PyTorch, and its optimizer. Workload E's has one hidden layer."""
    import torch
    from torch import nn

    torch.manual_seed(seed_of(params))
    width = params["width"]
    if workload.startswith("F"):
        model = nn.Sequential(
            *(nn.Linear(64, width), nn.ReLU(), nn.Dropout(params["dropout"])),
            *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(params["dropout"])),
            nn.Linear(width, 10),
        )
        return model, torch.optim.AdamW(
            model.parameters(), params["lr"], weight_decay=params["decay"], **optimizer_options
        )
    if workload == "B":
        layers = [
            *(nn.Conv2d(3, width, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(width, 2 * width, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(72 * width, 10)),
        ]
    else:
        second = [nn.Linear(width, width), nn.ReLU()] if workload != "E" else []
        layers = [nn.Linear(64, width), nn.ReLU(), *second, nn.Linear(width, 10)]
    model = nn.Sequential(*([channels_first()] if workload == "B" else []), *layers)
    return model, torch.optim.Adam(model.parameters(), params["lr"], **optimizer_options)


def channels_first():
    """A module from rows of 32 by 32 by 3, flat or not, to the axes that PyTorch takes."""
    from torch import nn

    class ChannelsFirst(nn.Module):
        def forward(self, rows):
            return rows.reshape(-1, 32, 32, 3).permute(0, 3, 1, 2)

    return ChannelsFirst()


def prepare(workload, store, rows=None):
    """Each row is its class's pattern, under much noise. A fifth are for validation."""
    import numpy as np
    import pyarrow as pa

    from cerebro.backend import LocalBackend

    rng, rows, shape = np.random.default_rng(0), rows or ALL[workload].rows, ALL[workload].shape
    patterns, are_images = rng.normal(size=(10, 64)) * 0.3, len(shape) == 3
    if are_images:  # a frozen base cannot learn to see a faint pattern
        patterns = rng.normal(size=(10, 4, 4, 3)).repeat(8, 1).repeat(8, 2).reshape(10, -1)
        patterns *= 0.3 if workload == "B" else 1
    labels = rng.integers(0, 10, rows)
    x = (patterns[labels] + rng.normal(size=(rows, np.prod(shape)))).astype("float32")
    if are_images:  # wrong labels set a floor under the loss, at which contenders can meet
        labels = np.where(rng.random(rows) < 0.2, rng.integers(0, 10, rows), labels)
    features = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    LocalBackend(WORKERS).prepare_data(
        store, pa.table({"features": features, "label": labels}), 0.2
    )


def arrays(workload, folder, split):
    import pyarrow.parquet as pq

    return arrays_of(workload, pq.read_table(Path(folder, f"{split}_data")))


def arrays_of(workload, table):
    x = table["features"].combine_chunks().flatten().to_numpy()
    return x.reshape(-1, *ALL[workload].shape), table["label"].to_numpy()
