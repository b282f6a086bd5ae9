"""Small tables and builders that many tests use."""

import numpy as np
import pandas as pd

from cerebro.keras import Estimator
from cerebro.tune import GridSearch


def make_table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    label = (x @ [1, -2, 0.5, 1] + rng.normal(size=rows) / 2 > 0).astype(int)
    return pd.DataFrame({"features": list(x), "label": label})


def features(table):
    return np.stack(table["features"]).astype("float32")


def tiny(params, **overrides):
    """The quickest model to trace."""
    import keras

    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    optimizer = keras.optimizers.SGD(params.get("lr", 0.1), momentum=0.5)
    defaults = {"model": model, "optimizer": optimizer, "loss": "binary_crossentropy"}
    return Estimator(**{"batch_size": 16, **defaults, **overrides})


def stateful(params, **overrides):
    """Every kind of state that a hop must carry: Adam's moments, batch norm and dropout's seed."""
    import keras

    keras.utils.set_random_seed(7)
    model = keras.Sequential(
        [
            keras.Input((4,)),
            keras.layers.Dense(params.get("width", 8), "relu", name="base"),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(1, "sigmoid"),
        ]
    )
    optimizer = keras.optimizers.Adam(params.get("lr", 0.01))
    defaults = {"model": model, "optimizer": optimizer, "loss": "binary_crossentropy"}
    return Estimator(**{"batch_size": 16, "metrics": ["accuracy"], **defaults, **overrides})


def search(backend, store, builder, space=None, epochs=2, data=None, **options):
    """A quiet grid search in file order, on `data` or else on the store's prepared data."""
    options = {"shuffle": False, "verbose": 0, **options}
    grid = GridSearch(backend, store, builder, space or {}, epochs, **options)
    return grid.fit_on_prepared_data() if data is None else grid.fit(data)
