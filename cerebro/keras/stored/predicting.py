"""Predicting with a stored Keras model, through its `transformation_fn` if it has one."""

from typing import Any

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.keras import backends
from cerebro.keras.backends.base import Transformation
from cerebro.keras.building import contained, quiet_tracing
from cerebro.keras.sequences import stateful
from cerebro.models.signature import Signature, fill

_CHECKED_ROWS = 64


class KerasForward:
    """The `Forward` function of one model."""

    def __init__(
        self, model: Any, signature: Signature, transformation: Transformation | None
    ) -> None:
        self._model, self._signature, self._transformation = model, signature, transformation
        self._backend = backends.current()
        self._unchecked = signature.transformed
        self._step = self._backend.predicting(self._model)

    def __call__(self, arrays: list[Array], batch_rows: int) -> list[Array]:
        """A stateful model starts each call from states of zero."""
        size = stateful.fixed_batch_size(self._model)
        if size is None:
            return self._in_batches(arrays, batch_rows)
        with stateful.from_the_start(self._model):
            outputs = self._in_batches([stateful.fill_up(array, size) for array in arrays], size)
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
