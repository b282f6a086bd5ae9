"""A second framework: linear models in NumPy. It starts and trains at once, so most tests use it.

Its folder's parent is on the path of the tests and their subprocesses, as if it were installed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cerebro.training.estimator import BaseEstimator, check_common_options


class Linear:
    """Logistic regression, or with `sigmoid=False` least squares.

    Hooks may change `weights`, set `stop_training`, and keep what they like in `notes`.
    """

    def __init__(self, inputs=4, sigmoid=True, seed=None):
        """Without a seed of its own it draws from NumPy's global one, as seeded for each trial."""
        rng = np.random if seed is None else np.random.default_rng(seed)
        self.weights = [rng.normal(size=(inputs, 1)).astype("f4") / 4, np.zeros(1, "f4")]
        self.sigmoid, self.stop_training, self.notes = sigmoid, False, {}

    def get_weights(self):
        return [weight.copy() for weight in self.weights]

    def predict(self, x):
        z = (np.asarray(x, "f4") * self.weights[0].T).sum(1, keepdims=True) + self.weights[1]
        return 0.5 + np.tanh(z / 2) / 2 if self.sigmoid else z

    def losses(self, predicted, y):
        if not self.sigmoid:
            return (predicted - y) ** 2
        return -np.log(np.where(y > 0.5, predicted, 1 - predicted) + 1e-7)


@dataclass
class Estimator(BaseEstimator):
    """SGD with momentum, and dropout of the inputs. It reports "loss" and "accuracy"."""

    framework: ClassVar[str] = "numpy"

    model: Linear
    lr: float = 0.1
    momentum: float = 0.5
    dropout: float = 0.0
    batch_size: int = 16
    on_batch_end: Callable | None = None  # (model, epoch, batch)
    on_epoch_end: Callable | None = None  # (model, epoch, logs)
    on_train_end: Callable | None = None  # (model)
    feature_columns: Any = None
    label_columns: Any = None
    row_filter: Any = None
    data_parallel: Any = None
    group: str | None = None  # trials with the same one may hop together
    alone: str | None = None  # what its runner says after each hop of training

    def __post_init__(self):
        check_common_options(self)
        self.velocity = [np.zeros_like(weight) for weight in self.model.weights]
        self.rng = np.random.default_rng(0)

    def step(self, x, y):
        """One update. Returns the predictions from before it."""
        x, y, model = np.asarray(x, "f4"), np.asarray(y, "f4").reshape(-1, 1), self.model
        if self.dropout:
            x = x * (self.rng.random(x.shape) >= self.dropout) / np.float32(1 - self.dropout)
        predicted = model.predict(x)
        error = (predicted - y) / len(x)
        gradients = (x * error).sum(0).reshape(-1, 1), error.sum(0)
        for n, gradient in enumerate(gradients):
            self.velocity[n] = (self.momentum * self.velocity[n] - self.lr * gradient).astype("f4")
            model.weights[n] = model.weights[n] + self.velocity[n]
        return predicted
