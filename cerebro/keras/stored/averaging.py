"""One Keras model that averages the outputs of a model's members."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras

from cerebro.data.tensors.decoding import Array
from cerebro.keras import internals
from cerebro.keras.building import contained
from cerebro.models.artifact import average_outputs
from cerebro.models.fills import find_differing_fills
from cerebro.models.signature import Signature

Fills = list[dict[int, Array]]
"""For each member: by an input's place among the flat inputs, what replaces NaN in its rows."""


@contained()
def combine(
    models: Sequence[Any], signatures: Sequence[Signature], weights: Sequence[float]
) -> Any:
    """Makes a Functional model if the members' are, so that it saves and loads as they do.

    Where the members' fills differ, each fills NaN itself.
    """
    fills: Fills = [{} for _ in models]
    if not signatures[0].transformed:  # a transformation_fn's tensors are not the columns'
        places = {wire: n for n, wire in enumerate(keras.tree.flatten(signatures[0].inputs))}
        fills = [
            {places[w]: row for w, row in own.items()} for own in find_differing_fills(signatures)
        ]
    for number, model in enumerate(models):
        model.name = f"fold_{number}"
    graph = internals.get_graph(models[0])
    if graph is None:
        return SubclassedAverage(models, fills, weights)
    inputs = keras.tree.map_structure(
        lambda own: keras.Input(batch_shape=own.shape, dtype=own.dtype, name=own.name), graph.input
    )
    return keras.Model(inputs, _average(models, fills, weights, inputs))


class SubclassedAverage(keras.Model):  # type: ignore[misc]
    """The average of subclassed models, which are its `folds`."""

    def __init__(self, folds: Sequence[Any], fills: Fills, weights: Sequence[float]) -> None:
        super().__init__(name="average")
        self.folds = list(folds)
        self._average = partial(_average, folds, fills, weights)

    def call(self, inputs: Any) -> Any:
        return self._average(inputs)


def _average(models: Sequence[Any], fills: Fills, weights: Sequence[float], inputs: Any) -> Any:
    outputs = []
    for model, own in zip(models, fills, strict=True):
        leaves = keras.tree.flatten(inputs)
        for place, row in own.items():
            leaves[place] = keras.ops.where(keras.ops.isnan(leaves[place]), row, leaves[place])
        outputs.append(model(keras.tree.pack_sequence_as(inputs, leaves)))
    return keras.tree.map_structure(lambda *each: average_outputs(each, weights), *outputs)
