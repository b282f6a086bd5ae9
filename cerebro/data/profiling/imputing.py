"""Learning, from the training rows, the values that stand in for missing ones."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare.partitions import Map
from cerebro.data.profiling.missing import STRATEGIES, Missing
from cerebro.data.tensors.decoding import Array, decode, flat_rows
from cerebro.errors import DataError
from cerebro.layout import RECORDS, Column, Fill, Split
from cerebro.storage.open_store import OpenStore

SAMPLED_VALUES = 1 << 23
"""A median or a commonest value is exact if the columns have no more values than this in all."""

_LEAST_SAMPLED_ROWS = 1000
_WIDEST_UNASKED = 4096


@dataclass
class _Seen:
    """Of one column: some rows, and over all rows each position's sum and count."""

    rows: list[Array] = field(default_factory=list)
    sums: Any = 0.0
    counts: Any = 0


def learn_fills(
    store: OpenStore, train: Split, columns: Iterable[Column], missing: Missing, run: Map
) -> dict[str, Fill]:
    """A fill for each column whose rule is a strategy, if the training rows give one."""
    chosen = {column.name: column for column in columns if _learns(column, missing)}
    if not chosen:
        return {}
    width = sum(math.prod(column.shape) for column in chosen.values())
    every = math.ceil(train.rows / max(SAMPLED_VALUES // width, _LEAST_SAMPLED_ROWS))
    found = run(partial(_read, store, train, chosen, every), range(len(train.partitions)))
    fills = {
        name: _fill(column, str(missing.rule(name)), [each[name] for each in found])
        for name, column in chosen.items()
    }
    return {name: fill for name, fill in fills.items() if fill is not None}


def _learns(column: Column, missing: Missing) -> bool:
    """A strategy for all columns passes over those that it does not suit."""
    rule = missing.rule(column.name)
    if rule not in STRATEGIES or column.dtype == RECORDS:
        return False
    suits = not column.is_text or rule == "most_frequent"
    if missing.by_column and not suits:
        raise DataError(
            f'missing asks for the {rule} of "{column.name}", but that column holds text. Use '
            '"most_frequent", "drop", or a text to fill with.'
        )
    is_wanted = missing.by_column or column.missing or math.prod(column.shape) <= _WIDEST_UNASKED
    return bool(suits and is_wanted)


def _read(
    store: OpenStore, split: Split, columns: Mapping[str, Column], every: int, partition: int
) -> dict[str, _Seen]:
    reader, seen = ArrowReader.of(store, split), {name: _Seen() for name in columns}
    spans, first = [s for piece in split.partitions[partition] for s in reader.spans(piece)], 0
    for table in (table for span in spans for table in reader.read(span, list(columns))):
        for name, column in columns.items():
            cells, own = decode(name, table[name]), seen[name]
            if column.is_text or column.ragged:
                rows = cells.leaves[~cells.bad][:, None]
            else:
                rows = flat_rows(cells.dense(column.shape, math.nan)).astype("float64")
            own.rows.append(rows[-first % every :: every].copy())
            if not column.is_text:
                own.sums += np.nansum(rows, axis=0, dtype="float64")
                own.counts += (~np.isnan(rows)).sum(axis=0)
        first += len(table)
    return seen


def _fill(column: Column, strategy: str, parts: list[_Seen]) -> Fill | None:
    """The fill: a value, or for rows of a fixed shape one a position. None if some has none."""
    rows = np.concatenate([each for part in parts for each in part.rows])
    if not len(rows):
        return None
    if column.is_text:
        counts = Counter(rows.ravel().tolist())
        commonest = min(counts, key=lambda text: (-counts[text], text))
        return (
            commonest.decode(errors="replace") if isinstance(commonest, bytes) else str(commonest)
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of a position that has no value
        if strategy == "mean":
            values = np.divide(sum(p.sums for p in parts), sum(p.counts for p in parts))
        elif strategy == "median":
            values = np.nanmedian(rows, axis=0)
        else:
            values = np.array([_commonest(each[~np.isnan(each)]) for each in rows.T])
    if np.isnan(values).any():
        return None
    fills = [int(value) if value.is_integer() else value for value in map(float, values)]
    return fills[0] if len(set(fills)) == 1 else tuple(fills)


def _commonest(values: Array) -> float:
    """Of equally common values, the least."""
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()]) if len(values) else math.nan
