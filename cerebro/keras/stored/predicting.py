"""Predicting with a stored Keras model, through its `transformation_fn` if it has one."""

from typing import Any

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.keras import backends
from cerebro.keras.backends.base import Transformation
from cerebro.keras.building import contained, quiet_tracing
from cerebro.keras.evaluator import KerasEvaluator
from cerebro.keras.sequences import stateful
from cerebro.keras.stored.loading import load_model, unpickle
from cerebro.models.artifact import ModelArtifact
from cerebro.models.signature import fill
from cerebro.training.spec import build_again

_CHECKED_ROWS = 64


class KerasForward:
    """The `Forward` function of one model."""

    def __init__(self, artifact: ModelArtifact) -> None:
        self._signature = artifact.card.signature
        self._backend = backends.current()
        self._transformation = transformation_of(artifact)
        self._unchecked = self._signature.transformed
        self._model = load_model(artifact)
        self._step = self._backend.predicting(self._model)

    def __call__(self, arrays: list[Array], batch_rows: int) -> list[Array]:
        """A stateful model starts each call from states of zero."""
        size = stateful.fixed_batch_size(self._model)
        if size is None:
            return self._in_batches(arrays, batch_rows)
        with stateful.from_the_start(self._model):
            outputs = self._in_batches([stateful.filled_up(array, size) for array in arrays], size)
        return [output[: len(arrays[0])] for output in outputs]

    def _in_batches(self, arrays: list[Array], batch_rows: int) -> list[Array]:
        with quiet_tracing():
            inputs, batches = self._inputs(arrays), []
            for start in range(0, len(keras.tree.flatten(inputs)[0]), batch_rows):
                rows = slice(start, start + batch_rows)
                batch = keras.tree.map_structure(lambda array, rows=rows: array[rows], inputs)
                batches.append(self._step(batch))
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]

    def _inputs(self, arrays: list[Array]) -> Any:
        if self._transformation is None:
            wires = self._signature.input_wires
            return fill(self._signature.inputs, self._backend.checked(arrays, wires))
        with contained():
            if self._unchecked:
                self._transformation.check_row_by_row([array[:_CHECKED_ROWS] for array in arrays])
                self._unchecked = len(arrays[0]) < _CHECKED_ROWS
            return self._transformation.inputs_row_by_row(arrays)


def evaluator_of(artifact: ModelArtifact) -> KerasEvaluator:
    model, card = load_model(artifact), artifact.card
    if not model.compiled:  # it loads that way only when there is no builder
        build_again(artifact, "its loss or one of its metrics is not Keras's own")
    return KerasEvaluator(model, card.signature, card.batch_size, transformation_of(artifact))


def transformation_of(artifact: ModelArtifact) -> Transformation | None:
    function = transformation_fn_of(artifact)
    if function is None:
        return None
    transformation = backends.current().transformation(function, artifact.card.signature)
    if artifact.pickled:  # check rows come after it, so only a trace shows that nothing is lacking
        transformation.batch_spec()
    return transformation


def transformation_fn_of(artifact: ModelArtifact) -> Any:
    if not artifact.card.signature.transformed:
        return None
    if artifact.pickled:
        return unpickle(artifact.pickled)["transformation_fn"]
    return build_again(artifact, "its rows pass through a transformation_fn").transformation_fn
