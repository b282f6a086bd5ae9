"""One Arrow column as NumPy arrays. Checking, training and prediction all convert here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cerebro.data.tensors.records import FILE_FIELDS, VECTOR_FIELDS, holds_records, write_texts
from cerebro.data.tensors.times import as_days, find_zone, parse_times, time_kind
from cerebro.errors import DataError
from cerebro.layout import RECORDS, Column, TimeKind

Array = NDArray[Any]

MAX_DEPTH = 16
MAX_ROW_WIDTH = 1 << 26

_TEXT = {"string": "str", "large_string": "str", "string_view": "str"}
_TEXT |= {"binary": "bytes", "large_binary": "bytes", "binary_view": "bytes"}


@dataclass(frozen=True)
class Axis:
    """The lists at one depth. A sparse vector holds fewer items than its length, at `places`."""

    lengths: Array
    nulls: Array
    counts: Array
    places: Array | None = None


@dataclass(frozen=True)
class Cells:
    """Some rows of a column, as lists within lists around flat `leaves`, which `bad` marks.

    Nothing is padded or made dense until `dense` is called. Text leaves are Python objects.
    """

    rows: int
    dtype: str
    axes: tuple[Axis, ...]
    leaves: Array
    bad: Array
    time: TimeKind | None = None
    zone: str | None = None
    period: str | None = None

    @cached_property
    def extents(self) -> tuple[tuple[int, int] | None, ...]:
        """The shortest and the longest list along each axis; None where there is none."""
        present = [axis.lengths[~axis.nulls] for axis in self.axes]
        return tuple((int(n.min()), int(n.max())) if len(n) else None for n in present)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(extent[1] if extent else 0 for extent in self.extents)

    @property
    def ragged(self) -> bool:
        return any(extent and extent[0] < extent[1] for extent in self.extents)

    @cached_property
    def missing(self) -> Array:
        """Marks the rows that have a null, a NaN or an infinity at any depth."""
        marks = self.bad
        for axis in reversed(self.axes):
            inner, marks = np.flatnonzero(marks), axis.nulls.copy()
            if len(inner):
                marks[np.searchsorted(np.cumsum(axis.counts), inner, side="right")] = True
        return marks

    def unpadded(self, shape: tuple[int, ...]) -> Array:
        """Marks the places in `dense` that are not padding."""
        return replace(self, leaves=np.ones(len(self.leaves), bool)).dense(shape, True)

    def dense(self, shape: tuple[int, ...], fill: Any = None) -> Array:
        """Rows of `shape`: padded or cut at their ends, and with `fill` for what is missing."""
        leaves, text = self.leaves, self.leaves.dtype == object
        blank = "" if text else 0
        fill = blank if fill is None else fill
        if self.missing.any():
            leaves = leaves.astype(object if text else holding(leaves.dtype, fill))
            leaves[self.bad] = fill
        if len(self.axes) != len(shape):  # a file in which the column is null throughout
            return np.full((self.rows, *shape), fill, object if isinstance(fill, str) else None)
        if all(
            axis.places is None and (axis.lengths == size).all()
            for axis, size in zip(self.axes, shape, strict=True)
        ):
            return leaves.reshape(self.rows, *shape)
        flat = np.full(self.rows * math.prod(shape), blank, leaves.dtype)
        index, kept = np.arange(self.rows), np.ones(self.rows, bool)
        for depth, (axis, size) in enumerate(zip(self.axes, shape, strict=True)):
            if flat.size and axis.nulls.any():
                flat.reshape(-1, math.prod(shape[depth:]))[index[axis.nulls & kept]] = fill
            places = positions_in_lists(axis.counts) if axis.places is None else axis.places
            index = np.repeat(index, axis.counts) * size + places
            kept = np.repeat(kept, axis.counts) & (places < size)
        flat[index[kept]] = leaves[kept]
        return flat.reshape(self.rows, *shape)


def decode(name: str, column: Any) -> Cells:
    """A column's `Cells`. It refuses a type that no model can take."""
    period, column, axes = getattr(column.type, "freq", None), plain(column), list[Axis]()
    rows = len(column)
    while is_list(column.type):
        if len(axes) == MAX_DEPTH:
            raise DataError(f'Column "{name}" nests arrays over {MAX_DEPTH} deep. Flatten it.')
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        axes.append(Axis(lengths, _nulls(column), lengths))
        column = plain(column.flatten())
    fields = [field.name for field in column.type] if pa.types.is_struct(column.type) else []
    if fields == FILE_FIELDS:
        column = column.flatten()[0]
    if fields == VECTOR_FIELDS:
        axis, column = _vectors(name, column)
        axes.append(axis)
    time = time_kind(column.type)
    try:
        found = _leaves(name, as_days(column) if time else column, tuple(axes))
    except (pa.ArrowException, UnicodeDecodeError) as error:  # such as text that is not UTF-8
        raise DataError(f'Column "{name}" cannot be read: {error}.') from error
    return Cells(rows, *found, time, find_zone(column.type), period)


