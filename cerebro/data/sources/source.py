"""A user's table, as something to split and shuffle into Parquet."""

import hashlib
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cerebro.errors import ConfigError, DataError
from cerebro.layout import FileVersion


@dataclass(frozen=True)
class PrepareOptions:
    """How to split and shuffle a table. `validation` is a fraction, or the name of a column."""

    validation: float | str
    seed: int
    partitions: int
    row_group_bytes: int = 8 << 20
    page_checksums: bool = True  # False gives the bytes of format 1


@dataclass(frozen=True)
class ColumnRequest:
    """The columns to take from a table. With `everything`, also all others that can be stored.

    Where a cluster splits rows by their values, it goes by the `deciding` columns, if any. Those
    are a search's own. One that is `optional` is required if the table has it.
    """

    required: tuple[str, ...]
    everything: bool
    deciding: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()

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

    Each changes when rows do.
    """

    own: str
    whole: str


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

    def close(self) -> None:  # noqa: B027
        """Release whatever was cached or set aside for it."""


def part_name(partition: int) -> str:
    return f"part-{partition:05d}.parquet"


def is_part_name(file: str) -> bool:
    return bool(re.fullmatch(r"part-\d{5,}\.parquet", file))


def short_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def check_validation(validation: Any) -> float | str:
    if isinstance(validation, str):
        return validation
    if not isinstance(validation, numbers.Real) or not 0 < float(validation) < 1:
        got = (
            f"a {type(validation).__name__}" if hasattr(validation, "columns") else repr(validation)
        )
        raise ConfigError(
            "validation must be a fraction above 0 and below 1, or the name of a boolean or 0/1 "
            f"column; got {got}. Trials are compared on the validation rows."
        )
    return float(validation)


def require_rows(rows: int) -> None:
    if rows < 2:
        raise DataError(
            f"The table {'has only 1 row' if rows else 'is empty'}; a search needs at least one "
            "row to train on and one to validate on. Check the filter or path that made it."
        )


def table_changed() -> DataError:
    return DataError("The table changed while it was being prepared. Run again when it is whole.")


def validation_rows(rows: int, fraction: float) -> int:
    """How many rows a fraction stands for, with at least one left on each side."""
    return min(max(round(rows * fraction), 1), rows - 1)


def marked_rows(name: str, rows: int, counts: Iterable[tuple[int, int]]) -> int:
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
