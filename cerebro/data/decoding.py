"""One Arrow column as one NumPy array. Training and prediction both convert here."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cerebro.errors import DataError

Array = NDArray[Any]

_VECTOR_FIELDS = ["type", "size", "indices", "values"]  # how Spark stores an ML vector


def decode(name: str, column: Any) -> tuple[Array, Array]:
    """The values, a row each, and a mask of the rows with a null, a NaN or an infinity."""
    column = _plain(column)
    kind = column.type
    if pa.types.is_struct(kind) and [field.name for field in kind] == _VECTOR_FIELDS:
        values, missing = _vectors(name, column)
    elif _is_list(kind):
        values, missing = _lists(name, column)
    else:
        values, missing = _scalars(name, column)
    if values.dtype.kind == "f":
        missing = missing | ~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
    return values, missing


def missing_error(name: str, missing: int, rows: int) -> DataError:
    return DataError(
        f'Column "{name}" has a null, NaN or infinite value in {missing:,} of {rows:,} rows. '
        "Drop those rows, or fill them."
    )


def ragged_error(name: str, one: object, other: object) -> DataError:
    return DataError(
        f'Column "{name}" has rows of different sizes, such as {one} and {other}. '
        "Pad or cut them to one size."
    )


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _nulls(column: Any) -> Array:
    return np.asarray(column.is_null().to_numpy(zero_copy_only=False))


def _scalars(name: str, column: Any) -> tuple[Array, Array]:
    kind, missing = column.type, _nulls(column)
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        column = column.cast(pa.float64())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise DataError(
            f'Column "{name}" has type {kind}, but a model takes numbers, arrays of numbers or '
            "Spark ML vectors. Convert the column, or leave it out."
        )
    if column.null_count and not pa.types.is_floating(column.type):
        column = column.fill_null(pa.scalar(0).cast(column.type))
    return column.to_numpy(zero_copy_only=False), missing


def _lists(name: str, column: Any) -> tuple[Array, Array]:
    missing = _nulls(column)
    width = _one_size(name, pc.list_value_length(column).drop_null().to_numpy())
    items, bad_items = decode(name, column.flatten())
    present = len(column) - column.null_count
    values = items.reshape(present, width, *items.shape[1:])
    if column.null_count:
        values, dense = np.zeros((len(column), *values.shape[1:]), values.dtype), values
        values[~missing] = dense
    bad = missing.copy()
    bad[~missing] = bad_items.reshape(present, width).any(axis=1)
    return values, bad


def _vectors(name: str, column: Any) -> tuple[Array, Array]:
    missing = _nulls(column)
    kinds, sizes, indices, numbers = column.flatten()
    sparse = kinds.fill_null(1).to_numpy() == 0
    lengths = pc.list_value_length(numbers).fill_null(0).to_numpy()
    width = _one_size(name, np.where(sparse, sizes.fill_null(0).to_numpy(), lengths)[~missing])
    values = np.zeros((len(column), width))
    flat = numbers.flatten().to_numpy(zero_copy_only=False)
    from_sparse = np.repeat(sparse, lengths)
    dense = ~sparse & ~missing
    values[dense] = flat[~from_sparse].reshape(int(dense.sum()), width)
    rows = np.repeat(np.flatnonzero(sparse), lengths[sparse])
    values[rows, indices.filter(pa.array(sparse)).flatten().to_numpy()] = flat[from_sparse]
    return values, missing


def _one_size(name: str, sizes: Array) -> int:
    if len(sizes) and sizes.min() != sizes.max():
        raise ragged_error(name, sizes.min(), sizes.max())
    return int(sizes[0]) if len(sizes) else 0


def flat_rows(values: Array) -> Array:
    return values.reshape(len(values), math.prod(values.shape[1:]))
