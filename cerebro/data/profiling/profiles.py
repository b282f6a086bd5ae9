"""One pass over all rows before training, to find faults early and each column's shape."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from cerebro.data.loading.reader import ArrowReader
from cerebro.data.loading.stacking import stacked
from cerebro.data.profiling.missing import STRATEGIES, Missing
from cerebro.data.profiling.statistics import Gatherer
from cerebro.data.sources.tables import no_such_column
from cerebro.data.tensors.decoding import (
    MAX_ROW_WIDTH,
    Array,
    Cells,
    decode,
    holding,
    missing_error,
    not_a_number,
)
from cerebro.data.tensors.records import NULL, find_outline, holds_records
from cerebro.data.tensors.times import can_mix_zones, parse_times
from cerebro.data.tensors.wiring import lie_close
from cerebro.errors import DataError
from cerebro.layout import RECORDS, Column, Fill, Layout, Piece, Split, TimeKind
from cerebro.storage.open_store import OpenStore

MAX_CLASSES = 50_000

MAX_CLASS_BYTES = 1 << 20
LONGEST_CLASS = 256
_MOST_PROSE = 16 << 10  # that a layout keeps of a column, in case it names a small table's classes


@dataclass
class Tally:
    """What some rows of one column hold. `dtype` is None until a value has been seen."""

    name: str
    classes: set[Any] | None
    gatherer: Gatherer | None = None
    present: int = 0
    nbytes: int = 0
    dtype: str | None = None
    extents: tuple[tuple[int, int] | None, ...] = ()
    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    example: str | None = None
    problem: str | None = None
    time: TimeKind | None = None
    steps: int = 0
    as_time: "Tally | None" = None  # of the times that its text spells, while all of it does
    values: int = 0  # in all rows, at any depth
    outline: str | None = None
    zone: str | None = None
    period: str | None = None
    finest: float = math.inf  # the least gap between values, where those lie close together

    def add(self, column: Any) -> None:
        if self.problem:
            return
        try:
            if holds_records(column.type):
                self._absorb(self._tally_records(column))
                return
            cells, is_first = decode(self.name, column), self.dtype is None
            self._absorb(self._tally(cells, column.nbytes))
        except DataError as error:
            self.problem = str(error)
            return
        if self.gatherer:
            self.gatherer.add(self.name, column, cells)
        if cells.dtype == "str" and (is_first or self.as_time) and not cells.bad.all():
            self._add_times(parse_times(column))

    def _add_times(self, times: Any) -> None:
        if times is None:
            self.as_time = None
            return
        self.as_time = self.as_time or Tally(self.name, None)
        self.as_time.add(times)
        if self.gatherer:
            self.gatherer.measure(decode(self.name, times).leaves[:, None])

    def merge(self, other: "Tally") -> None:
        self.problem = self.problem or other.problem
        if self.as_time and other.as_time:
            self.as_time.merge(other.as_time)
        elif other.dtype:
            self.as_time = None if self.dtype else other.as_time
        try:
            self._absorb(other)
        except DataError as error:
            self.problem = self.problem or str(error)
        if self.gatherer and other.gatherer and not self.problem:
            self.gatherer.merge(other.gatherer)

    def conclude(self, rows: int) -> Column:
        """The `Column` of all `rows`, with no rule for missing values. Raises if it is unusable."""
        if self.problem:
            raise DataError(self.problem)
        shape = tuple(extent[1] if extent else 0 for extent in self.extents)
        if self.dtype is None or 0 in shape:
            raise DataError(
                f'Column "{self.name}" holds only nulls, NaNs or empty arrays, in all {rows:,} '
                "rows. Fill it, or leave it out."
            )
        ragged = tuple(
            n for n, extent in enumerate(self.extents) if extent and len(set(extent)) > 1
        )
        column = Column(self.name, self.dtype, shape, self.low, self.high, self.whole, ragged)
        column = replace(
            column, row_bytes=math.ceil(self.nbytes / rows), missing=rows - self.present
        )
        if self.as_time and self.as_time.dtype and not self.as_time.problem:
            column = replace(column, as_time=self.as_time.conclude(rows))
        steps = self.steps if 0 in ragged else None
        column = replace(column, example=self.example, time=self.time, steps=steps)
        column = replace(column, outline=self.outline, zone=self.zone, period=self.period)
        if lie_close(self.low, self.high):
            column = replace(column, finest=min(self.finest, self.high - self.low))
        return self._with_classes(column)

    def _with_classes(self, column: Column) -> Column:
        """The column with its classes, unless they are sentences that would swell the journal."""
        if self.classes is None:
            return column
        if column.is_text and 2 * len(self.classes) > self.values:
            column = replace(column, free_text=True)
            if sum(len(text) for text in self.classes if " " in text) > _MOST_PROSE:
                return column
        return replace(column, classes=tuple(sorted(self.classes)))

    def _tally_records(self, column: Any) -> "Tally":
        tally = Tally(self.name, None, None, len(column) - column.null_count, column.nbytes)
        if tally.present:
            tally.dtype, tally.low, tally.high, tally.whole = RECORDS, 0, 0, False
            tally.outline = self.outline or find_outline(column)
        return tally

    def _tally(self, cells: Cells, nbytes: int) -> "Tally":
        values = cells.leaves[~cells.bad] if cells.bad.any() else cells.leaves
        tally = Tally(self.name, set(), None, cells.rows - int(cells.missing.sum()), nbytes)
        tally.extents, tally.time, tally.values = cells.extents, cells.time, len(values)
        tally.zone, tally.period = cells.zone if len(values) else None, cells.period
        tally.steps = int(cells.axes[0].lengths.sum()) if cells.axes else 0
        if len(values) and values.dtype == object:
            tally.dtype, tally.low, tally.high, tally.whole = cells.dtype, 0, 0, False
            tally.example = self.example or not_a_number(values)
        elif len(values):
            tally.dtype, tally.low, tally.high = (
                cells.dtype,
                float(values.min()),
                float(values.max()),
            )
            if lie_close(tally.low, tally.high):
                tally.finest = float(np.diff(np.unique(values)).min())
            if self.whole and values.dtype.kind == "f":
                tally.whole = bool((values == np.rint(values)).all())
            if any(axis.places is not None for axis in cells.axes):  # sparse, with zeros unstored
                tally.low, tally.high = min(tally.low, 0), max(tally.high, 0)
        may_be_label = self.classes is not None and (
            values.dtype == object or (self.whole and tally.whole)
        )
        tally.classes = _distinct(values, cells) if may_be_label else None
        return tally

    def _absorb(self, other: "Tally") -> None:
        self.present += other.present
        self.nbytes += other.nbytes
        self.steps += other.steps
        self.values += other.values
        self.outline = self.outline or other.outline
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.whole &= other.whole
        self.example = self.example or other.example
        self.classes = _unite_classes(self.classes, other.classes)
        if self.dtype is None and not any(self.extents):
            self.dtype, self.extents = other.dtype, other.extents
        elif other.dtype is not None or any(other.extents):
            self._unite(other)
        if (
            not can_mix_zones(self.zone, other.zone)
            or len({self.period, other.period} - {None}) > 1
        ):
            raise DataError(
                f'The times in column "{self.name}" have a zone in only some rows, or are periods '
                "of different lengths. Give them all one kind."
            )
        self.time, self.period = self.time or other.time, self.period or other.period
        if self.zone in (None, "UTC") and other.zone is not None:  # UTC mixes with any
            self.zone = other.zone
        self.finest = min(self.finest, other.finest)
        if math.prod(extent[1] for extent in self.extents if extent) > MAX_ROW_WIDTH:
            raise DataError(
                f'Column "{self.name}" has rows of over {MAX_ROW_WIDTH:,} values, which is the '
                "most that Cerebro takes. Cut them, or pass indices to an Embedding."
            )

    def _unite(self, other: "Tally") -> None:
        """Widens the type and the extents to cover `other`'s too."""
        dtypes = {dtype for dtype in (self.dtype, other.dtype) if dtype}
        text = dtypes & {"str", "bytes", RECORDS}
        is_mixed = len(dtypes) > 1 and dtypes != {"str", "bytes"} and text
        unlike = is_mixed or (self.dtype and other.dtype and self.time != other.time)
        if len(self.extents) != len(other.extents) or unlike:
            kinds = [f"{t.time or t.dtype} with {len(t.extents)} axes" for t in (self, other)]
            raise DataError(
                f'Column "{self.name}" is {kinds[0]} in some files, and {kinds[1]} in others. '
                "Give it one type."
            )
        if dtypes:
            self.dtype = min(text) if text else np.result_type(*dtypes).name
        self.extents = tuple(
            (min(a[0], b[0]), max(a[1], b[1])) if a and b else a or b
            for a, b in zip(self.extents, other.extents, strict=True)
        )


