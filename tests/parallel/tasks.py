"""Two tasks on which the modes are compared with sequential training."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

from cerebro.keras import DataParallel, Estimator
from cerebro.tune import GridSearch, hp_choice

MODES = ["average", "async", "hogwild", "downpour", "easgd", "gem"]
EPOCHS = 15


def digits():
    x, y = load_digits(return_X_y=True)
    return pd.DataFrame({"features": list(x / 16), "label": y})


def curved():
    """No straight line does much better than chance."""
    x = np.random.default_rng(0).normal(size=(6000, 6))
    level = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] ** 2 - 1
    return pd.DataFrame({"features": list(x), "label": (level > 0).astype(int)})


def build(params, summary):
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    output = keras.layers.Dense(len(summary.labels.classes), "softmax")
    return Estimator(
        model=keras.Sequential([keras.Input(summary.features.shape), *hidden, output]),
        optimizer="adam",
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
        batch_size=16,
        callbacks=[keras.callbacks.LearningRateScheduler(lambda n: 0.01 * (1 - n / EPOCHS))],
        data_parallel=params["mode"] and DataParallel(params["mode"], sync_every=10),
    )


def accuracies(backend, store, table):
    """By mode; hopping's is under None."""
    space = {"mode": hp_choice([None, *MODES])}
    result = GridSearch(backend, store, build, space, EPOCHS, "accuracy", verbose=0).fit(table)
    return {trial.params["mode"]: trial.score for trial in result.trials}
