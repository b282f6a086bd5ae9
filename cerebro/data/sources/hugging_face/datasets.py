"""A `datasets.Dataset` or `IterableDataset` as Arrow tables, through its own methods."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import choose_columns, retype, to_storable
from cerebro.errors import DataError

_MOST_ROWS = 8192
_UNKNOWN_ROWS = 256  # in a batch whose size nothing tells: a stream's, or one of files' paths
_FILE = "struct<bytes: binary, path: string>"


class DatasetRows:
    """The `Rows` of a `Dataset`: those that it has selected, in its order, a few at a time."""

    def __init__(self, dataset: Any, request: ColumnRequest) -> None:
        form = dataset.format
        if form["type"] == "custom":
            raise DataError(
                "The Dataset has a transform, so its rows are no table. Pass with_format(None) of "
                "it, or apply the function with map."
            )
        shown = list_shown_columns(
            dataset.column_names, form["columns"], form["output_all_columns"]
        )
        self._dataset = dataset.with_format("arrow").select_columns(choose_columns(shown, request))
        self._request = request

    def tables(self) -> Iterator[pa.Table]:
        dataset, stored = self._dataset, self._dataset.data
        rows = min(_MOST_ROWS, max(1, BLOCK_BYTES * len(stored) // max(stored.nbytes, 1)))
        if any(_FILE in str(kind) for kind in stored.schema.types):
            rows = min(rows, _UNKNOWN_ROWS)
        parts = dataset.iter(rows) if len(dataset) else [stored.schema.empty_table()]
        features = dataset.features.to_dict()
        for part in parts:
            yield to_storable(convert_features(_read_files(part), features), self._request)

    def close(self) -> None:
        pass


def stream_dataset(dataset: Any) -> Iterator[pa.Table]:
    """The rows of an `IterableDataset`."""
    features, is_empty = dataset.features.to_dict() if dataset.features else {}, True
    for part in dataset.with_format("arrow").iter(_UNKNOWN_ROWS):
        yield convert_features(_read_files(part), features)
        is_empty = False
    if is_empty:
        raise DataError("The IterableDataset gave no rows, so the table is empty.")


def add_columns(dataset: Any, new: pa.Table) -> Any:
    """The `Dataset` with these columns, which replace any of the same names."""
    form, added = dataset.format, new.column_names
    hides_some = set(form["columns"]) != set(dataset.column_names)
    shown = list(dict.fromkeys([*form["columns"], *added])) if hides_some else None
    dataset = dataset.with_format("arrow")  # any other would convert the rows that are copied
    if replaced := [name for name in added if name in dataset.column_names]:
        dataset = dataset.remove_columns(replaced)
    for name in added:
        dataset = dataset.add_column(name, new[name])
    return dataset.with_format(**form | {"columns": shown})


def list_shown_columns(names: list[str], formatted: list[str] | None, shows_all: bool) -> list[str]:
    """The columns that a data set's rows have, of those that it stores."""
    return [name for name in names if shows_all or formatted is None or name in formatted]


def convert_features(table: pa.Table, features: dict[str, Any]) -> pa.Table:
    """Gives the table Arrow's own types, and a null wherever a `ClassLabel` has -1 for no label."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        column = column.cast(retype(column.type, _as_arrows_own))
        if isinstance(features.get(name), dict) and features[name].get("_type") == "ClassLabel":
            column = pc.if_else(pc.equal(column, -1), None, column)
        columns[name] = column
    return pa.table(columns)


def _as_arrows_own(kind: pa.DataType) -> pa.DataType:
    """An `Array2D` becomes lists, which a process that lacks the library can read."""
    is_theirs = getattr(kind, "extension_name", "").startswith("datasets.")
    return kind.storage_type if is_theirs else kind


def _read_files(table: pa.Table) -> pa.Table:
    """Puts in the bytes of each image or sound that the data set has only the path of."""
    table = table.combine_chunks()
    for number, field in enumerate(table.schema):
        if _FILE in str(field.type):
            try:
                read = sys.modules["datasets.table"].embed_table_storage(table.select([number]))
            except OSError as error:
                raise DataError(f'A file in "{field.name}" cannot be read: {error}.') from error
            table = table.set_column(number, field.name, read[0])
    return table