def profile_partition(
    store: OpenStore,
    split: Split,
    partition: int,
    statistics: bool,
    only: Container[str] | None = None,
) -> dict[str, Tally]:
    """A tally of every column that the partition has, or of `only` these."""
    reader, tallies = ArrowReader.of(store, split), dict[str, Tally]()
    for piece in split.partitions[partition]:
        names = Counter(n for n in reader.schema(piece.file).names if only is None or n in only)
        for name, count in names.items():
            tally = tallies.setdefault(name, Tally(name, set(), Gatherer() if statistics else None))
            if count > 1:
                tally.problem = f'The table has several columns named "{name}". Rename all but one.'
        for table in stacked(_usable_blocks(reader, piece, [tallies[name] for name in names])):
            for name, column in zip(table.column_names, table.columns, strict=True):
                tallies[name].add(column)
        for name in names.keys() & reader.list_moments(piece.file):
            tallies[name].zone = tallies[name].zone or "UTC"
    return tallies


def _usable_blocks(reader: ArrowReader, piece: Piece, tallies: list[Tally]) -> Iterator[pa.Table]:
    """The piece's rows. A column is read no further once its tally has a problem."""
    for span in reader.spans(piece):
        if usable := [tally.name for tally in tallies if not tally.problem]:
            yield from reader.read(span, usable)


