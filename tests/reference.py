"""Plain Keras, which knows nothing of hops, as the judge of what a trial should be."""

import pandas as pd
import pytest

from cerebro.keras.backends.choice import chosen_backend
from tests.linear import assert_same_weights
from tests.tables import arrays, partitions, slice_of

needs_tensorflow = pytest.mark.skipif(
    chosen_backend() != "tensorflow", reason="only Keras's TensorFlow backend can do this"
)


def compiled(builder, params):
    estimator = builder(params)
    if estimator.optimizer is not None:
        estimator.model.compile(
            optimizer=estimator.optimizer,
            loss=estimator.loss,
            metrics=estimator.metrics,
            loss_weights=estimator.loss_weights,
        )
    return estimator


def fit_per_partition(builder, trial, store, to_arrays=arrays, epochs_per_pass=1):
    estimator, tables = compiled(builder, trial.params), partitions(store.train_path)
    for epoch, visited in enumerate(trial.visits):
        for partition in visited:
            x, y = to_arrays(
                slice_of(tables, partition, epoch, epochs_per_pass, estimator.batch_size)
            )
            estimator.model.fit(x, y, batch_size=estimator.batch_size, shuffle=False, verbose=0)
    return estimator.model


def fit_once(builder, trial, store, epochs):
    """One `fit`, with callbacks and validation, over the batches in the trial's order."""
    import keras

    estimator, tables = compiled(builder, trial.params), partitions(store.train_path)
    size = estimator.batch_size
    visits = trial.visits + [trial.visits[0]] * (epochs - len(trial.visits))
    batches = [
        arrays(tables[partition][start : start + size])
        for epoch in visits
        for partition in epoch
        for start in range(0, len(tables[partition]), size)
    ]

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return len(batches)

        def __getitem__(self, number):
            return batches[number]

    history = estimator.model.fit(
        Batches(),
        epochs=epochs,
        steps_per_epoch=len(batches) // epochs,
        validation_data=arrays(pd.concat(partitions(store.val_path))),
        callbacks=estimator.callbacks,
        shuffle=False,
        verbose=0,
    )
    return estimator.model, history.history


def evaluate(model, store):
    x, y = arrays(pd.concat(partitions(store.val_path)))
    return model.evaluate(x, y, return_dict=True, verbose=0)


def assert_sequential(result, builder, store):
    assert result.trials
    for trial in result.trials:
        assert_same_weights(trial.keras(), fit_per_partition(builder, trial, store))
