"""A worker's memory over 200 different models and 2,000 training hops. It should level off."""

import tempfile

import numpy as np
import pandas as pd
import psutil

from cerebro.backend import LocalBackend
from cerebro.keras import Estimator
from cerebro.tracking import Logger
from cerebro.tune import GridSearch, hp_quniform


def build(params):
    import keras

    layers = [keras.Input((8,)), keras.layers.Dense(params["width"], "relu"), keras.layers.Dense(1)]
    return Estimator(model=keras.Sequential(layers), optimizer="adam", loss="mse")


class Memory(Logger):
    ended = 0

    def on_trial_end(self, trial):
        self.ended += 1
        if self.ended % 20 == 0:
            (worker,) = psutil.Process().children()
            print(f"{self.ended:3} models: {worker.memory_info().rss / 2**20:.0f} MiB", flush=True)


rng = np.random.default_rng(0)
table = pd.DataFrame({"features": list(rng.normal(size=(200, 8))), "label": rng.normal(size=200)})
with tempfile.TemporaryDirectory() as store:
    space = {"width": hp_quniform(101, 300, 1)}
    GridSearch(LocalBackend(1), store, build, space, 10, verbose=0, loggers=[Memory()]).fit(table)
