"""Finding the rows that are alike, and must be resampled together: groups, and blocks of time."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.data.sources.hashing import column_hashes
from cerebro.data.splitting import times
from cerebro.data.tensors.decoding import Array, plain
from cerebro.errors import DataError
from cerebro.scheduling.state import SearchState

_FEWEST_BLOCKS, _MOST_BLOCKS = 5, 20


@dataclass(frozen=True)
class Dependence:
    """What makes a search's rows alike.

    Attributes:
        kind: "group", "time", or "order" for a series that has no column of times.
        column: The one that has each row's group or time.
        spelling: The format of times that are text, if other rows have shown it.
    """

    kind: str
    column: str | None = None
    spelling: str | None = None

    @classmethod
    def of(cls, state: SearchState) -> "Dependence | None":
        """None if the search takes its rows as independent."""
        named = vars(state.layout.split_by)
        for kind in ("group", "time"):
            if named.get(kind) is not None:
                return cls(kind, named[kind])
        return cls("order") if state.settings.in_order else None

    def learn_spelling(self, tables: Iterable[pa.Table]) -> "Dependence":
        """The same, knowing the format of these rows' times. Fewer rows may leave that in doubt."""
        if self.kind != "time":
            return self
        return replace(self, spelling=times.detect_spelling(str(self.column), self._read(tables)))

    def number_units(self, tables: Iterable[pa.Table], kept: Array) -> Array:
        """The unit of each of the `kept` rows of these tables, numbered from 0."""
        if self.column is None:
            return cut_into_blocks(kept)
        values = self._read(tables).take(kept)
        if self.kind == "time":
            spelling = self.spelling or times.detect_spelling(self.column, values)
            return cut_into_blocks(times.as_numbers(self.column, values, spelling))
        if pc.any(pc.is_null(plain(values), nan_is_null=True)).as_py():
            raise DataError(
                f'Some rows have no group in "{self.column}". Give them one, or leave them out.'
            )
        return np.unique(column_hashes(values), return_inverse=True)[1]

    def _read(self, tables: Iterable[pa.Table]) -> pa.ChunkedArray:
        return pa.concat_tables(table.select([self.column]) for table in tables)[0]


def cut_into_blocks(moments: Array) -> Array:
    """Each row's block of time, numbered from 0. Rows of one moment share a block.

    The blocks are few, so that they are long beside the time for which errors stay alike.
    """
    distinct, which, rows = np.unique(moments, return_inverse=True, return_counts=True)
    count = min(max(round(len(distinct) ** (1 / 3)), _FEWEST_BLOCKS), _MOST_BLOCKS)
    blocks = (np.cumsum(rows) - rows / 2) * count // len(moments)
    return np.asarray(np.unique(blocks, return_inverse=True)[1][which])
