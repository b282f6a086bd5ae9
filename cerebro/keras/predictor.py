"""Predicting a table's rows in batches."""

from typing import Any

import keras
import numpy as np
import pyarrow as pa

from cerebro.data.decoding import Array
from cerebro.data.view import View
from cerebro.keras import engines, internals, loading
from cerebro.keras.bundle import Bundle
from cerebro.keras.predictions import Prediction
from cerebro.keras.quiet import quiet_tracing
from cerebro.keras.signature import fill

_CHUNK_VALUES = 1 << 23
_BATCH_VALUES = 1 << 18
_TRANSFORMED_ROWS = 1024


class Predictor:
    def __init__(self, bundle: Bundle) -> None:
        self._signature = bundle.card.signature
        self._view = View(self._signature.input_wires, self._signature.columns)
        self._engine = engines.current()
        self._transformation = None
        self._unchecked = self._signature.transformed
        if self._signature.transformed:
            estimator = loading.rebuilt(bundle, "its rows pass through a transformation_fn")
            if function := estimator.transformation_fn:
                self._transformation = self._engine.transformation(function, self._signature)
        self._step = self._engine.predicting(loading.load_model(bundle))
        width = max(1, self._view.row_bytes // 4)
        self._chunk_rows = max(1, _CHUNK_VALUES // width)
        if self._transformation:  # which may decode a small file into a large image
            self._chunk_rows = min(self._chunk_rows, _TRANSFORMED_ROWS)
        # Prediction keeps no activations for gradients, so it can afford larger batches.
        batch_size = bundle.card.batch_size
        self._batch_rows = max(batch_size, min(16 * batch_size, _BATCH_VALUES // width))

    def predict(self, table: pa.Table, predictions: list[Prediction]) -> pa.Table:
        """Only the new columns. They are null in a row that training would have dropped."""
        chunks: list[list[pa.Array]] = [[] for _ in predictions]
        for start in range(0, table.num_rows, self._chunk_rows):
            rows = table.slice(start, self._chunk_rows)
            groups = [self._predict_group(rows, *group) for group in self._view.by_length(rows)]
            kept = np.concatenate([numbers for numbers, _ in groups])
            for prediction, parts in zip(predictions, chunks, strict=True):
                found = [prediction.of(outputs) for _, outputs in groups if outputs]
                column = pa.chunked_array(found, prediction.arrow_type).combine_chunks()
                parts.append(_in_place(column, kept, len(rows)))
        pairs = zip(predictions, chunks, strict=True)
        return pa.table({p.name: pa.chunked_array(parts, p.arrow_type) for p, parts in pairs})

    def _predict_group(self, table: pa.Table, view: View, rows: Array) -> tuple[Array, list[Array]]:
        tensors, kept = view.convert(table if len(rows) == len(table) else table.take(rows), [])
        with quiet_tracing():
            return rows[kept], self._outputs(self._inputs(tensors)) if len(kept) else []

    def _inputs(self, tensors: list[Array]) -> Any:
        if self._transformation is None:
            wires = self._signature.input_wires
            return fill(self._signature.inputs, self._engine.checked(tensors, wires))
        with internals.callers_state_kept():
            if self._unchecked:
                self._transformation.check_row_by_row([tensor[:64] for tensor in tensors])
                self._unchecked = len(tensors[0]) < 64
            return self._transformation.inputs_row_by_row(tensors)

    def _outputs(self, inputs: Any) -> list[Array]:
        batches = []
        for start in range(0, len(keras.tree.flatten(inputs)[0]), self._batch_rows):
            rows = slice(start, start + self._batch_rows)
            batch = keras.tree.map_structure(lambda array, rows=rows: array[rows], inputs)
            batches.append(self._step(batch))
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _in_place(column: pa.Array, kept: Array, rows: int) -> pa.Array:
    if np.array_equal(kept, np.arange(rows)):
        return column
    places = np.full(rows, -1)
    places[kept] = np.arange(len(kept))
    return column.take(pa.array(places, mask=places < 0))
