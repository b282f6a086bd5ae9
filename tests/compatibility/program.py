"""A user's program, which made the stored searches beside it.

Their fingerprints are of this code, so add to it and change nothing. It draws no random numbers of
Keras's or NumPy's, since those may differ between their releases.
"""

import numpy as np
import pandas as pd

from cerebro.keras import DataParallel, Estimator
from cerebro.tune import ASHASearch, GridSearch, hp_choice, hp_loguniform, hp_quniform

COLUMNS = {"feature_columns": ["pair", "single"], "label_columns": ["kind"]}
OPTIONS = {**COLUMNS, "missing": {"single": 0}, "visit_order": "fixed", "verbose": 0}


def table():
    a, b, c = (np.sin(np.arange(80) * step).round(2) for step in (1, 2, 5))
    kind = np.where(a + b > c, "high", "low")
    c[7] = np.nan
    return pd.DataFrame({"pair": list(np.stack([a, b], axis=1)), "single": c, "kind": kind})


def change(model, epoch, logs):
    """Each kind of edit that a checkpoint can hold."""
    import keras

    if epoch == 0:
        model.get_layer("base").trainable = False
        model.optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    if epoch == 1:
        metrics = [keras.metrics.BinaryAccuracy("accuracy")]
        model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=metrics)


def build(params, summary):
    import keras

    x, (width, activation) = summary.features, params["layer"]
    if activation != "tanh":
        raise ValueError(activation)
    scale = keras.layers.Normalization(mean=x.mean, variance=x.variance)
    base = keras.layers.Dense(width, activation, name="base")
    model = keras.Sequential([keras.Input(x.shape), scale, base, keras.layers.Dense(1, "sigmoid")])
    for weight in model.trainable_weights:
        weight.assign(np.cos(np.arange(np.prod(weight.shape))).reshape(weight.shape) / 2)
    return Estimator(
        model=model,
        optimizer=keras.optimizers.Adam(params["lr"]),
        loss="binary_crossentropy",
        metrics=["accuracy"],
        batch_size=params.get("batch", 16),
        callbacks=[keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)],
        on_epoch_end=change if params.get("edited") else None,
        data_parallel=DataParallel("average") if params.get("parallel") else None,
    )


def grid(backend, store, epochs):
    """The third trial fails."""
    layers = hp_choice([(4, "tanh"), (2, "no such activation")])
    space = hp_choice(
        [
            {"lr": 0.03, "layer": (3, "tanh"), "parallel": True},
            {"lr": 0.03, "layer": layers},
        ]
    )
    return GridSearch(backend, store, build, space, epochs, name="grid", **OPTIONS)


def asha(backend, store, **options):
    """It has no name, so only its whole fingerprint finds it again."""
    space = {
        "lr": hp_loguniform(low=0.01, high=0.1),
        "batch": hp_quniform(8, 16, 8),
        "layer": (4, "tanh"),
        "edited": True,
    }
    own = {"min_epochs": 2, "reduction_factor": 2, "seed": 5, "tensorboard": False}
    return ASHASearch(backend, store, build, space, 2, 4, **own, **OPTIONS, **options)


JOB = {
    "name": "served",
    "estimator": "program.py:build",
    "data": {"features": ["pair", "single"], "labels": ["kind"], "missing": 0},
    "search": {"method": "grid", "epochs": 1, "visit_order": "fixed", "tensorboard": False},
    "space": {"lr": [0.03], "layer": {"constant": [4, "tanh"]}},
    "backend": {"workers": 1},
}