def conclude(
    layout: Layout,
    profiles: Iterable[dict[str, Tally]],
    missing: Missing,
    learn: Callable[[Iterable[Column]], Mapping[str, Fill]],
) -> Layout:
    """`layout` with its columns, from the profiles of its partitions, training ones first.

    `learn` gives the fills of those columns whose rule is a strategy.
    """
    totals: dict[str, Tally] = {}
    for profile in profiles:
        for name, tally in profile.items():
            if totals.setdefault(name, tally) is not tally:
                totals[name].merge(tally)
    bare, columns, unusable, statistics = {}, {}, {}, {}
    for name, total in totals.items():
        try:
            bare[name] = total.conclude(layout.train.rows + layout.val.rows)
        except DataError as error:
            unusable[name] = str(error)
    learnt = learn(bare.values())
    for name, column in bare.items():
        try:
            columns[name] = _apply_rule(column, missing, learnt)
        except DataError as error:
            unusable[name] = str(error)
            continue
        if gatherer := totals[name].gatherer:
            statistics[name] = gatherer.conclude(columns[name], layout.train.rows)
    return replace(layout, columns=columns, unusable=unusable, statistics=statistics)


def column_in(layout: Layout, name: str) -> Column:
    if name in layout.unusable:
        raise DataError(layout.unusable[name])
    if name not in layout.columns:
        raise no_such_column(name, [*layout.columns, *layout.unusable])
    return layout.columns[name]


