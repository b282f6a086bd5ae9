"""Where a search's rows lie and what its columns hold. The journal stores these."""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

T = TypeVar("T")

SplitName: TypeAlias = Literal["train", "val"]

Selection: TypeAlias = tuple[str, ...] | dict[str, tuple[str, ...]]
"""Columns, in order, or the columns of each named input or output."""

Fill: TypeAlias = float | str | tuple[float, ...]
"""What stands in for a missing value. A tuple has a number for each position in a flat row."""

TimeKind: TypeAlias = Literal["instant", "duration"]

RECORDS = "records"
"""The `dtype` of a column of structs, maps or JSON. Its arrays hold each row as JSON text."""


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of one Parquet file, which is named relative to its split."""

    file: str
    start: int
    stop: int


Partition: TypeAlias = tuple[Piece, ...]


_GRAINS = 64  # a long slice has at least so many of the stretches that it is cut between
_BATCHES_BY_PIECE = 8  # with fewer in each slice of a piece, the slices would be too uneven


@dataclass(frozen=True)
class Slicing:
    """Cuts each partition into `count` stretches of about equal length, which epochs take in turn.

    Attributes:
        by_piece: Whether to cut each piece, so that folds, which share those, share a cache too.
        whole_batches: Whether a trial's slices are cut between its batches.
        batch_size: That trial's, once it is known.
    """

    count: int
    by_piece: bool
    whole_batches: bool = True
    batch_size: int | None = None

    def slice(self, partition: Partition, epoch: int, lag: Fraction = Fraction()) -> Partition:
        """Partitions that `lag` by different parts of a batch have theirs in different epochs."""
        number, found = epoch % self.count, []
        least = _BATCHES_BY_PIECE * (self.batch_size or 0) * self.count * len(partition)
        by_piece = self.by_piece and count_rows(partition) >= least
        for pieces in [(piece,) for piece in partition] if by_piece else [partition]:
            start, stop = (self._find_cut(count_rows(pieces), n, lag) for n in (number, number + 1))
            for piece in pieces:
                length = piece.stop - piece.start
                if (first := max(start, 0)) < (last := min(stop, length)):
                    found.append(Piece(piece.file, piece.start + first, piece.start + last))
                start, stop = start - length, stop - length
        return tuple(found)

    def _find_cut(self, rows: int, number: int, lag: Fraction) -> int:
        """Counts the rows before a slice.

        Long slices are cut coarsely, so that batch sizes such as 32 and 128 can share a cache.
        """
        if self.batch_size is None or number == self.count:
            return rows * number // self.count
        grain = self.batch_size
        while 2 * grain * _GRAINS * self.count <= rows:
            grain *= 2
        return grain * math.ceil(Fraction(rows // grain * number, self.count) - lag)


def sum_over_epochs(counts: Sequence[int], epochs: range) -> int:
    """Adds up the counts of these epochs, however many, from those of each epoch of a pass."""
    first, skipped = divmod(epochs.start, len(counts))
    last, taken = divmod(max(epochs.start, epochs.stop), len(counts))
    return (last - first) * sum(counts) - sum(counts[:skipped]) + sum(counts[:taken])


def count_rows(pieces: Partition) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


@dataclass(frozen=True)
class FileVersion:
    """One version of a Parquet file. While its size and time stay, it need not be read again."""

    size: int
    ends: str  # a checksum of its first and last bytes, with its footer
    checksum: str | None  # of all its bytes; None until they have been read
    modified: float = field(default=0.0, compare=False)


@dataclass(frozen=True)
class Split:
    """The training or the validation rows. `digest` is of the ends of their files.

    `keys` are the columns that lie in the names of Hive-style folders, with their Arrow types.
    `row_groups` has the number of rows in each group of each file.
    """

    folder: str
    digest: str
    partitions: tuple[Partition, ...]
    keys: dict[str, str] = field(default_factory=dict)
    files: dict[str, FileVersion] | None = None
    slicing: Slicing | None = None  # follows from the search's settings, and is never stored
    row_groups: dict[str, tuple[int, ...]] | None = None

    def in_batches(self, size: int) -> "Split":
        """The split whose slices are cut between batches of this size, and so add no short one.

        They stay as they are if some epoch would then have no rows.
        """
        if self.slicing is None or not self.slicing.whole_batches:
            return self
        cut = replace(self, slicing=replace(self.slicing, batch_size=size))
        is_long = self.rows_in(0) >= size * self.slicing.count
        return cut if is_long or all(epoch.rows for epoch in cut.epochs) else self

    def in_epoch(self, epoch: int) -> "Split":
        """The rows that this epoch covers."""
        if self.slicing is None:
            return self
        partitions = tuple(self.slice(number, epoch) for number in range(len(self.partitions)))
        return replace(self, partitions=partitions, slicing=None)

    def slice(self, partition: int, epoch: int) -> Partition:
        """The rows of one partition that this epoch covers."""
        pieces, lag = self.partitions[partition], Fraction(partition, len(self.partitions))
        return self.slicing.slice(pieces, epoch, lag) if self.slicing else pieces

    def rows_in(self, partition: int) -> int:
        return count_rows(self.partitions[partition])

    @property
    def rows(self) -> int:
        return sum(map(self.rows_in, range(len(self.partitions))))

    @property
    def rows_by_file(self) -> dict[str, int]:
        rows: dict[str, int] = {}
        for piece in (piece for partition in self.partitions for piece in partition):
            rows[piece.file] = rows.get(piece.file, 0) + piece.stop - piece.start
        return rows

    @property
    def epochs(self) -> "list[Split]":
        """The rows of each epoch of a pass."""
        return [
            self.in_epoch(number) for number in range(self.slicing.count if self.slicing else 1)
        ]

    def batches(self, size: int) -> int:
        """How many its rows take. Each partition may end in a short one."""
        return sum(-(-self.rows_in(number) // size) for number in range(len(self.partitions)))


@dataclass(frozen=True)
class Column:
    """One column over all rows. Its range and its classes include the fill value, if it is used."""

    name: str
    dtype: str  # NumPy's name, or "str", "bytes" or `RECORDS`
    shape: tuple[int, ...]  # a row's; the longest along each `ragged` axis
    low: float
    high: float
    whole: bool
    ragged: tuple[int, ...] = ()
    row_bytes: int = 8
    missing: int = 0  # rows with a null, a NaN or an infinity
    drop: bool = False  # such rows
    fill: Fill | None = None
    classes: tuple[Any, ...] | None = None  # its distinct values in order, if it may be a label
    example: str | None = None  # of text that is not a number
    strategy: str | None = None  # by which `fill` was learnt from the training rows
    time: TimeKind | None = None  # if it holds dates or times, which become days
    as_time: "Column | None" = None  # of text in ISO 8601: the times that it spells
    steps: int | None = None  # the sum of its rows' lengths, if they differ
    free_text: bool | None = None  # its texts seldom repeat: most are distinct
    outline: str | None = None  # of records: a blank one, to stand in for a label
    zone: str | None = None  # of instants; empty if they have none
    period: str | None = None  # the frequency of pandas's periods
    finest: float | None = None  # the least gap between values, if they lie very close together
    fills_all: bool | None = None  # its `fill` is the search's number for all columns
    encoding: "Encoding | None" = None  # if it describes the codes or scores of another column

    @property
    def raw(self) -> "Column":
        """The column as a table has it."""
        return self.encoding.source if self.encoding else self

    @property
    def is_text(self) -> bool:
        return self.dtype in ("str", "bytes", RECORDS)

    def pairs_with(self, other: "Column") -> bool:
        """Whether both are ragged, and their rows seem to have the same lengths, as words and tags.

        Missing rows leave only the longest row to go by.
        """
        if not (0 in self.ragged and 0 in other.ragged and self.shape[0] == other.shape[0]):
            return False
        return self.steps == other.steps or bool(self.missing or other.missing)


@dataclass(frozen=True)
class Encoding:
    """How a table's column becomes codes or standard scores, as learnt from the training rows.

    A value's code is its place in the `vocabulary`, from 1. Means and deviations are flat.
    """

    source: Column
    vocabulary: tuple[Any, ...] | None = None
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] | None = None

    @cached_property
    def key(self) -> str:
        """A short text that is equal for encodings that give equal values."""
        learnt = self.vocabulary, self.mean, self.deviation
        return hashlib.sha256(repr(learnt).encode()).hexdigest()


@dataclass(frozen=True)
class Statistics:
    """What `summary` tells of one column's training rows. Means and variances are flat.

    `is_partial` says that some of its values found no room in the vocabulary.
    """

    mean: tuple[float, ...] | None = None
    variance: tuple[float, ...] | None = None
    vocabulary: tuple[Any, ...] | None = None
    counts: tuple[int, ...] | None = None
    words: tuple[str, ...] | None = None
    is_partial: bool | None = None


@dataclass(frozen=True)
class Fold:
    """One fold's rows, and what was learnt from those that it trains on.

    `columns` are only those that differ from the search's.
    """

    train: tuple[Partition, ...]
    val: tuple[Partition, ...]
    columns: dict[str, Column]
    statistics: dict[str, Statistics]


@dataclass(frozen=True)
class Profiles:
    """What a `Layout` says of some of its columns, and what each of its folds says of them."""

    columns: dict[str, Column]
    statistics: dict[str, Statistics]
    folds: tuple["Profiles", ...] = ()


@dataclass(frozen=True)
class SplitColumns:
    """The column that marks the validation rows, or that has each row's group or time."""

    marker: str | None = None
    group: str | None = None
    time: str | None = None


