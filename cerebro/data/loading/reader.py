"""Reading a folder of Parquet with Arrow, a few rows at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.data.loading import hive, unischema
from cerebro.data.loading.dictionaries import MOST_DECODED_BYTES, cut_by_decoded_size
from cerebro.data.loading.disk_cache import DiskCache
from cerebro.data.prepare.versions import PinnedFile, changed
from cerebro.errors import DamagedData, DataError
from cerebro.layout import FileVersion, Piece, Split
from cerebro.storage.files import Cursor, StoredFile
from cerebro.storage.open_store import OpenStore

BLOCK_BYTES = 4 << 20
HAS_PAGE_CHECKSUMS = int(pa.__version__.partition(".")[0]) >= 15  # Petastorm needs 14

_FETCHED_WHOLE = 16 << 20  # a larger row group is read page by page
_GAP = 256 << 10  # unwanted bytes that cost less than a second request
_COLUMNS_TO_A_BLOCK, _MOST_BLOCKS_AT_ONCE = 256, 4  # each column of each block has a fixed cost
_MOST_ROWS = 1 << 16
_MOST_ENCODED_ROWS = 64  # an image may be a thousand times the size of its file


@dataclass(frozen=True)
class Span:
    """Rows `start` to `stop` of one row group."""

    file: str
    group: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class _Footer(NamedTuple):
    """An open Parquet file, with what its footer says."""

    file: StoredFile
    metadata: Any
    schema: pa.Schema


class ArrowReader:
    """Reads the Parquet files in one folder as small Arrow tables.

    Hive's keys come out as columns, and Petastorm's cells decoded. Threads may share it.
    """

    def __init__(
        self,
        store: OpenStore,
        folder: str,
        keys: dict[str, str],
        cache: DiskCache | None = None,
        versions: Mapping[str, FileVersion] | None = None,
    ) -> None:
        """`versions` is None for a user's table. Those of a search's files must not change."""
        # In Arrow's default unit, "ns", Spark's timestamps would end with 2262.
        self._open = partial(pq.ParquetFile, coerce_int96_timestamp_unit="us")
        self.store = store
        self._versions = versions
        self.folder = store.absolute(folder)
        self._keys = keys
        self._cache = cache
        self._footers: dict[str, _Footer] = {}

    @staticmethod
    def of(store: OpenStore, split: Split, cache: DiskCache | None = None) -> "ArrowReader":
        return ArrowReader(store, split.folder, split.keys, cache, split.files or {})

    def schema(self, file: str) -> pa.Schema:
        """A file's columns and Hive's keys. Encoded columns have the types that are stored."""
        own = self._footer(file).schema
        stored = set(own.names)
        keys = [pa.field(key, kind) for key, kind in self._keys.items() if key not in stored]
        return pa.schema([*own, *keys], own.metadata)

    def list_moments(self, file: str) -> list[str]:
        """Lists the columns that Spark wrote as moments in UTC, which Arrow reads with no zone."""
        columns = self._footer(file).metadata.schema
        return [each.path for each in columns if each.physical_type == "INT96"]

    def whole(self, file: str) -> Piece:
        return Piece(file, 0, self._footer(file).metadata.num_rows)

    def row_groups(self, file: str) -> tuple[int, ...]:
        """The number of rows in each."""
        metadata = self._footer(file).metadata
        return tuple(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))

    def spans(self, piece: Piece) -> list[Span]:
        """The piece, cut at the ends of row groups."""
        spans, first = [], 0
        if self.whole(piece.file).stop < piece.stop:
            raise changed(f"{self.folder}/{piece.file}")
        for group, rows in enumerate(self.row_groups(piece.file)):
            last = first + rows
            start, stop = max(piece.start, first), min(piece.stop, last)
            if start < stop:
                spans.append(Span(piece.file, group, start - first, stop - first))
            first = last
        return spans

    def read(
        self, span: Span, names: Sequence[str], most_rows: int = _MOST_ROWS
    ) -> Iterator[pa.Table]:
        """The span's rows in order, in tables of about `BLOCK_BYTES`. What a file lacks is null."""
        schema = self._footer(span.file).schema
        present = set(schema.names)
        stored = [name for name in names if name in present]
        if self.encoded.keys() & stored:
            most_rows = min(most_rows, _MOST_ENCODED_ROWS)
        first = 0
        with self._name_faults(span.file):
            for table in self._group(span, stored or schema.names[:1], most_rows):
                start, stop = max(span.start - first, 0), min(span.stop - first, len(table))
                if start < stop:
                    yield self._complete(table.slice(start, stop - start), span.file, names)
                first += len(table)
                if first >= span.stop:
                    return
        raise self._fault(
            span.file, f"row group {span.group} gave {first:,} of its {span.stop:,} rows"
        )

    def close(self) -> None:
        """Stops any threads or processes that read for it."""

    @cached_property
    def encoded(self) -> dict[str, unischema.Encoded]:
        """The columns whose cells Petastorm encoded, by name."""
        path = f"{self.folder}/{unischema.METADATA}"
        metadata = self.store.read_if_present(path)
        return unischema.read_codecs(metadata, path) if metadata else {}

    def _group(self, span: Span, names: list[str], most_rows: int) -> Iterator[pa.Table]:
        """The whole row group, as it is stored."""
        file, metadata, schema = self._footer(span.file)
        group = metadata.row_group(span.group)
        chunks = _chunks(group, names)
        small = sum(chunk.total_compressed_size for chunk in chunks) <= _FETCHED_WHOLE
        fetched = {start: self._bytes(file, start, n) for start, n in _ranges(chunks) if small}

        def read(offset: int, length: int) -> bytes:
            for start, content in fetched.items():
                if start <= offset and offset + length <= start + len(content):
                    return content[offset - start : offset - start + length]
            return self._bytes(file, offset, length)

        buffer = 0 if small else max(64 << 10, BLOCK_BYTES // len(chunks))
        options = {"metadata": metadata, "buffer_size": buffer, "pre_buffer": False}
        options |= {"page_checksum_verification": True} if HAS_PAGE_CHECKSUMS else {}
        rows = min(most_rows, _rows_in_block(group, chunks))
        repeating = [chunk.path_in_schema for chunk in chunks if _may_swell(chunk, rows)]
        parquet = self._open(Cursor(read, file.size), read_dictionary=repeating or None, **options)
        if self._versions is not None:  # the digest of a user's table goes by its blocks
            rows *= max(1, min(len(chunks) // _COLUMNS_TO_A_BLOCK, _MOST_BLOCKS_AT_ONCE))
        for batch in parquet.iter_batches(rows, [span.group], names, use_threads=False):
            for table in cut_by_decoded_size(pa.Table.from_batches([batch])):
                yield (
                    table.cast(pa.schema(map(schema.field, table.column_names)))
                    if repeating
                    else table
                )

    def _block_rows(self, span: Span, names: list[str]) -> int:
        """How many rows of these columns take about `BLOCK_BYTES`."""
        group = self._footer(span.file).metadata.row_group(span.group)
        return _rows_in_block(group, _chunks(group, names))

    def _complete(self, table: pa.Table, file: str, names: Sequence[str]) -> pa.Table:
        """The named columns: decoded, taken from the file's path, or else null."""
        keys, present, columns = hive.keys_in(file), set(table.schema.names), []
        for name in names:
            if name in present:
                codec = self.encoded.get(name)
                columns.append(codec.decode(table[name]) if codec else table[name])
            elif name in self._keys:
                value = hive.read_key(keys.get(name), self._keys[name])
                columns.append(pa.repeat(value, len(table)))
            else:
                columns.append(pa.nulls(len(table)))
        return pa.table(columns, list(names)) if names else table

    def _footer(self, file: str) -> _Footer:
        if file not in self._footers:
            path, version = f"{self.folder}/{file}", (self._versions or {}).get(file)
            stored = PinnedFile(self.store, path, version) if version else self.store.open(path)
            with self._name_faults(file):
                parquet = self._open(Cursor(stored.read, stored.size))
                self._footers[file] = _Footer(stored, parquet.metadata, parquet.schema_arrow)
        return self._footers[file]

    def _bytes(self, file: StoredFile, offset: int, length: int) -> bytes:
        return self._cache.read(file, offset, length) if self._cache else file.read(offset, length)

    @contextmanager
    def _name_faults(self, file: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:  # none is the store's own
            raise self._fault(file, str(error).strip()) from error

    def _fault(self, file: str, detail: str) -> DataError:
        cause = f"{self.folder}/{file} cannot be read as Parquet ({detail})."
        if self._versions is None:
            return DataError(f"{cause} Mend it, or move it out of the data's folder.")
        return DamagedData(
            cause, "Prepare the rows again, as fit does itself; or, if it is your own, mend it."
        )


def _rows_in_block(group: Any, chunks: list[Any]) -> int:
    size = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in chunks)
    return int(max(1, BLOCK_BYTES * group.num_rows // max(size, 1)))


def _may_swell(chunk: Any, rows: int) -> bool:
    """Whether a chunk's dictionary is so large that a block of its entries could fill memory."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return False
    size, indices = chunk.total_uncompressed_size, 4 * chunk.num_values + (64 << 10)
    pages = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
    return bool(size * rows > MOST_DECODED_BYTES and (pages <= indices or size <= 2 * BLOCK_BYTES))


def _chunks(group: Any, names: list[str]) -> list[Any]:
    """The metadata of a row group's column chunks, for these columns and those inside them."""
    chunks = map(group.column, range(group.num_columns))
    wanted = set(names)
    return [c for c in chunks if _lies_in(c.path_in_schema, wanted)]


def _lies_in(path: str, names: set[str]) -> bool:
    """Whether a path such as "a.list.element" is one of these columns, or is inside one."""
    while path not in names:
        path, dot, _ = path.rpartition(".")
        if not dot:
            return False
    return True


def _ranges(chunks: list[Any]) -> list[tuple[int, int]]:
    """Offsets and lengths that cover the chunks in few requests."""
    ranges: list[tuple[int, int]] = []
    for start, size in sorted(
        (min(c.dictionary_page_offset or 2**63, c.data_page_offset), c.total_compressed_size)
        for c in chunks
    ):
        first = ranges.pop()[0] if ranges and start - sum(ranges[-1]) <= _GAP else start
        ranges.append((first, start + size - first))
    return ranges