def usable_columns(layout: Layout, names: Iterable[str], filtered: bool) -> dict[str, Column]:
    """The named columns. It refuses one whose missing values are neither dropped nor filled.

    If the rows will be `filtered` it does not, since those with missing values may never be met.
    """
    columns = {name: column_in(layout, name) for name in names}
    for name, column in columns.items():
        if column.missing and not (filtered or column.drop or column.fill is not None):
            raise missing_error(name, column.missing, layout.train.rows + layout.val.rows)
    return columns


def _apply_rule(column: Column, missing: Missing, learnt: Mapping[str, Fill]) -> Column:
    rule = missing.rule(column.name)
    if times := column.as_time:
        with suppress(DataError):  # a rule that suits only text fails once the times have a gap
            times = _apply_rule(times, missing, {})
        column = replace(column, as_time=times)
    if rule in ("error", "drop"):
        return replace(column, drop=rule == "drop")
    if rule not in STRATEGIES:
        return replace(_apply_fill(column, rule), fills_all=not missing.by_column or None)
    if column.name in learnt:
        return _apply_fill(replace(column, strategy=str(rule)), learnt[column.name])
    if column.missing and not (column.is_text and rule != "most_frequent"):
        raise DataError(
            f'missing asks for the {rule} of "{column.name}", but the training rows have no value '
            "to learn that from. Give it a value to fill with."
        )
    return column


def _widen(dtype: str, fill: float) -> str:
    """A type that takes the fill value. Floats stay the table's own, which an export asks for."""
    own = np.dtype(dtype)
    rounds = own.kind == "f" and abs(fill) <= float(np.finfo(own).max)
    return dtype if rounds else holding(own, fill).name


def _apply_fill(column: Column, fill: Fill) -> Column:
    """The column, with its type, range and classes widened to take the fill value."""
    if column.is_text:
        fill = NULL if column.dtype == RECORDS else str(fill)
    elif isinstance(fill, str):
        raise DataError(
            f'missing would fill column "{column.name}" with {fill!r}, but it holds numbers. Give '
            'it a number, "drop" or "error".'
        )
    column = replace(column, fill=fill)
    if not column.missing:
        return column
    if isinstance(fill, tuple):  # it was learnt, and so lies within the range
        dtype = _widen(column.dtype, max(fill, key=lambda each: each % 1))
        whole = column.whole and not any(each % 1 for each in fill)
        return replace(column, dtype=dtype, whole=whole, classes=column.classes if whole else None)
    if not isinstance(fill, str):
        low, high, whole = min(column.low, fill), max(column.high, fill), isinstance(fill, int)
        dtype = _widen(column.dtype, fill)
        column = replace(column, dtype=dtype, low=low, high=high, whole=column.whole and whole)
    usable = column.classes is not None and not isinstance(fill, float)
    return replace(
        column, classes=tuple(sorted({*(column.classes or ()), fill})) if usable else None
    )


def _distinct(values: Array, cells: Cells) -> set[Any] | None:
    if values.dtype != object:
        zero = {0} if any(axis.places is not None for axis in cells.axes) else set()
        return {int(value) for value in np.unique(values)[: MAX_CLASSES + 1]} | zero
    if max(map(len, values), default=0) > LONGEST_CLASS:
        return None
    try:
        return {value.decode() if cells.dtype == "bytes" else value for value in set(values)}
    except UnicodeDecodeError:
        return None


def _unite_classes(one: set[Any] | None, other: set[Any] | None) -> set[Any] | None:
    """The union of two sets of classes; None if either is, or if it would be too large."""
    if one is None or other is None:
        return None
    if other <= one:
        return one
    both = one | other
    size = sum(len(value) for value in both if isinstance(value, str))
    return both if len(both) <= MAX_CLASSES and size <= MAX_CLASS_BYTES else None
