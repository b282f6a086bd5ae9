"""The values with which each of a trial's folds fills the gaps in its network's inputs."""

import math
from collections.abc import Sequence

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.models.signature import Signature


def differing_fills(signatures: Sequence[Signature]) -> list[dict[int, Array]]:
    """For each fold, by an input wire's number: what takes the place of NaN in one of its rows.

    It has only the wires on which the folds differ, since a caller can fill the others.
    """
    found: list[dict[int, Array]] = [{} for _ in signatures]
    for number, wire in enumerate(signatures[0].input_wires):
        if "float" not in wire.dtype or wire.image:
            continue
        rows = [_row_of_fills(wire, signature) for signature in signatures]
        if not all(np.array_equal(row, rows[0], equal_nan=True) for row in rows):
            for own, row in zip(found, rows, strict=True):
                own[number] = row
    return found


def _row_of_fills(wire: Wire, signature: Signature) -> Array:
    """NaN stands in the place of a column that has no fill."""
    parts = []
    for column in map(signature.columns.__getitem__, wire.columns):
        fill = np.array(math.nan if column.fill is None else column.fill, wire.dtype)
        if column.ragged and len(wire.columns) == 1:  # its one value suits any length
            return fill
        parts.append(np.resize(fill, math.prod(column.shape)))
    return np.concatenate(parts).reshape(wire.shape)
