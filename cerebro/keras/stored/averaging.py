"""One Keras model that averages the outputs of a trial's folds."""

from collections.abc import Sequence
from typing import Any

import keras

from cerebro.keras import internals


def averaging(models: Sequence[Any]) -> Any:
    """A Functional model if the folds' models are, so that it saves and loads as they do."""
    for number, model in enumerate(models):
        model.name = f"fold_{number}"
    graph = internals.functional_of(models[0])
    if graph is None:
        return _Average(models)
    inputs = keras.tree.map_structure(
        lambda own: keras.Input(batch_shape=own.shape, dtype=own.dtype, name=own.name), graph.input
    )
    return keras.Model(inputs, _mean([model(inputs) for model in models]))


class _Average(keras.Model):  # type: ignore[misc]
    """The average of subclassed models, which are its `folds`."""

    def __init__(self, folds: Sequence[Any]) -> None:
        super().__init__()
        self.folds = list(folds)

    def call(self, inputs: Any) -> Any:
        return _mean([model(inputs) for model in self.folds])


def _mean(outputs: list[Any]) -> Any:
    return keras.tree.map_structure(lambda *each: sum(each[1:], each[0]) / len(each), *outputs)
