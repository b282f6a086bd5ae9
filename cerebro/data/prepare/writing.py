"""Writing a stream of tables to a store as one Parquet file."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.data.loading.reader import HAS_PAGE_CHECKSUMS
from cerebro.data.prepare.versions import read_version
from cerebro.data.profiling.stored import note_profile
from cerebro.data.sources.source import PrepareOptions
from cerebro.layout import FileVersion
from cerebro.storage.open_store import OpenStore


def write_parquet(
    store: OpenStore, path: str, tables: Iterator[pa.Table], options: PrepareOptions
) -> FileVersion:
    """Writes the file, staging it on this machine so that a failed upload can be tried again."""
    sizes = options.row_groups.get(path)
    if sizes:
        tables = _cut_into(sizes, tables)
    first = next(tables)
    checksums = {"write_page_checksum": True} if HAS_PAGE_CHECKSUMS else {}
    with store.scratch_file() as file:
        with pq.ParquetWriter(file, first.schema, **checksums) as writer:
            for table in chain([first], tables):
                groups = 1 if sizes else max(1, round(table.nbytes / options.row_group_bytes))
                writer.write_table(table, row_group_size=max(1, -(-len(table) // groups)))
        store.write(path, file)
        size = file.seek(0, os.SEEK_END)
        version = read_version(lambda offset, length: os.pread(file.fileno(), length, offset), size)
        note_profile(store, file, version)
        return version


def gather_tables(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """The tables, joined into ones of at least `size` bytes, but for the last."""
    pending, nbytes = [], 0
    for table in tables:
        pending.append(table)
        nbytes += table.nbytes
        if nbytes >= size:
            yield pa.concat_tables(pending)
            pending, nbytes = [], 0
    if pending:
        yield pa.concat_tables(pending)


def _cut_into(sizes: tuple[int, ...], tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """The rows in tables of these sizes, followed by any that are left over."""
    rest = next(tables)
    for size in sizes:
        while len(rest) < size and (more := next(tables, None)) is not None:
            rest = pa.concat_tables([rest, more])
        yield rest.slice(0, size)
        rest = rest.slice(size)
    yield from filter(len, chain([rest], tables))
