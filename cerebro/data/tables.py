"""The kinds of table that this process reads itself. `backend/engines.py` has the others."""

import os
import sys
from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.checks import listed, suggestion
from cerebro.data.source import Wanted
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


def chosen_columns(names: Sequence[str], wanted: Wanted) -> list[str]:
    require_columns(wanted.required, names)
    others = [name for name in names if wanted.everything and names.count(name) == 1]
    return list(dict.fromkeys([*others, *wanted.required]))


def require_columns(wanted: Sequence[str], present: Sequence[str]) -> None:
    for name in wanted:
        if name not in present:
            raise no_such_column(name, present)
        if present.count(name) > 1:
            raise DataError(f'The table has several columns named "{name}". Rename all but one.')


def to_arrow(data: Any, wanted: Wanted) -> pa.Table:
    """The columns of a pandas DataFrame or an Arrow table."""
    kind = kind_of(data)
    names = [str(name) for name in data.columns] if kind == "pandas" else data.schema.names
    chosen = chosen_columns(names, wanted)
    if kind == "arrow":
        return data.select(chosen).replace_schema_metadata()
    columns = {}
    for name in chosen:
        try:
            columns[name] = from_series(data.iloc[:, names.index(name)])
        except (pa.ArrowException, OverflowError) as error:
            if name in wanted.required:
                raise DataError(
                    f'Column "{name}" cannot be read: {error}. Give it one type in every row.'
                ) from error
    return pa.table(columns)


def to_storable(data: Any, wanted: Wanted) -> pa.Table:
    """As `to_arrow`, less the columns that nothing requires and that Parquet cannot hold."""
    table = to_arrow(data, wanted)
    return table.select([f.name for f in table.schema if f.name in wanted.required or _storable(f)])


def from_series(series: Any) -> pa.Array:
    """A pandas column, whose cells may be arrays of any rank or Spark ML vectors."""
    if series.dtype == object:
        cells = series.tolist()
        if any(hasattr(cell, "toArray") for cell in cells):
            return pa.array([c.toArray() if hasattr(c, "toArray") else c for c in cells])
        if any(getattr(cell, "ndim", 0) > 1 for cell in cells):
            return pa.array([_rows(cell) for cell in cells])
    return pa.array(series, from_pandas=True)


def _storable(field: Any) -> bool:
    try:
        pq.write_table(pa.schema([field]).empty_table(), pa.BufferOutputStream())
    except pa.ArrowException:
        return False
    return True


def _rows(cell: Any) -> Any:
    return [_rows(row) for row in cell] if getattr(cell, "ndim", 0) > 1 else cell
