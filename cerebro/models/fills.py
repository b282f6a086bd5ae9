"""The values with which each of a model's members fills the gaps in its network's inputs."""

import math
from collections.abc import Sequence

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.models.signature import Signature


def find_differing_fills(signatures: Sequence[Signature]) -> list[dict[int, Array]]:
    """Finds, for each member and by an input wire's number, what replaces NaN in a row.

    The result has only the wires on which the members differ, since a caller can fill the rest.
    """
    found: list[dict[int, Array]] = [{} for _ in signatures]
    for number, wire in enumerate(signatures[0].input_wires):
        if "float" not in wire.dtype or wire.image:
            continue
        rows = [_lay_out_fills(wire, signature) for signature in signatures]
        if not all(np.array_equal(row, rows[0], equal_nan=True) for row in rows):
            for own, row in zip(found, rows, strict=True):
                own[number] = row
    return found


def _lay_out_fills(wire: Wire, signature: Signature) -> Array:
    """Lays out a row of fills, with NaN for a column that has none."""
    parts = []
    for column in map(signature.columns.__getitem__, wire.columns):
        fill = np.array(math.nan if column.fill is None else column.fill, wire.dtype)
        if column.ragged and len(wire.columns) == 1:  # its one value suits any length
            return fill
        parts.append(np.resize(fill, math.prod(column.shape)))
    return np.concatenate(parts).reshape(wire.shape)
