"""Rules that give each row of a prepared file its section, and the pass that makes them.

A rule is small whatever the table's size, and does not depend on how the rows lie in files.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.checks import counted
from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare.partitions import Map
from cerebro.data.prepare.shuffling import scramble
from cerebro.data.sources.hashing import column_hashes
from cerebro.data.splitting import allotting, times
from cerebro.data.splitting.splitters import (
    Holdout,
    KFold,
    Splitter,
    count_sections,
    list_split_columns,
)
from cerebro.data.tensors.decoding import Array, plain
from cerebro.errors import DataError
from cerebro.seeds import derive_seed
from cerebro.storage.open_store import OpenStore

MAX_STRATA = 10_000
GROUP_BITS = 12
"""More groups than `2**GROUP_BITS` are merged at random into that many."""
TIMES_SAMPLED = 1 << 21

_MERGED = 64 - GROUP_BITS


class Rule(Protocol):
    """Gives the sections of one file's rows. It must be shown them in order, and only once."""

    def sections(self, table: pa.Table) -> Array: ...


@dataclass(frozen=True)
class File:
    """A Parquet file of prepared rows."""

    store: OpenStore
    path: str

    def tables(self, names: Sequence[str] | None = None) -> Iterator[pa.Table]:
        folder, _, file = self.path.rpartition("/")
        reader = ArrowReader(self.store, folder, {})
        for span in reader.spans(reader.whole(file)):
            yield from reader.read(span, names or reader.schema(file).names)

    @property
    def rows(self) -> int:
        folder, _, file = self.path.rpartition("/")
        return ArrowReader(self.store, folder, {}).whole(file).stop

    def schema(self) -> pa.Schema:
        folder, _, file = self.path.rpartition("/")
        return ArrowReader(self.store, folder, {}).schema(file)


def rules_for(
    splitter: Holdout | KFold, files: list[File], seed: int, run: Map, in_order: bool
) -> list[Rule]:
    """A rule for each file. With `in_order`, the files hold the table as it was, not shuffled."""
    if splitter.time is not None:
        return [_by_time(splitter, splitter.time, files, in_order)] * len(files)
    censuses = run(partial(_census, splitter, seed), files)
    total = _Census(splitter.stratify)
    for census in censuses:
        total.add(census.counts, census.shift)
    sizes = allotting.section_sizes(splitter, total.counts.total())
    if splitter.group is None:
        _require(splitter, total.counts.total(), "row", "The table")
        if in_order and splitter.stratify is None:
            firsts = accumulate((census.counts.total() for census in censuses[:-1]), initial=0)
            return [_ByRun(np.cumsum(sizes), first) for first in firsts]
        return _by_class(splitter, sizes, total, censuses)
    groups = {group for group, _ in total.counts}
    _require(splitter, len(groups), "group", f'Column "{splitter.group}"')
    sections = allotting.sections_of_groups(total.counts, sizes, derive_seed(seed, "sections"))
    keys = sorted(sections)
    chosen = np.array([sections[key] for key in keys])
    return [_ByGroup(splitter, seed, total.shift, np.array(keys, "uint64"), chosen)] * len(files)


class _Census:
    """How many rows each pair of a group and a class has.

    Both go by their hashes, and a group's has been shifted right by `shift` bits.
    """

    def __init__(self, stratify: str | None) -> None:
        self.counts = Counter[tuple[int, int]]()
        self.shift = 0
        self._stratify = stratify

    def add(self, counts: Counter[tuple[int, int]], shift: int = 0) -> None:
        if shift > self.shift:
            self.counts, self.shift = _merge_groups(self.counts), shift
        self.counts.update(_merge_groups(counts) if shift < self.shift else counts)
        if len({group for group, _ in self.counts}) > 1 << GROUP_BITS:
            self.counts, self.shift = _merge_groups(self.counts), _MERGED
        if len({label for _, label in self.counts}) > MAX_STRATA:
            raise DataError(
                f'stratify needs classes, but "{self._stratify}" has over {MAX_STRATA:,} distinct '
                "values. Add a column that puts them in bins, and stratify by that."
            )


def _merge_groups(counts: Counter[tuple[int, int]]) -> Counter[tuple[int, int]]:
    merged = Counter[tuple[int, int]]()
    for (group, label), rows in counts.items():
        merged[group >> _MERGED, label] += rows
    return merged


def _census(splitter: Splitter, seed: int, file: File) -> _Census:
    census = _Census(splitter.stratify)
    for table in file.tables(
        list(dict.fromkeys(list_split_columns(splitter))) or file.schema().names[:1]
    ):
        groups = _groups(splitter, seed, table) >> np.uint64(census.shift)
        pairs = pa.table({"group": groups, "class": _classes(splitter, table)})
        rows = pairs.group_by(["group", "class"]).aggregate([([], "count_all")]).to_pydict()
        keys = zip(rows["group"], rows["class"], strict=True)
        census.add(Counter(dict(zip(keys, rows["count_all"], strict=True))), census.shift)
    return census


