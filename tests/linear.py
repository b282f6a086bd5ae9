"""Builders for the NumPy framework, and a plain loop as the judge of what a trial should be."""

import numpy as np
from cerebro_numpy import Estimator, Linear

from cerebro.training import frameworks
from cerebro.tune.trained import TrainedModel, artifact_of
from cerebro.tune.trial import model_of
from tests.tables import arrays, partitions


def linear(params, **overrides):
    """It has every kind of state that a hop must carry: weights, momentum and dropout's seed."""
    defaults = {"model": Linear(seed=1), "lr": params.get("lr", 0.1), "dropout": 0.2}
    return Estimator(**{**defaults, **overrides})


def native(trial):
    """The framework's own model, of a `Trial` or a `TrainedModel`."""
    artifact = artifact_of(trial if isinstance(trial, TrainedModel) else model_of(trial))
    return frameworks.of_model(artifact).load_model(artifact)


def fit_per_partition(builder, trial, store):
    estimator, tables = builder(trial.params), partitions(store.train_path)
    for partition in (partition for epoch in trial.visits for partition in epoch):
        x, y = arrays(tables[partition])
        for start in range(0, len(x), estimator.batch_size):
            rows = slice(start, start + estimator.batch_size)
            estimator.step(x[rows], y[rows])
    return estimator.model


def assert_same_weights(one, other):
    for left, right in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(left, right)


def assert_sequential(result, builder, store):
    assert result.trials
    for trial in result.trials:
        assert_same_weights(native(trial), fit_per_partition(builder, trial, store))
