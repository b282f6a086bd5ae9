"""One pass over all rows before training, to find faults early and each column's shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cerebro.data.decoding import decode, missing_error, ragged_error
from cerebro.data.reader import read_partition
from cerebro.errors import DataError
from cerebro.layout import Column, Split
from cerebro.storage.store import LocalStore


@dataclass
class Tally:
    """What some rows of one column hold."""

    rows: int = 0
    missing: int = 0
    column: Column | None = field(default=None)

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.missing += other.missing
        mine, theirs = self.column, other.column
        if mine is None or theirs is None:
            self.column = mine or theirs
            return
        if mine.shape != theirs.shape:
            raise ragged_error(mine.name, mine.shape, theirs.shape)
        self.column = Column(
            mine.name,
            np.result_type(mine.dtype, theirs.dtype).name,
            mine.shape,
            min(mine.low, theirs.low),
            max(mine.high, theirs.high),
            mine.whole and theirs.whole,
        )


def survey_partition(
    store: LocalStore, split: Split, partition: int, names: Sequence[str]
) -> dict[str, Tally]:
    tallies = {name: Tally() for name in names}
    for table in read_partition(store, split, partition, names):
        for name, tally in tallies.items():
            values, missing = decode(name, table[name])
            present = values[~missing] if missing.any() else values
            column = None
            if present.size:
                whole = present.dtype.kind != "f" or bool((present == np.rint(present)).all())
                low, high = float(present.min()), float(present.max())
                column = Column(name, present.dtype.name, present.shape[1:], low, high, whole)
            elif len(present):
                raise DataError(f'Column "{name}" holds empty arrays. Fill it, or leave it out.')
            tally.add(Tally(len(values), int(missing.sum()), column))
    return tallies


def conclude(surveys: Iterable[dict[str, Tally]]) -> dict[str, Column]:
    totals: dict[str, Tally] = {}
    for survey in surveys:
        for name, tally in survey.items():
            totals.setdefault(name, Tally()).add(tally)
    columns = {}
    for name, total in totals.items():
        if total.missing or total.column is None:
            raise missing_error(name, total.missing, total.rows)
        columns[name] = total.column
    return columns
