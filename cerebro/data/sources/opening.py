"""Any table that this process can read, as a stream of small Arrow tables."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from cerebro.data.loading import hive
from cerebro.data.loading.reader import BLOCK_BYTES, ArrowReader
from cerebro.data.prepare.partitions import data_files, in_threads
from cerebro.data.sources.csv_rows import CSVRows
from cerebro.data.sources.source import ColumnRequest, table_changed
from cerebro.data.sources.tables import (
    chosen_columns,
    common_schema,
    is_storable,
    kind_of,
    to_storable,
    types_disagree,
)
from cerebro.errors import CerebroError, DataError
from cerebro.storage.open_store import OpenStore
from cerebro.storage.volumes.base import Entry

_CSV_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


class Rows(Protocol):
    """A table that this process can read as often as it needs to."""

    def tables(self) -> Iterator[pa.Table]:
        """The rows, the same on every call.

        The tables have the same columns, but their types may differ.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class Files:
    """The files at a user's path, which is one of them or their folder."""

    store: OpenStore
    path: str
    folder: str
    names: list[str]
    are_csv: bool

    @classmethod
    def at(cls, store: OpenStore, given: str | os.PathLike[str]) -> "Files":
        store, path = store.reach(given)
        entry = store.entry(path)
        if entry is None:
            raise DataError(
                f"There is no file or folder at {path}. Give the path of Parquet or CSV."
            )
        if entry.is_file:
            folder, _, name = path.rpartition("/")
            file = store.open(path)
            parquet = name.endswith(".parquet") or (file.size > 3 and file.read(0, 4) == b"PAR1")
            return cls(store, path, folder, [name], not parquet)
        names = data_files(store, path)
        if not names:
            raise DataError(f"{path} holds no Parquet or CSV files, so the table is empty.")
        return cls(store, path, path, names, all(n.lower().endswith(_CSV_ENDINGS) for n in names))

    def reader(self) -> ArrowReader:
        return ArrowReader(self.store, self.folder or "/", hive.key_types(self.names))

    def stamps(self) -> list[Entry | None]:
        """Each file's size and time."""
        return in_threads(self.store.entry, [f"{self.folder}/{name}" for name in self.names])

    @contextmanager
    def unchanged_since(self, stamps: list[Entry | None]) -> Iterator[None]:
        """Raises if the files have changed by the end of the block.

        A file that is rewritten while it is read gives mixed rows, or an error that misleads.
        """
        try:
            yield
        except CerebroError:
            if self.stamps() == stamps:
                raise
        else:
            if self.stamps() == stamps:
                return
        raise table_changed()


def open_rows(
    store: OpenStore, data: Any, request: ColumnRequest, text: Collection[str] = ()
) -> Rows:
    """Opens a table or a path. In CSV, the `text` columns stay text even if they look numeric."""
    if kind_of(data) != "path":
        return _InMemory(to_storable(data, request))
    files = Files.at(store, data)
    stamps = files.stamps()
    with files.unchanged_since(stamps):
        if files.are_csv:  # it is read now, and only once
            return CSVRows(files.store, files.folder, files.names, request, text)
        return _Parquet(files, request, stamps)


class Measures(NamedTuple):
    """A table's size and schema."""

    rows: int
    nbytes: int
    schema: pa.Schema  # with types that hold the rows of every file


def measure(rows: Rows, request: ColumnRequest) -> Measures:
    count, size, schemas = 0, 1 + (rows.dropped_bytes if isinstance(rows, CSVRows) else 0), {}
    for table in rows.tables():
        count, size = count + len(table), size + table.nbytes
        schemas[tuple(table.schema.types)] = table.schema
    try:
        schema = pa.unify_schemas(list(schemas.values()), promote_options="permissive")
    except pa.ArrowException as error:
        if not request.deciding:
            raise DataError(f"The table's files disagree: {error}. Give it one type.") from error
        schema = common_schema(list(schemas.values()), request, "files")
    return Measures(count, size, _without_uncastable(rows, schema, schemas.values(), request))


def _without_uncastable(
    rows: Rows, schema: pa.Schema, parts: Iterable[pa.Schema], request: ColumnRequest
) -> pa.Schema:
    """`schema`, less the spare columns whose type cannot hold some value, such as a huge int64."""
    types = dict(zip(schema.names, schema.types, strict=True))
    promoted = {f.name for part in parts for f in part if f.type != types.get(f.name, f.type)}
    for table in rows.tables() if promoted else ():
        for name in promoted & types.keys():
            try:
                table[name].cast(types[name])
            except pa.ArrowException as error:
                if not request.spares(name):
                    raise types_disagree("files", name, error) from error
                del types[name]
    return pa.schema(field for field in schema if field.name in types)


class _InMemory:
    """The `Rows` of an Arrow table."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def tables(self) -> Iterator[pa.Table]:
        table = self._table
        size = max(1, BLOCK_BYTES * len(table) // max(table.nbytes, 1))
        rows = 1 << size.bit_length() - 1  # rounded, so that the digest ignores Arrow's padding
        for start in range(0, max(len(table), 1), rows):
            yield table.slice(start, rows)

    def close(self) -> None:
        pass


class _Parquet:
    """The `Rows` of Parquet files. A column that a file lacks is null there."""

    def __init__(self, files: Files, request: ColumnRequest, stamps: list[Entry | None]) -> None:
        self._files = files
        self._stamps = stamps
        self._reader = files.reader()
        schemas = [self._reader.schema(file) for file in files.names]
        names = list(schemas[0].names)
        first = set(names)
        names += dict.fromkeys(n for schema in schemas for n in schema.names if n not in first)
        unfit = {
            f.name for s in schemas for f in s if request.spares(f.name) and not is_storable(f.type)
        }
        self._names = [name for name in chosen_columns(names, request) if name not in unfit]
        fields = {field.name: field for schema in reversed(schemas) for field in schema}
        self._schema = pa.schema(fields[name] for name in self._names)

    def tables(self) -> Iterator[pa.Table]:
        reader = self._reader
        spans = [span for file in self._files.names for span in reader.spans(reader.whole(file))]
        with self._files.unchanged_since(self._stamps):
            for span in spans:
                yield from reader.read(span, self._names)
        if not spans:
            yield self._schema.empty_table()

    def close(self) -> None:
        pass