def decode_as(column: Column, values: Any) -> Cells:
    """Decodes the values as the column has them: as records, or text as the times it spells."""
    if column.dtype == RECORDS:
        return decode(column.name, write_texts(values))
    if holds_records(values.type) and values.null_count < len(values):
        raise DataError(
            f'Column "{column.name}" holds records, or values of several types, but the model was '
            f"trained on {column.dtype}. Prepare it as the training table was."
        )
    times = parse_times(values) if column.time == "instant" else None
    return decode(column.name, values if times is None else times)


def plain_numbers(column: pa.ChunkedArray) -> Array | None:
    """The column's values, if each row is one finite number. It is far quicker than `decode`."""
    kind = column.type
    if column.null_count or not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        return None
    values: Array = plain(column).to_numpy()
    return values if values.dtype.kind != "f" or np.isfinite(values).all() else None


def join_plain_numbers(columns: Sequence[pa.ChunkedArray]) -> Array | None:
    """A row for each of these columns of one type, if they have a number in each of theirs."""
    kind = columns[0].type
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        return None
    chunks = [chunk for column in columns for chunk in column.chunks]
    joined = pa.chunked_array(chunks, kind)
    return None if joined.null_count else np.asarray(joined.to_numpy()).reshape(len(columns), -1)


def missing_error(name: str, missing: int, rows: int, advice: str = "Pass") -> DataError:
    return DataError(
        f'Column "{name}" has a null, NaN or infinite value in {missing:,} of {rows:,} rows. '
        f'{advice} missing="drop" to the search, or a fill for this column, as in '
        f'missing={{"{name}": 0}}.'
    )


def plain(column: Any) -> Any:
    """The column in one piece, and without a dictionary or an extension type around its values."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.FixedShapeTensorArray) and len(column) and not column.null_count:
        tensors = column.to_numpy_ndarray()
        return nested(pa.array(tensors.ravel()), len(column), tensors.shape[1:])
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def nested(leaves: pa.Array, rows: int, shape: Any) -> pa.Array:
    """Flat `leaves` as a column of lists."""
    for depth in range(len(shape), 0, -1):
        offsets = np.arange(rows * math.prod(shape[: depth - 1]) + 1) * shape[depth - 1]
        leaves = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), leaves)
    return leaves


def holding(dtype: np.dtype[Any], fill: Any) -> np.dtype[Any]:
    """Returns `dtype`, or a wider type if that cannot hold `fill`."""
    if isinstance(fill, str):
        return np.dtype(object)
    with np.errstate(invalid="ignore", over="ignore"):
        return dtype if np.array(fill).astype(dtype) == fill else np.dtype("float64")


def not_a_number(texts: Array) -> str | None:
    """The start of the first text that is not a number, for a message."""
    for text in texts:
        try:
            float(text)
        except ValueError:
            return repr(text[:40])
    return None


def flat_rows(values: Array) -> Array:
    return values.reshape(len(values), math.prod(values.shape[1:]))


def is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def positions_in_lists(counts: Array) -> Array:
    """Each item's place in its own list."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def _nulls(column: Any) -> Array:
    if not column.null_count:
        return np.zeros(len(column), bool)
    return np.asarray(column.is_null().to_numpy(zero_copy_only=False))


def _leaves(
    name: str, column: Any, axes: tuple[Axis, ...]
) -> tuple[str, tuple[Axis, ...], Array, Array]:
    kind, bad, types = column.type, _nulls(column), pa.types
    text = "bytes" if types.is_fixed_size_binary(kind) else _TEXT.get(str(kind))
    if text:
        return text, axes, column.to_numpy(zero_copy_only=False), bad
    if types.is_decimal(kind):  # through text, since Arrow's direct cast is not correctly rounded
        column = column.cast(pa.string()).cast(pa.float64())
    elif types.is_null(kind):
        column = column.cast(pa.float64())
    elif not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        raise DataError(
            f'Column "{name}" has type {kind}, but a model takes numbers, times, text, arrays of '
            "those or Spark ML vectors. Convert the column, or leave it out."
        )
    if column.null_count and not types.is_floating(column.type):
        column = column.fill_null(pa.scalar(0).cast(column.type))
    leaves = column.to_numpy(zero_copy_only=False)
    return (
        leaves.dtype.name,
        axes,
        leaves,
        ~np.isfinite(leaves) if leaves.dtype.kind == "f" else bad,
    )


def _vectors(name: str, column: Any) -> tuple[Axis, Any]:
    """Spark ML vectors, dense or sparse, as their axis and their stored values."""
    nulls = _nulls(column)
    kinds, sizes, indices, numbers = column.flatten()
    sparse = kinds.fill_null(1).to_numpy() == 0
    counts = pc.list_value_length(numbers).fill_null(0).to_numpy()
    lengths = np.where(sparse, sizes.fill_null(0).to_numpy(), counts)
    if len(widths := np.unique(lengths[~nulls])) > 1:
        raise DataError(
            f'Column "{name}" has vectors of different sizes, such as {widths[0]} and '
            f"{widths[-1]}. Give them one size."
        )
    places = positions_in_lists(counts)
    places[np.repeat(sparse, counts)] = indices.filter(pa.array(sparse)).flatten().to_numpy()
    return Axis(lengths, nulls, counts, places if sparse.any() else None), numbers.flatten()
