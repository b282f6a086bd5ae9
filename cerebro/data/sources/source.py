"""A user's table, as something to split and shuffle into Parquet."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from cerebro.errors import DataError
from cerebro.layout import FileVersion

AS_WRITTEN = "\0"


@dataclass(frozen=True)
class PrepareOptions:
    """How to split and shuffle a table.

    `validation` is a fraction, or the name of a column. With None, no rows are set aside.
    `row_groups` fixes, for a file's path, how many rows each of its groups gets.
    """

    validation: float | str | None
    seed: int
    partitions: int
    row_group_bytes: int = 8 << 20
    row_groups: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to take from a table. With `everything`, also all others that can be stored.

    Where a cluster splits rows by their values, it goes by the `deciding` columns, if any. Those
    are a search's own. One that is `optional` is required if the table has it.

    With `in_order`, the rows are not shuffled, their order counts in the digests, and a fraction
    for validation is the table's end.

    A request that `carries` the other columns hands them back to the user, so none may change or
    be left out. A CSV file's come as "values" where those print as they were written, or all as
    "text". With "text", each required column has such a copy too, named with `AS_WRITTEN`.

    `texts` were text in the training table. CSV and folders' names state no types, so there they
    stay text, however much they look like numbers or dates.
    """

    required: tuple[str, ...]
    everything: bool
    deciding: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    in_order: bool = False
    carries: Literal["values", "text"] | None = None
    texts: frozenset[str] = frozenset()

    def requires(self, name: str) -> bool:
        return name in self._named

    def spares(self, name: str) -> bool:
        """Whether a column that cannot be prepared is left out, since a search may not need it."""
        return bool(self.deciding) and not self.requires(name)

    @cached_property
    def _named(self) -> frozenset[str]:
        return frozenset(self.required + self.optional)


class Digests(NamedTuple):
    """Two digests of a table: of the columns that are required, and of all that are taken.

    Each changes when rows do. `versions` are those of the Delta tables that they were taken of.
    """

    own: str
    whole: str
    versions: tuple[int, ...] = ()


class Source(ABC):
    """A user's table, opened to be prepared: in this process, or on a cluster."""

    @cached_property
    def digests(self) -> Digests:
        return self._digests()

    @abstractmethod
    def _digests(self) -> Digests: ...

    @abstractmethod
    def write(
        self, options: PrepareOptions, train_folder: str, val_folder: str
    ) -> dict[str, FileVersion]:
        """Write one Parquet file a partition, with `even_cuts` rows, under `part_name`s.

        Returns each by its path. Raises `table_changed` if the rows are not those of `digests`.
        """

    def find_texts(self) -> frozenset[str]:
        """Finds the columns of text that spells no times. A cluster's table tells of none."""
        return frozenset()

    def close(self) -> None:  # noqa: B027
        """Release whatever was cached or set aside for it."""


class AtVersion(Source):
    """One version of a Delta table. Its number counts in the digests, beside its rows."""

    def __init__(self, rows: Source, version: int) -> None:
        self._rows = rows
        self._version = version

    def _digests(self) -> Digests:
        own, whole, _ = self._rows.digests
        return Digests(short_digest(own, self._version), whole, (self._version,))

    def write(
        self, options: PrepareOptions, train_folder: str, val_folder: str
    ) -> dict[str, FileVersion]:
        return self._rows.write(options, train_folder, val_folder)

    def find_texts(self) -> frozenset[str]:
        return self._rows.find_texts()

    def close(self) -> None:
        self._rows.close()


def part_name(partition: int, section: int | None = None) -> str:
    return f"part-{partition:05d}{'' if section is None else f'-{section}'}.parquet"


def parse_section(file: str) -> int:
    return int(file.removesuffix(".parquet").rpartition("-")[2])


def is_part_name(file: str) -> bool:
    return bool(re.fullmatch(r"part-\d{5,}(-\d+)?\.parquet", file))


def short_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def require_rows(rows: int) -> None:
    if rows < 2:
        raise DataError(
            f"The table {'has only 1 row' if rows else 'is empty'}; a search needs at least one "
            "row to train on and one to validate on. Check the filter or path that made it. A "
            "stream, such as a RecordBatchReader, can be read only once."
        )


def table_changed() -> DataError:
    return DataError("The table changed while it was being prepared. Run again when it is whole.")


def validation_rows(rows: int, fraction: float | None) -> int:
    """How many rows a fraction stands for, with at least one left on each side."""
    return 0 if fraction is None else min(max(round(rows * fraction), 1), rows - 1)


def count_marked_rows(name: str, rows: int, counts: Iterable[tuple[int, int]]) -> int:
    """How many a validation column marks, from its ones and zeros in each part of the table."""
    ones, zeros = map(sum, zip(*counts, strict=True))
    if ones + zeros < rows:
        raise DataError(
            f'The validation column "{name}" must be true or 1 for validation rows and false or 0 '
            f"for the rest, but {rows - ones - zeros:,} of {rows:,} rows hold something else."
        )
    if not ones or not zeros:
        raise DataError(
            f'The validation column "{name}" marks {ones:,} of {rows:,} rows, which leaves no '
            f"{'training' if ones else 'validation'} rows. Mark some rows, but not all."
        )
    return int(ones)
