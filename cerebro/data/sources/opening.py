"""Any table that this process can read, as a stream of small Arrow tables."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from cerebro.data.sources import drift
from cerebro.data.sources.csv.rows import CSVRows
from cerebro.data.sources.delta import DeltaSnapshot, as_delta
from cerebro.data.sources.files import TableFiles
from cerebro.data.sources.formats import CSV, Images
from cerebro.data.sources.hugging_face.datasets import DatasetRows
from cerebro.data.sources.hugging_face.saved import is_saved_dataset, saved_tables
from cerebro.data.sources.images import image_tables
from cerebro.data.sources.json.tables import json_tables
from cerebro.data.sources.parquet import ParquetRows
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.streams import SpooledRows, dense_slices, stream_parts
from cerebro.data.sources.tables import blocks, has_sparse_columns, kind_of, to_storable
from cerebro.layout import Column
from cerebro.storage.open_store import OpenStore


class Rows(Protocol):
    """A table that this process can read as often as it needs to."""

    def tables(self) -> Iterator[pa.Table]:
        """The rows, the same on every call.

        The tables have the same columns, but their types may differ.
        """

    def close(self) -> None: ...


def open_rows(
    store: OpenStore, data: Any, request: ColumnRequest, trained: Mapping[str, Column] | None = None
) -> Rows:
    """Opens a table or a path. Where files state no types, columns have those in `trained`."""
    kind = kind_of(data)
    if kind == "pandas" and has_sparse_columns(data):
        return SpooledRows(store, dense_slices(data), request)
    if kind in ("pandas", "arrow"):
        return _InMemory(to_storable(data, request))
    if kind == "dataset":
        return DatasetRows(data, request)
    if kind != "path":
        return SpooledRows(store, stream_parts(data, request), request)
    if isinstance(data, Images):
        return SpooledRows(store, image_tables(store, data), request)
    if delta := as_delta(store, data):
        return SpooledRows(store, DeltaSnapshot(store, delta).tables(request), request)
    if not isinstance(data, CSV) and is_saved_dataset(store, data):
        return SpooledRows(store, saved_tables(store, data), request)
    trained = trained or {}
    times = {name for name, each in trained.items() if each.time == "instant" or each.as_time}
    texts = {name for name, each in trained.items() if each.is_text}
    request = replace(request, texts=request.texts | texts)
    files = TableFiles.at(store, data)
    files = files.in_natural_order() if request.in_order else files
    stamps = files.stamps()
    with files.unchanged_since(stamps):
        if files.format == "JSON":
            return SpooledRows(store, json_tables(files, request), request)
        if files.format == "CSV":  # it is read now, and only once
            stated = data if isinstance(data, CSV) else CSV(data)
            return CSVRows(files, stated, request, times)
        return ParquetRows(files, request, stamps)


class Measures(NamedTuple):
    """A table's size and schema."""

    rows: int
    nbytes: int
    schema: pa.Schema  # with types that hold the rows of every file


def measure(rows: Rows, request: ColumnRequest) -> Measures:
    """Reads every row."""
    count, size, schemas = 0, 1, {}
    for table in rows.tables():
        count, size = count + len(table), size + table.nbytes
        schemas[tuple(table.schema.types)] = table.schema

    def misfits(choices: dict[str, drift.TypeChoice]) -> Iterator[str]:
        return (name for table in rows.tables() for name in drift.misfits(table, choices))

    schema = drift.common_schema(list(schemas.values()), request, "files", misfits)
    return Measures(count, size, schema)


class _InMemory:
    """The `Rows` of an Arrow table."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def tables(self) -> Iterator[pa.Table]:
        return blocks(self._table)

    def close(self) -> None:
        pass