@dataclass(frozen=True)
class Indexing:
    """How data sets that are read by index are divided, whatever their lengths.

    Attributes:
        fraction: The share of a lone data set to validate on, unless it has `folds`.
        own: Whether each trial has its Trainer's data sets. Only its own layout then counts rows.
        insists: Whether the user has set the search's `validation`.
    """

    partitions: int
    fraction: float | None
    folds: int | None
    own: bool
    insists: bool


@dataclass(frozen=True)
class Layout:
    """The prepared data's files, partitions and columns.

    `unusable` says, of each column that no model can take, why not. With `folds`, `train` has all
    rows, and a model's own are those of `of_fold`.

    `withheld` names the table's columns that it says nothing of, so that the journal holds no value
    of a column that no trial uses. With `indexing` it is of data sets, and has no files or columns.
    """

    train: Split
    val: Split
    features: Selection
    labels: Selection
    columns: dict[str, Column]
    unusable: dict[str, str] = field(default_factory=dict)
    statistics: dict[str, Statistics] = field(default_factory=dict)
    folds: tuple[Fold, ...] | None = None
    withheld: tuple[str, ...] = ()
    split_by: SplitColumns = SplitColumns()
    indexing: Indexing | None = None

    @property
    def rows(self) -> int:
        return self.train.rows + (0 if self.folds else self.val.rows)

    def of_fold(self, number: int | None) -> "Layout":
        """The layout that one fold's model sees. Without folds, `number` is None."""
        if number is None or self.folds is None:
            return self
        fold = self.folds[number]
        train = replace(self.train, partitions=fold.train)
        val = replace(self.train, partitions=fold.val, slicing=None)
        columns = self.columns | fold.columns
        return replace(
            self, train=train, val=val, columns=columns, statistics=fold.statistics, folds=None
        )

    def keeping(self, names: Collection[str]) -> "Layout":
        """The layout that describes only these columns, and withholds the others."""
        kept = set(names)
        folds = self.folds and tuple(
            replace(f, columns=_among(f.columns, kept), statistics=_among(f.statistics, kept))
            for f in self.folds
        )
        present = [*self.columns, *self.unusable, *self.withheld]
        return replace(
            self,
            columns=_among(self.columns, kept),
            unusable=_among(self.unusable, kept),
            statistics=_among(self.statistics, kept),
            folds=folds,
            withheld=tuple(name for name in present if name not in kept),
        )

    @property
    def other_columns(self) -> list[str]:
        """In a journal's layout, those that trials have used beside the search's own."""
        own = set(column_names(self.features, self.labels))
        return [name for name in self.columns if name not in own]

    @property
    def profiles(self) -> Profiles:
        folds = tuple(Profiles(fold.columns, fold.statistics) for fold in self.folds or ())
        return Profiles(self.columns, self.statistics, folds)

    def describing(self, added: Profiles) -> "Layout":
        """The layout that describes these columns too."""
        folds = self.folds and tuple(
            replace(f, columns=f.columns | own.columns, statistics=f.statistics | own.statistics)
            for f, own in zip(self.folds, added.folds, strict=True)
        )
        withheld = tuple(n for n in self.withheld if n not in added.columns)
        columns, statistics = self.columns | added.columns, self.statistics | added.statistics
        return replace(self, columns=columns, statistics=statistics, folds=folds, withheld=withheld)

    def sliced(self, epochs_per_pass: int, whole_batches: bool = True) -> "Layout":
        """The layout in which each pass over the training rows takes so many epochs."""
        if epochs_per_pass == 1:
            return self
        slicing = Slicing(epochs_per_pass, self.folds is not None, whole_batches)
        return replace(self, train=replace(self.train, slicing=slicing))

    def split(self, name: SplitName) -> Split:
        return self.train if name == "train" else self.val


def column_names(*selections: Selection) -> list[str]:
    """Each selected column once, in order."""
    names: list[str] = []
    for selection in selections:
        for group in selection.values() if isinstance(selection, dict) else [selection]:
            names.extend(group)
    return list(dict.fromkeys(names))


def _among(by_name: dict[str, T], names: set[str]) -> dict[str, T]:
    return {name: value for name, value in by_name.items() if name in names}
