"""Columns that are no tensors, such as a chat's messages, which reach a `collate_fn` as they are.

In a batch's arrays each is JSON text. So it can be cached, sized and stored as any text is, and a
function that changes its records changes only a copy.
"""

import base64
import json
from collections.abc import Callable
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from cerebro.errors import DataError
from cerebro.layout import RECORDS, Column, Layout

VECTOR_FIELDS = ["type", "size", "indices", "values"]  # how Spark stores an ML vector
FILE_FIELDS = ["bytes", "path"]  # how Hugging Face's data sets store an image

NULL = "null"
"""What fills a gap among records. A `collate_fn` gets it as None."""

_PLAIN = frozenset([str, int, float, bool, type(None)])
_TAG = "\0type"  # the key that marks a value which JSON lacks
_TAGGED: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {  # to JSON, and back
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda value: value // timedelta.resolution, lambda n: n * timedelta.resolution),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
}
_READERS = {kind.__name__: read for kind, (_, read) in _TAGGED.items()} | {"dict": dict}
_OUTLINED_ROWS = 16


def holds_records(kind: pa.DataType) -> bool:
    """Whether a column has structs, maps or JSON, other than vectors and files, at any depth."""
    if pa.types.is_map(kind) or is_json(kind):
        return True
    if pa.types.is_struct(kind):
        return [field.name for field in kind] not in (VECTOR_FIELDS, FILE_FIELDS)
    return hasattr(kind, "value_field") and holds_records(kind.value_type)


def is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def as_records(layout: Layout) -> Layout:
    """Gives the layout in which every column is read as records: its own values, or None.

    Rows with a gap are still left out under `missing="drop"`.
    """
    columns = {}
    for name, own in layout.columns.items():
        column = Column(name, RECORDS, (), 0, 0, False, (), own.row_bytes, own.missing, own.drop)
        fill = None if own.drop else NULL
        columns[name] = replace(column, fill=fill, outline=own.outline or NULL)
    return replace(layout, columns=columns)


def list_values(column: Any) -> list[Any]:
    """Each row's Python value, in which maps are dicts, and JSON is parsed."""
    values: list[Any] = column.to_pylist()
    if not _needs_converting(column.type):
        return values
    return [_convert(column.type, value) for value in values]


def list_rows(table: pa.Table) -> list[dict[str, Any]]:
    """Each row as a dict of the values that `list_values` gives."""
    names, rows = table.column_names, zip(*map(list_values, table.columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def write_texts(column: Any) -> pa.Array:
    """Each row of any column as JSON text. A null stays one."""
    if is_json(column.type):
        return column.cast(column.type.storage_type)
    return _write_values(list_values(column))


def make_json_column(values: list[Any]) -> pa.Array:
    """Makes a column of Arrow's JSON type, for values that no other type holds as they are."""
    if not hasattr(pa, "json_"):
        raise DataError("Records that differ in their keys or types need pyarrow 19. Upgrade it.")
    return pa.ExtensionArray.from_storage(pa.json_(), _write_values(values))


def read_record(text: str) -> Any:
    return json.loads(text, object_hook=_untag if "\\u0000" in text else None)


def find_outline(column: Any) -> str:
    """Finds the form of the column's records, with none of their values, as JSON text."""
    first = list_values(column.drop_null()[:_OUTLINED_ROWS])
    return max((_write(_replace_leaves(value, 0)) for value in first), key=len, default=NULL)


def vary_outline(outline: str) -> str:
    """Makes another record of the same form, to see whether a function depends on its values."""
    return _write(_replace_leaves(read_record(outline), 1))


def _write_values(values: list[Any]) -> pa.Array:
    texts = (None if value is None else _write(value) for value in values)
    return pa.array(texts, pa.string(), size=len(values))


def _write(value: Any) -> str:
    return json.dumps(_tag(value), ensure_ascii=False, separators=(",", ":"))


def _tag(value: Any) -> Any:
    """The value in JSON's own types, with a tagged object for each part that has another."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return value if _PLAIN.issuperset(map(type, value)) else [_tag(each) for each in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) for key in value):
            return {key: _tag(each) for key, each in value.items()}
        return {_TAG: "dict", "value": _tag(list(value.items()))}
    if value is None or isinstance(value, str | int | float):
        return value
    for kind, (write, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {_TAG: kind.__name__, "value": write(value)}
    raise TypeError(f"a record holds {value!r:.60}, which is no plain value")


def _untag(fields: dict[str, Any]) -> Any:
    return _READERS[fields[_TAG]](fields["value"]) if _TAG in fields else fields


def _needs_converting(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return pa.types.is_map(kind) or is_json(kind) or any(map(_needs_converting, inner))


def _convert(kind: pa.DataType, value: Any) -> Any:
    """Finishes one value of Arrow's, which gives a map as pairs, and JSON as text."""
    if value is None:
        return None
    if is_json(kind):
        return read_record(value)
    if pa.types.is_map(kind):
        return {key: _convert(kind.item_type, each) for key, each in value}
    if pa.types.is_struct(kind):
        return {field.name: _convert(field.type, value[field.name]) for field in kind}
    if hasattr(kind, "value_field"):
        return [_convert(kind.value_type, each) for each in value]
    return value


def _replace_leaves(value: Any, number: int) -> Any:
    """Keeps one item of each list. Numbers become `number`, and texts so many letters."""
    if isinstance(value, dict):
        return {key: _replace_leaves(each, number) for key, each in value.items()}
    if isinstance(value, list):
        return [_replace_leaves(each, number) for each in value[:1]]
    if isinstance(value, str | bytes):
        return (b"a" if isinstance(value, bytes) else "a") * number
    return type(value)(number) if isinstance(value, int | float | Decimal) else None
