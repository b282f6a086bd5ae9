"""Bounding the size of rows whose text is stored once, however often it recurs."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.data.tensors.decoding import is_list

MOST_DECODED_BYTES = 16 << 20

_SLICE_BYTES = 4 << 20


def cut_by_decoded_size(table: pa.Table) -> Iterator[pa.Table]:
    """Yields the table; in slices, if its dictionaries' entries would make it too large."""
    coded = [n for n, kind in enumerate(table.schema.types) if _has_coded_text(kind)]
    sizes = [np.concatenate([[], *map(_measure, table[n].chunks)]) for n in coded]
    ends = np.cumsum(np.sum(sizes, axis=0))
    if not (coded and len(table)) or ends[-1] <= MOST_DECODED_BYTES:
        yield table
        return
    starts = np.flatnonzero(np.diff(ends // _SLICE_BYTES, prepend=-1)).tolist()
    for start, stop in pairwise([*starts, len(table)]):
        yield table.slice(start, stop - start)


def _has_coded_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return str(kind.value_type).removeprefix("large_") in ("string", "binary")
    return any(_has_coded_text(kind.field(number).type) for number in range(kind.num_fields))


def _measure(column: Any) -> Any:
    """Gives the bytes that each row takes of dictionaries."""
    if pa.types.is_dictionary(column.type) and _has_coded_text(column.type):
        return pc.binary_length(column.dictionary).take(column.indices).fill_null(0).to_numpy()
    if pa.types.is_struct(column.type):
        return np.sum([_measure(each) for each in column.flatten()], axis=0)
    if is_list(column.type):
        rows = np.repeat(np.arange(len(column)), pc.list_value_length(column).fill_null(0))
        return np.bincount(rows, _measure(column.flatten()), len(column))
    return np.zeros(len(column))