def _classes(splitter: Splitter, table: pa.Table) -> Array:
    if splitter.stratify is None:
        return np.zeros(len(table), "uint64")
    return column_hashes(table[splitter.stratify])


def _groups(splitter: Splitter, seed: int, table: pa.Table) -> Array:
    if splitter.group is None:
        return np.zeros(len(table), "uint64")
    if pc.any(pc.is_null(plain(table[splitter.group]), nan_is_null=True)).as_py():
        raise DataError(
            f'Some rows have no group in "{splitter.group}". Give them one, or leave them out.'
        )
    return scramble(column_hashes(table[splitter.group]) ^ np.uint64(derive_seed(seed, "groups")))


@dataclass
class _ByRun:
    """Cuts the table into runs of rows, which stop at `ends`. `dealt` rows have come before."""

    ends: Array
    dealt: int

    def sections(self, table: pa.Table) -> Array:
        numbers = self.dealt + np.arange(len(table))
        self.dealt += len(table)
        return np.searchsorted(self.ends, numbers, side="right")


@dataclass
class _ByClass:
    """Deals out each class's rows in turn. The arrays have an item for each of `classes`.

    Attributes:
        dealt: How many of its rows have come before.
        held_out: How many of its `counts` a `Holdout` validates on.
    """

    splitter: Holdout | KFold
    classes: Array
    counts: Array
    held_out: Array
    dealt: Array

    def sections(self, table: pa.Table) -> Array:
        own = np.searchsorted(self.classes, _classes(self.splitter, table))
        here = np.bincount(own, minlength=len(self.classes))
        ranks = np.empty(len(table), "int64")
        ranks[np.argsort(own, kind="stable")] = np.arange(len(table))
        ranks += (self.dealt - (np.cumsum(here) - here))[own]
        self.dealt = self.dealt + here
        if isinstance(self.splitter, KFold):
            return np.asarray(
                ((np.cumsum(self.counts) - self.counts)[own] + ranks) % self.splitter.k
            )
        counts, quotas = self.counts[own], self.held_out[own]
        return np.asarray((ranks + 1) * quotas // counts - ranks * quotas // counts)


def _by_class(
    splitter: Holdout | KFold, sizes: list[int], total: _Census, censuses: list[_Census]
) -> list[Rule]:
    keys = sorted(total.counts)
    classes = np.array([label for _, label in keys], "uint64")
    by_file = np.array([[census.counts[key] for key in keys] for census in censuses], "int64")
    counts = by_file.sum(axis=0)
    held_out = allotting.held_out_by_class(counts, sizes[-1])
    starts = np.cumsum(by_file, axis=0) - by_file
    return [_ByClass(splitter, classes, counts, held_out, dealt) for dealt in starts]


@dataclass(frozen=True)
class _ByGroup:
    """Looks up each row's group among the sorted `groups`, each of which has its section."""

    splitter: Splitter
    seed: int
    shift: int
    groups: Array
    chosen: Array

    def sections(self, table: pa.Table) -> Array:
        own = _groups(self.splitter, self.seed, table) >> np.uint64(self.shift)
        return np.asarray(self.chosen[np.searchsorted(self.groups, own)])


@dataclass(frozen=True)
class _ByTime:
    """Cuts the rows at `firsts`, the earliest time in each section but the first."""

    name: str
    spelling: str | None
    firsts: Array

    def sections(self, table: pa.Table) -> Array:
        own = times.as_numbers(self.name, table[self.name], self.spelling)
        return np.searchsorted(self.firsts, own, side="right")


def _by_time(splitter: Holdout | KFold, name: str, files: list[File], in_order: bool) -> _ByTime:
    """Finds the cuts in a sample: the first rows if all are shuffled, or else every so many."""
    step = -(-sum(file.rows for file in files) // TIMES_SAMPLED) if in_order else 1
    tables, rows, passed = [], 0, 0
    for table in (table for file in files for table in file.tables([name])):
        tables.append(table.take(np.arange(-passed % step, len(table), step)))
        passed += len(table)
        rows += len(tables[-1])
        if rows >= TIMES_SAMPLED:
            break
    column = pa.concat_tables(tables).slice(0, TIMES_SAMPLED)[name]
    spelling = times.detect_spelling(name, column)
    sample = times.as_numbers(name, column, spelling)
    _require(splitter, len(np.unique(sample)), "distinct time", f'Column "{name}"')
    sizes = allotting.section_sizes(splitter, len(sample))
    return _ByTime(name, spelling, allotting.first_times(sample, sizes))


def _require(splitter: Holdout | KFold, count: int, noun: str, holder: str) -> None:
    if count < (least := count_sections(splitter)):
        raise DataError(
            f"{holder} has only {counted(count, noun)}, and {splitter!r} needs at least {least}."
        )
