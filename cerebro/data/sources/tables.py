"""The kinds of table that this process reads itself. `backend/frames.py` has the others."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.checks import listed, suggestion
from cerebro.data.sources.source import ColumnRequest
from cerebro.errors import DataError

Kind = Literal["pandas", "arrow", "path"]


def kind_of(data: Any) -> Kind:
    if isinstance(data, str | os.PathLike):
        return "path"
    if isinstance(data, pa.Table):
        return "arrow"
    if "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame):
        return "pandas"
    raise DataError(
        "The data must be a Spark, Dask or pandas DataFrame, an Arrow table, or the path of "
        f"Parquet or CSV; got {type(data).__name__}. Arrays fit in a table: "
        'pandas.DataFrame({"features": list(x), "label": y}).'
    )


def no_such_column(name: str, present: Sequence[str]) -> DataError:
    argument = {"features": "feature_columns", "label": "label_columns"}.get(name)
    default = f' Unless it is set, {argument} is ["{name}"].' if argument else ""
    return DataError(
        f'The table has no column "{name}".{suggestion(name, present)} Its columns are '
        f"{listed(present)}.{default}"
    )


def chosen_columns(names: Sequence[str], request: ColumnRequest) -> list[str]:
    """Which of a table's columns to take. It refuses a table that lacks a required one."""
    counts = Counter(names)
    require_columns([*request.required, *filter(counts.get, request.optional)], names)
    others = [name for name in names if request.everything and counts[name] == 1]
    return list(dict.fromkeys([*others, *request.required]))


def types_disagree(parts: str, name: str, error: Exception) -> DataError:
    return DataError(
        f'The table\'s {parts} disagree on column "{name}": {error}. Give it one type in every row.'
    )


def common_schema(schemas: list[pa.Schema], request: ColumnRequest, parts: str) -> pa.Schema:
    """The schema that fits all `parts`. A column that nothing requires is left out if none does."""
    fields = []
    for name in schemas[0].names:
        with suppress(KeyError):
            own = [pa.schema([schema.field(name)]) for schema in schemas]
            try:
                fields.append(pa.unify_schemas(own, promote_options="permissive").field(0))
            except pa.ArrowException as error:
                if request.requires(name):
                    raise types_disagree(parts, name, error) from error
    return pa.schema(fields)


def require_columns(required: Sequence[str], present: Sequence[str]) -> None:
    counts = Counter(present)
    for name in required:
        if name not in counts:
            raise no_such_column(name, present)
        if counts[name] > 1:
            raise DataError(f'The table has several columns named "{name}". Rename all but one.')


def to_arrow(data: Any, request: ColumnRequest) -> pa.Table:
    """The requested columns of a pandas DataFrame or an Arrow table."""
    kind = kind_of(data)
    names = [str(name) for name in data.columns] if kind == "pandas" else data.schema.names
    chosen = chosen_columns(names, request)
    if kind == "arrow":
        return data.select(chosen).replace_schema_metadata()
    columns, indices = {}, {name: index for index, name in enumerate(names)}
    for name in chosen:
        try:
            columns[name] = from_series(data.iloc[:, indices[name]])
        except Exception as error:  # its cells may be any objects
            if request.requires(name):
                raise DataError(
                    f'Column "{name}" cannot be read: {error}. Give it one type in every row.'
                ) from error
    return pa.table(columns)


def to_storable(data: Any, request: ColumnRequest) -> pa.Table:
    """As `to_arrow`, less the columns that nothing requires and that Parquet cannot hold."""
    table = to_arrow(data, request)
    return table.select(
        [f.name for f in table.schema if request.requires(f.name) or is_storable(f.type)]
    )


def from_series(series: Any) -> pa.Array:
    """A pandas column, whose cells may be arrays of any rank or Spark ML vectors."""
    if series.dtype == object:
        cells = series.tolist()
        if any(hasattr(cell, "toArray") for cell in cells):
            return pa.array([c.toArray() if hasattr(c, "toArray") else c for c in cells])
        if any(getattr(cell, "ndim", 0) > 1 for cell in cells):
            return pa.array([_rows(cell) for cell in cells])
    return pa.array(series, from_pandas=True)


@lru_cache(256)
def is_storable(kind: pa.DataType) -> bool:
    """Whether a column of this type can be shuffled, and written as Parquet."""
    try:
        rows = pa.table([pa.nulls(1, kind)], ["c"]).take([0])  # as shuffling will
        pq.write_table(rows.slice(1), pa.BufferOutputStream())
    except (pa.ArrowException, OSError):
        return False
    return True


def _rows(cell: Any) -> Any:
    return [_rows(row) for row in cell] if getattr(cell, "ndim", 0) > 1 else cell
