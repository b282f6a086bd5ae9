"""Predicting a table's rows in batches, with a model of any framework."""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.encodings import require_known_values
from cerebro.data.tensors.view import View
from cerebro.models.artifact import ModelArtifact, average_outputs
from cerebro.models.card import ModelCard
from cerebro.models.logits import count_logits, require_few_logits
from cerebro.models.predictions import Prediction

Forward = Callable[[list[Array], int], list[Array]]
"""From an array for each input wire, and the most rows in a batch, to one for each output.

If it has `more_wires`, their arrays follow those of the inputs.
"""

JointForward = Callable[[list[Array], int], list[list[Array]]]
"""Gives each member's outputs for the same arrays, and runs what they share only once."""

_CHUNK_VALUES = 1 << 23
_BATCH_VALUES = 1 << 18
_TRANSFORMED_ROWS = 1024
_MOST_LOGITS = 1 << 28


class Predictor:
    """Converts columns as training did, and the model's outputs to new columns.

    There is a `Forward` for each of the artifact's members, and each member has its own fills.
    """

    def __init__(
        self,
        artifact: ModelArtifact,
        forwards: Sequence[Forward],
        joint: JointForward | None = None,
    ) -> None:
        members = zip(artifact.members, forwards, strict=True)
        self._views = [_make_view(member.card, forward) for member, forward in members]
        self._forwards, self._weights = forwards, artifact.weights
        self._joint = joint if len({_describe_inputs(view) for view in self._views}) == 1 else None
        self._encodings = artifact.card.signature.encodings
        self._logits = count_logits(artifact.card.signature)
        card, width = artifact.card, max(1, self._views[0].row_bytes // 4)
        self._chunk_rows = max(1, _CHUNK_VALUES // width)
        if card.signature.transformed:  # which may decode a small file into a large image
            self._chunk_rows = min(self._chunk_rows, _TRANSFORMED_ROWS)
        if card.stateful:  # each call of the model starts afresh
            self._chunk_rows = sys.maxsize
        # Prediction keeps no activations for gradients, so it can afford larger batches.
        self._batch_rows = max(card.batch_size, min(16 * card.batch_size, _BATCH_VALUES // width))

    def predict(self, table: pa.Table, predictions: list[Prediction]) -> pa.Table:
        """Makes a table of only the new columns, which are null in a row that training drops."""
        self.require_known_values([table])
        return self.predict_part(table, predictions)

    def require_known_values(self, parts: Iterable[pa.Table]) -> None:
        require_known_values(self._encodings, parts)

    def predict_part(self, table: pa.Table, predictions: list[Prediction]) -> pa.Table:
        """As `predict`, for a part of a table whose categories were checked as a whole."""
        self.require_room(table.num_rows)
        chunks: list[list[pa.Array]] = [[] for _ in predictions]
        for start in range(0, table.num_rows, self._chunk_rows):
            rows = table.slice(start, min(self._chunk_rows, table.num_rows))
            views = zip(*(view.by_length(rows) for view in self._views), strict=True)
            groups = [self._predict_group(rows, group) for group in views]
            kept = np.concatenate([numbers for numbers, _ in groups])
            for prediction, parts in zip(predictions, chunks, strict=True):
                found = [prediction.of(outputs) for _, outputs in groups if outputs]
                column = pa.chunked_array(found, prediction.arrow_type).combine_chunks()
                parts.append(prediction.unpadded(_restore_row_order(column, kept, len(rows)), rows))
        pairs = zip(predictions, chunks, strict=True)
        return pa.table({p.name: pa.chunked_array(parts, p.arrow_type) for p, parts in pairs})

    def predict_items(
        self, blocks: Iterable[list[Array]], predictions: list[Prediction]
    ) -> pa.Table:
        """Makes a table of the new columns for a data set's rows, which need no converting."""
        tables = []
        for rows in blocks:
            apart = (each(rows, len(rows[0])) for each in self._forwards)
            by_output = zip(
                *(self._joint(rows, len(rows[0])) if self._joint else apart), strict=True
            )
            outputs = [average_outputs(each, self._weights) for each in by_output]
            tables.append(pa.table({each.name: each.of(outputs) for each in predictions}))
        return pa.concat_tables(tables)

    def require_room(self, rows: int) -> None:
        """Refuses several rows whose outputs would be over 1 GiB of a vocabulary's logits."""
        if self._logits and rows > 1:
            fix = (
                f"Pass {max(1, _MOST_LOGITS // self._logits)} or fewer at a time. For scores, use "
                "evaluate; for text, generate with the model that .torch() or .keras() gives."
            )
            require_few_logits("transform", self._logits, rows, fix, _MOST_LOGITS)

    def _predict_group(
        self, table: pa.Table, views: Sequence[tuple[View, Array]]
    ) -> tuple[Array, list[Array]]:
        """The numbers of the group's rows that are kept, and their outputs."""
        rows, outputs = views[0][1], []
        table = table if len(rows) == len(table) else table.take(rows)
        if self._joint:
            inputs, kept = views[0][0].convert(table, [])
            outputs = self._joint(inputs, self._batch_rows) if len(kept) else []
        else:
            for (view, _), forward in zip(views, self._forwards, strict=True):
                inputs, kept = view.convert(table, [])
                outputs.append(forward(inputs, self._batch_rows) if len(kept) else [])
        by_output = zip(*outputs, strict=True)
        return rows[kept], [average_outputs(each, self._weights) for each in by_output]


def _make_view(card: ModelCard, forward: Forward) -> View:
    wires = (*card.signature.input_wires, *getattr(forward, "more_wires", ()))
    if card.stateful:  # a longer row cannot be predicted apart from the others
        wires = tuple(replace(wire, stretches=False) for wire in wires)
    return View(wires, card.signature.columns)


def _describe_inputs(view: View) -> Hashable:
    return view.key, tuple(view.columns[name].raw.fill for name in view.names)


def _restore_row_order(column: pa.Array, kept: Array, rows: int) -> pa.Array:
    if np.array_equal(kept, np.arange(rows)):
        return column
    positions = np.full(rows, -1)
    positions[kept] = np.arange(len(kept))
    return column.take(pa.array(positions, mask=positions < 0))
