"""Builders for the NumPy framework, and a plain loop as the judge of what a trial should be."""

from dataclasses import replace

import numpy as np
import pandas as pd
from cerebro_numpy import Estimator, Linear

from cerebro.training.serving.members import load_members, load_native
from cerebro.tune.trained import TrainedModel, get_artifact
from cerebro.tune.trial import get_trained_model
from tests.tables import arrays, partitions


def linear(params, **overrides):
    """It has every kind of state that a hop must carry: weights, momentum and dropout's seed."""
    defaults = {"model": Linear(seed=1), "lr": params.get("lr", 0.1), "dropout": 0.2}
    return Estimator(**{**defaults, **overrides})


def decaying(params, **overrides):
    """Its hook shrinks the weights by a factor that only the hook's own notes remember."""

    def decay(model, epoch, logs):
        model.notes["factor"] = model.notes.get("factor", 1.0) * 0.9
        model.weights = [weight * model.notes["factor"] for weight in model.weights]

    return linear(params, on_epoch_end=decay, **overrides)


def native(trial):
    """The framework's own model, of a `Trial` or a `TrainedModel`."""
    artifact = get_artifact(trial if isinstance(trial, TrainedModel) else get_trained_model(trial))
    return load_native(artifact)


def native_folds(trial):
    return [each.native for each in load_members(get_artifact(get_trained_model(trial)))]


def reweigh(result, *weights):
    """Gives the members of a result's best model these weights, before its first use."""
    model = result.get_best_model()
    model._artifact = replace(get_artifact(model), weights=weights)
    return model


def fit_rows(estimator, table):
    x, y = arrays(table)
    for start in range(0, len(x), estimator.batch_size):
        rows = slice(start, start + estimator.batch_size)
        estimator.step(x[rows], y[rows])


def fit_per_partition(builder, trial, store):
    estimator, tables = builder(trial.params), partitions(store.train_path)
    for partition in (partition for epoch in trial.visits for partition in epoch):
        fit_rows(estimator, tables[partition])
    return estimator.model


def fit_with_hooks(builder, trial, store):
    """As `fit_per_partition`, with the hooks at each epoch's end and at the end of training."""
    estimator, tables = builder(trial.params), partitions(store.train_path)
    for epoch, visited in enumerate(trial.visits):
        for partition in visited:
            fit_rows(estimator, tables[partition])
        if estimator.on_epoch_end:
            estimator.on_epoch_end(estimator.model, epoch, {})
    if estimator.on_train_end:
        estimator.on_train_end(estimator.model)
    return estimator.model


def validation_loss(model, store):
    x, y = arrays(pd.concat(partitions(store.val_path)))
    return model.losses(model.predict(x), y.reshape(-1, 1)).mean()


def assert_same_weights(one, other):
    for left, right in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(left, right)


def assert_sequential(result, builder, store):
    assert result.trials
    for trial in result.trials:
        assert_same_weights(native(trial), fit_per_partition(builder, trial, store))
