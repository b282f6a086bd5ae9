"""Where a search's rows lie and what its columns hold. The journal stores these."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

SplitName: TypeAlias = Literal["train", "val"]

Selection: TypeAlias = tuple[str, ...] | dict[str, tuple[str, ...]]
"""Columns, in order, or the columns of each named input or output."""


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of one Parquet file, which is named relative to its split."""

    file: str
    start: int
    stop: int


Partition: TypeAlias = tuple[Piece, ...]


@dataclass(frozen=True)
class Split:
    """The training or the validation rows. `digest` changes when the files do."""

    folder: str
    digest: str
    partitions: tuple[Partition, ...]

    def rows_in(self, partition: int) -> int:
        return sum(piece.stop - piece.start for piece in self.partitions[partition])

    @property
    def rows(self) -> int:
        return sum(map(self.rows_in, range(len(self.partitions))))


@dataclass(frozen=True)
class Column:
    """One column over all rows: a row's shape, a NumPy dtype, and the range of the values."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    low: float
    high: float
    whole: bool


@dataclass(frozen=True)
class Layout:
    train: Split
    val: Split
    features: Selection
    labels: Selection
    columns: dict[str, Column]

    def split(self, name: SplitName) -> Split:
        return self.train if name == "train" else self.val


def column_names(*selections: Selection) -> list[str]:
    """Each selected column once, in order."""
    names: list[str] = []
    for selection in selections:
        for group in selection.values() if isinstance(selection, dict) else [selection]:
            names.extend(group)
    return list(dict.fromkeys(names))
