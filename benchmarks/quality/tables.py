"""Tasks whose learning curves lie in a table: TaskSet's, and those that `record` has written.

A point gets the curve of the nearest row or, in the smooth stand-in, a blend of the nearest rows'.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from cerebro.space.distributions import numbers
from cerebro.space.tree import Space

EPOCHS = 27
RECORDED = Path(__file__).with_name("curves")
NEIGHBOURS, REFERENCE_POINTS = 6, 2000

RANGES = {
    "taskset": {
        "learning_rate": (1e-8, 10, None, True),
        "one_less_beta1": (1e-4, 1, None, True),
        "one_less_beta2": (1e-6, 1, None, True),
        "epsilon": (1e-10, 1e3, None, True),
        "l1": (1e-8, 10, None, True),
        "l2": (1e-8, 10, None, True),
        "linear_decay": (1e-7, 1e-4, None, True),
        "exponential_decay": (1e-6, 1e-3, None, True),
    },
    "networks": {
        "learning_rate": (1e-4, 1, None, True),
        "momentum": (0.0, 0.98, None, False),
        "weight_decay": (1e-6, 1e-1, None, True),
        "dropout": (0.0, 0.7, None, False),
        "log2_width": (4, 7, 1, False),
    },
    "lora": {
        "learning_rate": (1e-5, 3e-2, None, True),
        "head_learning_rate": (1e-4, 1e-1, None, True),
        "log2_rank": (0, 5, 1, False),
        "scale": (0.25, 8, None, True),
    },
}
"""By family, each parameter's low, high and step, and whether it is logarithmic."""


def make_space(ranges):
    return {name: numbers(*bounds) for name, bounds in ranges.items()}


class Task:
    """One table's curves, as percent of the way from its median setting's least loss to the best's.

    Attributes:
        best: What the best setting reaches.
    """

    best = 100

    def __init__(self, family, path, is_smooth):
        self.ranges, self._is_smooth = RANGES[family], is_smooth
        self._space, table = Space(make_space(self.ranges)), pd.read_parquet(path)
        losses = np.stack(table["val_loss"])
        if family == "taskset":  # whose first loss is from before training
            table = table.assign(one_less_beta1=1 - table.beta1, one_less_beta2=1 - table.beta2)
            losses = losses[:, 1:]
        ceiling = 2 * np.nanmedian(losses[:, 0])
        self._losses = np.fmin(losses[:, :EPOCHS], ceiling)
        self._units = np.array([self._place(row) for row in table.to_dict("records")])
        self._scales, self._curve = np.ones(len(self.ranges)), cache(self._find_curve)
        least = self._losses.min(axis=1)
        if is_smooth:
            self._scales = _weigh_dimensions(self._units, least)
            units = np.random.default_rng(0).random((REFERENCE_POINTS, len(self.ranges)))
            least = np.array([self._find_curve(*row).min() for row in (*units, *self._units)])
        self._median, self._least = np.median(least), least.min()

    def accuracy(self, params, epochs):
        loss = self._curve(*self._place(params))[epochs - 1]
        return float(100 * (self._median - loss) / (self._median - self._least))

    def duration(self, params):
        return 1

    def _place(self, params):
        return [each.unit_of(params[name]) for name, each in self._space.dimensions.items()]

    def _find_curve(self, *units):
        distances = (((self._units - units) * self._scales) ** 2).sum(axis=1)
        if not self._is_smooth:
            return self._losses[distances.argmin()]
        nearest = np.argsort(distances)[: NEIGHBOURS + 1]
        weights = (distances[nearest[-1]] - distances[nearest]) ** 2 + 1e-12  # the last has none
        return np.average(self._losses[nearest], axis=0, weights=weights)


def _weigh_dimensions(units, losses):
    """A dimension counts in a distance as far as it matters to the loss."""
    from sklearn.ensemble import ExtraTreesRegressor

    forest = ExtraTreesRegressor(50, min_samples_leaf=3, random_state=0)
    return np.sqrt(forest.fit(units, np.minimum(losses, np.median(losses))).feature_importances_)
