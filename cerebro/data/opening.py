"""Any table that this process can read, as a stream of small Arrow tables."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from cerebro.data import hive
from cerebro.data.csv_rows import CSVRows
from cerebro.data.partitions import data_files
from cerebro.data.reader import BLOCK_BYTES, ArrowReader
from cerebro.data.source import Wanted
from cerebro.data.tables import chosen_columns, kind_of, to_storable
from cerebro.errors import DataError
from cerebro.storage.open_store import OpenStore

_CSV_ENDINGS = (".csv", ".tsv", ".csv.gz", ".tsv.gz")


class Rows(Protocol):
    def tables(self) -> Iterator[pa.Table]:
        """The same on every call. They have the same columns, but their types may differ."""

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


def open_rows(store: OpenStore, data: Any, wanted: Wanted, text: Collection[str] = ()) -> Rows:
    """`text` are columns of a CSV file that stay text, even if they look like numbers."""
    if kind_of(data) != "path":
        return _InMemory(to_storable(data, wanted))
    files = Files.at(store, data)
    if files.are_csv:
        return CSVRows(files.store, files.folder, files.names, wanted, text)
    return _Parquet(files, wanted)


class Measures(NamedTuple):
    rows: int
    nbytes: int
    schema: pa.Schema  # with types that hold the rows of every file


def measure(rows: Rows) -> Measures:
    count, size, schema = 0, 1, None
    for table in rows.tables():
        count, size = count + len(table), size + table.nbytes
        try:
            schema = pa.unify_schemas(
                [schema or table.schema, table.schema], promote_options="permissive"
            )
        except pa.ArrowException as error:
            raise DataError(f"The table's files disagree: {error}. Give it one type.") from error
    return Measures(count, size, schema)


class _InMemory:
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
    def __init__(self, files: Files, wanted: Wanted) -> None:
        self._files = files.names
        self._reader = files.reader()
        schemas = [self._reader.schema(file) for file in files.names]
        names = list(schemas[0].names)
        for schema in schemas[1:]:
            names += [name for name in schema.names if name not in names]
        self._names = chosen_columns(names, wanted)
        self._empty = pa.schema(
            next(s.field(name) for s in schemas if name in s.names) for name in self._names
        ).empty_table()

    def tables(self) -> Iterator[pa.Table]:
        reader = self._reader
        spans = [span for file in self._files for span in reader.spans(reader.whole(file))]
        for span in spans:
            yield from reader.read(span, self._names)
        if not spans:
            yield self._empty

    def close(self) -> None:
        pass
