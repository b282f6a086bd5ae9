"""A 64-bit number for each row that depends on its values alone, in any process."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.data.prepare.shuffling import scramble
from cerebro.data.tensors.decoding import Array, is_list, plain, positions_in_lists

_SLICE_BYTES = 1 << 20  # a byte in an array takes several words while it is hashed
_NULL = np.uint64(0x5851F42D4C957F2D)


def column_hashes(column: pa.ChunkedArray) -> Array:
    step = max(1, _SLICE_BYTES * len(column) // max(column.nbytes, 1))
    slices = (column.slice(start, step) for start in range(0, len(column), step))
    return np.concatenate([np.zeros(0, "uint64"), *map(_hashes, slices)])


def combine_hashes(rows: int, hashes: Iterable[Array]) -> Array:
    """Makes one hash for each row from those of its columns, whose order counts."""
    total = np.zeros(rows, "uint64")
    for each in hashes:
        total = scramble(total ^ each)
    return total


def _hashes(column: Any) -> Array:
    column = plain(column)
    if len(column) and not column.null_count:
        return _hash_values(column).astype("uint64", copy=False)
    hashes = np.full(len(column), _NULL)
    if column.null_count < len(column):
        hashes[column.is_valid().to_numpy(zero_copy_only=False)] = _hashes(column.drop_null())
    return hashes


def _hash_values(column: Any) -> Array:
    kind, types = column.type, pa.types
    if is_list(kind):
        lengths = pc.list_value_length(column).to_numpy().astype("int64")
        ends = np.cumsum(lengths)
        items = scramble(_hashes(column.flatten()) ^ scramble(positions_in_lists(lengths)))
        sums = np.concatenate([np.zeros(1, "uint64"), np.cumsum(items)])
        return np.asarray(sums[ends] - sums[ends - lengths])
    if types.is_struct(kind):
        return combine_hashes(len(column), map(_hashes, column.flatten()))
    if types.is_temporal(kind) and kind.bit_width <= 64:
        return np.asarray(column.view(f"int{kind.bit_width}").to_numpy())
    values = column.to_numpy(zero_copy_only=False)
    if values.dtype.kind == "f":
        return np.asarray(values.view(f"uint{kind.bit_width}"))
    if values.dtype != object:
        return np.asarray(values)
    from pandas.util import hash_array

    if not isinstance(values[0], str | bytes):
        values = np.array(list(map(repr, column.to_pylist())), object)
    return np.asarray(hash_array(values, categorize=False))
