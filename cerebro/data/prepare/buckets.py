"""Sorting rows into files, once each row has its position in the shuffled order.

The first positions are for validation. A bucket is a run of positions that fits in memory.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from cerebro.data.prepare.partitions import even_cuts
from cerebro.data.prepare.writing import write_parquet
from cerebro.data.sources.opening import Measures
from cerebro.data.sources.source import PrepareOptions, part_name
from cerebro.data.tensors.decoding import Array, decode
from cerebro.layout import FileVersion
from cerebro.storage.open_store import OpenStore

POSITION = "cerebro_place_"


class Buckets:
    """The division of the positions into files, and of each file into buckets.

    A bucket is known by its first position. `files` has the buckets of each file's path.
    """

    def __init__(
        self,
        options: PrepareOptions,
        measures: Measures,
        val_rows: int,
        train_folder: str,
        val_folder: str,
        bucket_bytes: int,
    ) -> None:
        rows, size, _ = measures
        step = max(1, max(bucket_bytes, options.row_group_bytes) * rows // size)
        self.files = {
            f"{folder}/{part_name(part)}": range(first + start, first + stop, step)
            for folder, first, count in (
                (val_folder, 0, val_rows),
                (train_folder, val_rows, rows - val_rows),
            )
            if count
            for part, (start, stop) in enumerate(pairwise(even_cuts(count, options.partitions)))
        }

    def cut(self, table: pa.Table) -> Iterator[tuple[int, pa.Table]]:
        """The rows of `table` for each bucket that gets any."""
        edges = np.array([edge for starts in self.files.values() for edge in starts])
        numbers = np.searchsorted(edges, table[POSITION].to_numpy(), side="right") - 1
        return group_rows(table, edges[numbers])


def group_rows(table: pa.Table, numbers: Array) -> Iterator[tuple[int, pa.Table]]:
    """Yields each distinct number, from the least, with the rows that have it."""
    order = np.argsort(numbers, kind="stable")
    table = table.take(order)
    runs = np.unique(numbers[order], return_index=True, return_counts=True)
    for number, start, count in zip(*runs, strict=True):
        yield int(number), table.slice(start, count)


def write_buckets(
    store: OpenStore, path: str, buckets: Iterable[pa.Table], options: PrepareOptions
) -> FileVersion:
    """Writes these buckets as one Parquet file, with the rows of each in order of position."""
    tables = (_sort(bucket).drop_columns([POSITION]) for bucket in buckets)
    return write_parquet(store, path, tables, options)


def read_flags(table: pa.Table, name: str) -> Array:
    """A validation column as numbers, with NaN for whatever is not one."""
    cells = decode(name, table[name])
    if cells.axes or cells.leaves.dtype == object:
        return np.full(len(table), np.nan)
    return np.where(cells.bad, np.nan, cells.leaves)


def count_flags(table: pa.Table, name: str) -> tuple[int, int]:
    """The ones and the zeros of a validation column."""
    flags = read_flags(table, name)
    return int((flags == 1).sum()), int((flags == 0).sum())


def place_in_order(
    table: pa.Table, before: tuple[int, int], flag: str | None, val_rows: int, rows: int
) -> Array:
    """Positions that keep the order of the rows on each side of the split.

    `before` counts the rows ahead of `table` that the column `flag` marks, and the others. With no
    such column, the last `val_rows` of all `rows` are for validation.
    """
    if flag is None:
        return np.asarray((before[1] + np.arange(len(table)) + val_rows) % rows)
    marked = read_flags(table, flag) == 1
    among_others = val_rows + before[1] + np.cumsum(~marked)
    return np.asarray(np.where(marked, before[0] + np.cumsum(marked), among_others) - 1)


def _sort(table: pa.Table) -> pa.Table:
    return table.take(np.argsort(table[POSITION].to_numpy()))
