"""Preparing a table in this process, in bounded memory."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from cerebro.data.loading.stacking import join_stack, locate_blocks, stacks
from cerebro.data.prepare.buckets import (
    POSITION,
    Buckets,
    count_flags,
    place_in_order,
    read_flags,
    write_buckets,
)
from cerebro.data.prepare.shuffling import shuffle_positions
from cerebro.data.prepare.spill import Spill
from cerebro.data.prepare.writing import gather_tables
from cerebro.data.sources import source
from cerebro.data.sources.drift import conform
from cerebro.data.sources.hashing import column_hashes
from cerebro.data.sources.opening import Measures, Rows, measure
from cerebro.data.tensors.decoding import decode, plain, plain_numbers
from cerebro.data.tensors.times import parse_times
from cerebro.errors import DataError
from cerebro.layout import FileVersion
from cerebro.seeds import derive_seed
from cerebro.storage.open_store import OpenStore

BUCKET_BYTES = 16 << 20


class ArrowSource(source.Source):
    """A table that this process reads. Each row is given a position, and spilled to its bucket."""

    def __init__(self, store: OpenStore, rows: Rows, request: source.ColumnRequest) -> None:
        self._store = store
        self._request = request
        self._rows = rows

    def _digests(self) -> source.Digests:
        """Reads every row.

        A column's own digest is of its rows' hashes, so other columns cannot sway it.
        """
        whole, count = hashlib.sha256(), 0
        own: dict[str, Any] = defaultdict(hashlib.sha256)
        kinds: dict[str, set[str]] = defaultdict(set)
        for stack in stacks(self._rows.tables()):
            table = join_stack(stack)
            count += len(table)
            _add_to_digest(whole, stack)
            for name in filter(self._request.requires, table.column_names):
                own[name].update(column_hashes(table[name]).tobytes())
                kinds[name].add(_kind(table[name].type))
        source.require_rows(count)
        columns = [(name, sorted(kinds[name]), own[name].hexdigest()) for name in sorted(own)]
        return source.Digests(source.short_digest(columns), whole.hexdigest()[:16])

    def write(
        self, options: source.PrepareOptions, train_folder: str, val_folder: str
    ) -> dict[str, FileVersion]:
        measures, val_rows = self._measures, self._validation_rows(options.validation)
        size = self._bucket_bytes
        buckets = Buckets(options, measures, val_rows, train_folder, val_folder, size)
        written = {}
        with self._store.scratch_file() as scratch:
            spill = Spill(scratch)
            for table in gather_tables(self._with_positions(options, val_rows), size):
                for edge, scrap in buckets.cut(table):
                    spill.add(edge, scrap)
            for path, edges in buckets.files.items():
                tables = (pa.concat_tables(spill.tables(edge)) for edge in edges)
                written[path] = write_buckets(self._store, path, tables, options)
        return written

    def find_texts(self) -> frozenset[str]:
        first = next(self._rows.tables())
        columns = zip(first.column_names, first.columns, strict=True)
        texts = ((n, c) for n, c in columns if plain(c[:1]).type in ("string", "large_string"))
        return frozenset(name for name, column in texts if parse_times(column) is None)

    def close(self) -> None:
        self._rows.close()

    @cached_property
    def _measures(self) -> Measures:
        measures = measure(self._rows, self._request)
        source.require_rows(measures.rows)
        return measures

    @property
    def _bucket_bytes(self) -> int:
        """A size at which what each part of the table sends to each bucket stays above 64 KiB."""
        return max(BUCKET_BYTES, math.isqrt(self._measures.nbytes << 16))

    def _validation_rows(self, validation: float | str | None) -> int:
        rows = self._measures.rows
        if not isinstance(validation, str):
            return source.validation_rows(rows, validation)
        counts = (count_flags(table, validation) for table in self._rows.tables())
        return source.count_marked_rows(validation, rows, counts)

    def _with_positions(self, options: source.PrepareOptions, val_rows: int) -> Iterator[pa.Table]:
        """The tables, with each row's position. The first `val_rows` are for validation."""
        (rows, _, schema), seed = self._measures, derive_seed(options.seed, "split")
        flag = options.validation if isinstance(options.validation, str) else None
        sides = (
            {True: (0, val_rows), False: (val_rows, rows - val_rows)}
            if flag
            else {False: (0, rows)}
        )
        seen = {True: 0, False: 0}
        for table in self._read_in_order():
            positions = place_in_order(table, (seen[True], seen[False]), flag, val_rows, rows)
            marked = read_flags(table, flag) == 1 if flag else np.zeros(len(table), bool)
            for side, (first, count) in sides.items():
                numbers = seen[side] + np.arange((marked == side).sum())
                seen[side] += len(numbers)
                if seen[side] > count:
                    raise source.table_changed()
                if not self._request.in_order:
                    positions[marked == side] = first + shuffle_positions(numbers, count, seed)
            yield conform(table, schema).append_column(POSITION, pa.array(positions))
        if sum(seen.values()) != rows:
            raise source.table_changed()

    def _read_in_order(self) -> Iterator[pa.Table]:
        """The tables. If a digest has been taken they must still match it, since it names them."""
        if "digests" not in vars(self):
            yield from self._rows.tables()
            return
        whole = hashlib.sha256()
        for stack in stacks(self._rows.tables()):
            _add_to_digest(whole, stack)
            yield from stack
        if whole.hexdigest()[:16] != self.digests.whole:
            raise source.table_changed()


def _add_to_digest(digest: Any, stack: list[pa.Table]) -> None:
    """Adds each column of each block in turn. Plain numbers are converted once for all blocks."""
    table = join_stack(stack)
    names, numbers = table.column_names, list(map(plain_numbers, table.columns))
    kinds = [None if values is None else values.dtype.name.encode() for values in numbers]
    for block, rows in zip(stack, locate_blocks(stack), strict=True):
        none_bad = bytes(len(block))
        for name, values, kind in zip(names, numbers, kinds, strict=True):
            digest.update(name.encode())
            if values is not None and kind:
                digest.update(values[rows].tobytes() + kind + none_bad)  # as `_content` would give
                continue
            for part in _content(name, block[name]):
                digest.update(part)


def _kind(arrow_type: pa.DataType) -> str:
    """The type of its values, whichever of Arrow's layouts holds them."""
    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
    return str(arrow_type).removeprefix("large_").removesuffix("_view")


def _print(column: pa.Array) -> bytes:
    try:
        return repr(column.to_pylist()).encode()
    except (OverflowError, ValueError):  # Python cannot hold a value, so no model can take it
        return str(column.type).encode()


def _content(name: str, column: Any) -> Iterator[bytes]:
    """What the column holds, whatever Arrow's buffers happen to hold beside it."""
    try:
        cells = decode(name, column)
    except DataError:
        column = plain(column)
        if pa.types.is_temporal(column.type) and column.type.bit_width <= 64:
            yield from _content(f"{name} {column.type}", column.view(f"int{column.type.bit_width}"))
        else:
            yield _print(column)
        return
    present = cells.leaves[~cells.bad]
    yield repr(present.tolist()).encode() if present.dtype == object else present.tobytes()
    yield cells.dtype.encode() + cells.bad.tobytes()
    for axis in cells.axes:
        for part in (axis.lengths, axis.counts, axis.nulls, axis.places):
            yield b"" if part is None else part.astype("int64").tobytes()
