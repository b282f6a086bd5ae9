"""Predicting a table's rows in batches."""

import math
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from cerebro.data.decoding import Array, decode, missing_error
from cerebro.data.wiring import fitted_shape
from cerebro.errors import DataError
from cerebro.keras import internals, loading, transformation
from cerebro.keras.bundle import Bundle
from cerebro.keras.predictions import Prediction
from cerebro.keras.signature import fill

_CHUNK_VALUES = 1 << 23
_BATCH_VALUES = 1 << 18


class Predictor:
    def __init__(self, bundle: Bundle) -> None:
        self._signature = bundle.card.signature
        self._function = None
        self._unchecked = self._signature.transformed
        if self._signature.transformed:
            estimator = loading.rebuilt(bundle, "its rows pass through a transformation_fn")
            self._function = estimator.transformation_fn
        model = loading.load_model(bundle)
        self._step = tf.function(lambda x: model.predict_step((x,)), reduce_retracing=True)
        width = sum(math.prod(wire.shape) for wire in self._signature.input_wires)
        self._chunk_rows = max(1, _CHUNK_VALUES // width)
        # Prediction keeps no activations for gradients, so it can afford larger batches.
        batch_size = bundle.card.batch_size
        self._batch_rows = max(batch_size, min(16 * batch_size, _BATCH_VALUES // width))

    def predict(self, table: pa.Table, predictions: list[Prediction]) -> pa.Table:
        """Only the new columns."""
        chunks: list[list[pa.Array]] = [[] for _ in predictions]
        for start in range(0, table.num_rows, self._chunk_rows):
            outputs = self._outputs(self._inputs(table.slice(start, self._chunk_rows)))
            for prediction, parts in zip(predictions, chunks, strict=True):
                parts.append(prediction.of(outputs))
        pairs = zip(predictions, chunks, strict=True)
        return pa.table({p.name: pa.chunked_array(parts, p.arrow_type) for p, parts in pairs})

    def _inputs(self, table: pa.Table) -> Any:
        signature = self._signature
        arrays = {name: self._column(name, table) for name in signature.input_columns}
        tensors = [wire.assemble(arrays) for wire in signature.input_wires]
        if self._function is None:
            return fill(signature.inputs, tensors)
        with internals.callers_state_kept():
            if self._unchecked:
                sample = [tensor[:64] for tensor in tensors]
                transformation.check_row_by_row(self._function, signature, sample)
                self._unchecked = table.num_rows < 64
            return transformation.inputs_row_by_row(self._function, signature, tensors)

    def _column(self, name: str, table: pa.Table) -> Array:
        values, missing = decode(name, table[name])
        if missing.any():
            raise missing_error(name, int(missing.sum()), len(values))
        trained = self._signature.columns[name].shape
        if fitted_shape(values.shape[1:], trained) is None:
            raise DataError(
                f'Column "{name}" has rows of shape {values.shape[1:]}, but the model was trained '
                f"on {trained}. Prepare it as the training table was."
            )
        return values

    def _outputs(self, inputs: Any) -> list[Array]:
        batches = []
        for start in range(0, len(keras.tree.flatten(inputs)[0]), self._batch_rows):
            rows = slice(start, start + self._batch_rows)
            batch = keras.tree.map_structure(lambda array, rows=rows: array[rows], inputs)
            batches.append([output.numpy() for output in keras.tree.flatten(self._step(batch))])
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]
