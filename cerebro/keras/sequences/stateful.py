"""Stateful RNNs, whose state runs on from batch to batch, and whose batches have one size."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.keras import backends, internals, variables
from cerebro.keras.estimator import Estimator
from cerebro.training.visit import Visit


def stateful_layers(model: Any) -> list[Any]:
    layers = internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, keras.layers.RNN) and layer.stateful]


def list_states(model: Any) -> list[Any]:
    """The variables that hold the states of its stateful layers, once those are built."""
    states = [layer.states for layer in stateful_layers(model) if layer.states is not None]
    return [internals.raw(state) for state in keras.tree.flatten(states)]


def fixed_batch_size(model: Any) -> int | None:
    """The rows that every batch must have; None unless the model is stateful."""
    return next((int(state.shape[0]) for state in list_states(model)), None)


@contextmanager
def keeping_states(model: Any) -> Iterator[None]:
    """Puts the model's states back after the block."""
    states = list_states(model)
    values = variables.read(states)
    try:
        yield
    finally:
        variables.assign(states, values)


@contextmanager
def from_the_start(model: Any) -> Iterator[None]:
    """Zeroes the states for the length of the block, as in a model that has just been loaded."""
    with keeping_states(model):
        states = list_states(model)
        variables.assign(states, [np.zeros_like(value) for value in variables.read(states)])
        yield


def as_in_a_step(model: Any) -> AbstractContextManager[None]:
    """Within this, an eager call moves the states only if a compiled step would."""
    return nullcontext() if backends.current().keeps_rnn_states else keeping_states(model)


def fill_up(array: Array, size: int) -> Array:
    """Repeats the last row up to whole batches. Each row of a batch has its own state."""
    return array.take(np.arange(len(array) + -len(array) % size), axis=0, mode="clip")


def check_stateful(estimator: Estimator) -> None:
    """Refuses options under which a stateful model's batches could not follow one another."""
    size = fixed_batch_size(estimator.model)
    if size is not None and size != estimator.batch_size:
        raise ConfigError(
            f"The model is stateful, and keeps a state for each of {size} rows in a batch, but "
            f"batch_size is {estimator.batch_size}. Pass batch_size={size} to the Estimator."
        )
    if size is not None and estimator.data_parallel:
        raise ConfigError(
            "The model is stateful, so its batches must follow one another, but data_parallel "
            "trains on several at once. Remove data_parallel."
        )


def require_state_runs_on(in_order: bool) -> None:
    """Refuses a stateful model whose batches would not start from the state of the rows before."""
    if not backends.current().keeps_rnn_states:
        raise ConfigError(
            "The model is stateful, but on JAX Keras starts every batch from a state of zero. Set "
            "KERAS_BACKEND=tensorflow, or remove stateful=True."
        )
    if not in_order:
        raise ConfigError(
            "The model is stateful, so each batch starts from the state of the one before, but "
            'this search does not take the rows from first to last. Pass shuffle="never" to the '
            "search; shuffle=False takes the partitions in any order. Or remove stateful=True."
        )


class WholeBatches:
    """Regroups a pass's rows into whole batches, across the ends of partitions.

    Attributes:
        waiting: For each wire, the rows that await the next partition's. They hop with the trial.
    """

    def __init__(self) -> None:
        self.waiting: list[Array] = []

    def windows(self, windows: Iterator[Window], size: int) -> Iterator[Window]:
        for window in windows:
            arrays = [array[window.order] for array in window.arrays]
            if self.waiting:
                arrays = [np.concatenate(pair) for pair in zip(self.waiting, arrays, strict=True)]
            whole = len(arrays[0]) // size * size
            self.waiting = [array[whole:].copy() for array in arrays]
            if whole:
                yield Window([array[:whole] for array in arrays], np.arange(whole, dtype="int32"))

    def report(self, visit: Visit, rows: int) -> None:
        """Tells, after a visit, of rows that are left out. `rows` have been met."""
        hop, size, side = (
            visit.hop,
            visit.batch_size,
            "training" if visit.training else "validation",
        )
        left = len(self.waiting[0]) if hop.last and self.waiting else 0
        if left and not rows:
            raise ConfigError(
                f"The model is stateful, and takes only whole batches of {size} rows, but there "
                f"are {left} {side} rows. Give it more rows, or a smaller batch."
            )
        if left and not hop.epoch:
            warnings.warn(
                f"The model is stateful, and takes only whole batches of {size} rows, so the last "
                f"{left} of the {rows + left:,} {side} rows are left out.",
                stacklevel=1,
            )
