"""Telling whether files' rows lie sorted by their labels, which would spoil training."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare.partitions import Map
from cerebro.data.sources.hashing import column_hashes
from cerebro.layout import Split
from cerebro.storage.open_store import OpenStore

_MOST_EXPLAINED = 0.1  # of a label's variance, by the row group or the partition that a row is in


def is_sorted_by(store: OpenStore, split: Split, labels: Sequence[str], run: Map) -> bool:
    """Whether the runs of rows that are shuffled apart differ in a label by more than chance."""
    found = run(partial(_measure, store, split, list(labels)), range(len(split.partitions)))
    counts, means, squares = np.moveaxis(np.concatenate(found), 1, 0)
    mean = np.average(means, axis=0, weights=counts)
    between = (counts * (means - mean) ** 2).sum(axis=0)
    chance = 8 * (len(counts) - 1) / split.rows
    total = between + squares.sum(axis=0) + 1e-12 * split.rows * mean**2
    return bool((between > (_MOST_EXPLAINED + chance) * total).any())


def _measure(store: OpenStore, split: Split, labels: list[str], partition: int) -> np.ndarray:
    """For each block of rows, gives their count, each label's mean, and its squares about that.

    A label that is no plain number counts by its hash.
    """
    reader, found = ArrowReader.of(store, split), []
    for span in (span for piece in split.partitions[partition] for span in reader.spans(piece)):
        for table in reader.read(span, labels):
            values = np.array(list(map(_as_numbers, table.columns)), "float64")
            counts = np.full(len(labels), len(table))
            found.append([counts, values.mean(axis=1), values.var(axis=1) * counts])
    return np.array(found)


def _as_numbers(column: pa.ChunkedArray) -> Any:
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return np.nan_to_num(column.to_numpy().astype("float64"), posinf=0, neginf=0)
    return column_hashes(column) % 1009
