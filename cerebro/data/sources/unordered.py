"""Tables whose rows have no order of their own, such as Delta's and Dask's.

Their rows are numbered in the order of their hashes. So the digests, and the split and the shuffle
that go by those numbers, do not depend on how the table lies in files or partitions.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cerebro.data.prepare.buckets import group_rows
from cerebro.data.prepare.shuffling import scramble
from cerebro.data.prepare.spill import Spill
from cerebro.data.prepare.writing import gather_tables
from cerebro.data.sources.arrow import ArrowSource
from cerebro.data.sources.hashing import column_hashes, combine_hashes
from cerebro.data.sources.opening import Rows
from cerebro.data.sources.source import ColumnRequest, Digests, short_digest
from cerebro.data.sources.tables import blocks
from cerebro.data.tensors.decoding import Array, plain
from cerebro.storage.open_store import OpenStore

DECIDING, CONTENT, REQUIRED = HASHES = [
    "cerebro_deciding_",
    "cerebro_content_",
    "cerebro_required_",
]
"""The columns that `add_hashes` adds: of the deciding columns, of all, and of the required ones."""

_SAMPLES_IN_A_RANGE = 16


class HashSums(NamedTuple):
    """The count of some rows, and the sums of their hashes over all and over required columns."""

    rows: int
    content: int
    required: int
    first: int | None  # the first row's number in the table, if the rows' order counts


class UnorderedSource(ArrowSource):
    """An unordered table that this process reads. It is sorted by hashes, and then shuffled."""

    def __init__(self, store: OpenStore, rows: Rows, request: ColumnRequest) -> None:
        super().__init__(store, rows, request)
        self._ranges = Spill(store.scratch_file())

    def close(self) -> None:
        self._ranges.close()
        super().close()

    def _digests(self) -> Digests:
        """Hashes the rows, and sets each aside in its range of hashes for `_read_in_order`."""
        sums, first, in_order = [], 0, self._request.in_order
        edges = None if in_order else self._sample_edges()
        for table in gather_tables(self._rows.tables(), self._bucket_bytes):
            hashed = add_hashes(table, self._request)
            sums.append(sum_hashes(hashed, first if in_order else None))
            first += len(table)
            if edges is not None:
                for number, part in group_rows(hashed, np.searchsorted(edges, _sort_keys(hashed))):
                    self._ranges.add(number, part)
        return digest_sums(self._measures.schema, self._request, sums)

    def _sample_edges(self) -> Array:
        """Keys that cut the table into ranges which each fit in memory."""
        rows, nbytes, _ = self._measures
        step = max(1, rows * self._bucket_bytes // nbytes // _SAMPLES_IN_A_RANGE)
        tables = gather_tables(self._rows.tables(), self._bucket_bytes)
        samples = (table.take(np.arange(0, len(table), step)) for table in tables)
        keys = np.concatenate([_sort_keys(add_hashes(table, self._request)) for table in samples])
        return np.sort(keys)[_SAMPLES_IN_A_RANGE::_SAMPLES_IN_A_RANGE]

    def _read_in_order(self) -> Iterator[pa.Table]:
        if self._request.in_order:
            yield from self._rows.tables()
            return
        _ = self.digests  # which fills the ranges
        for number in self._ranges.numbers:
            hashed = pa.concat_tables(self._ranges.tables(number))
            yield from blocks(hashed.drop_columns(HASHES).take(order_by_hashes(hashed)))


def decode_dictionaries(table: pa.Table) -> pa.Table:
    """The table with plain values for categories, since its parts may each list other ones."""
    columns = [plain(c) if pa.types.is_dictionary(c.type) else c for c in table.columns]
    return pa.table(columns, table.column_names)


def add_hashes(table: pa.Table, request: ColumnRequest) -> pa.Table:
    hashes = {name: column_hashes(table[name]) for name in sorted(table.column_names)}
    wanted = set(request.deciding)
    deciding = [each for name, each in hashes.items() if name in wanted] or hashes.values()
    required = [each for name, each in hashes.items() if request.requires(name)]
    for name, columns in zip(HASHES, (deciding, hashes.values(), required), strict=True):
        table = table.append_column(name, pa.array(combine_hashes(len(table), columns)))
    return table


def order_by_hashes(hashed: pa.Table) -> Array:
    return np.lexsort((hashed[CONTENT].to_numpy(), hashed[DECIDING].to_numpy()))


def sum_hashes(hashed: pa.Table, first: int | None) -> HashSums:
    hashes = [hashed[name].to_numpy() for name in (CONTENT, REQUIRED)]
    if first is not None:
        hashes = [scramble(each ^ scramble(first + np.arange(len(hashed)))) for each in hashes]
    return HashSums(len(hashed), int(hashes[0].sum()), int(hashes[1].sum()), first)


def digest_sums(schema: pa.Schema, request: ColumnRequest, sums: Iterable[HashSums]) -> Digests:
    rows, content, required = (
        sum(each) % 2**64 for each in zip(*(s[:3] for s in sums), strict=True)
    )
    fields = sorted((field.name, str(field.type)) for field in schema)
    required_fields = [field for field in fields if request.requires(field[0])]
    return Digests(
        short_digest(required_fields, rows, required), short_digest(fields, rows, content)
    )


def _sort_keys(hashed: pa.Table) -> Array:
    """Packs each row's two hashes in 16 bytes, which compare as `order_by_hashes` sorts."""
    pairs = np.column_stack([hashed[DECIDING].to_numpy(), hashed[CONTENT].to_numpy()])
    return pairs.astype(">u8").view("S16").ravel()
