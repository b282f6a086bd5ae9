"""The kinds of table that this process reads itself. `backend/frames.py` has the others."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cerebro.checks import listed, suggestion
from cerebro.data.loading.dictionaries import cut_by_decoded_size
from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.sources.formats import Stored
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.tensors.decoding import is_list
from cerebro.data.tensors.records import make_json_column
from cerebro.data.tensors.value_types import ValueTypes
from cerebro.errors import DataError

Kind = Literal["pandas", "arrow", "polars", "dataset", "stream", "path"]

_MOST_COPIED_ROWS = 2048
_PLAIN_NUMBERS = np.typecodes["AllInteger"] + "fd"


def kind_of(data: Any) -> Kind:
    """Which kind of table this is. A "stream" is any other that offers its rows as Arrow's."""
    if isinstance(data, str | os.PathLike | Stored):
        return "path"
    if isinstance(data, pa.Table):
        return "arrow"
    if is_instance(data, "pandas", "DataFrame"):
        return "pandas"
    if is_instance(data, "polars", "DataFrame") or is_instance(data, "polars", "LazyFrame"):
        return "polars"
    if is_instance(data, "datasets", "Dataset"):
        return "dataset"
    if is_instance(data, "datasets", "IterableDataset"):
        return "stream"
    if any(is_instance(data, "datasets", f"{kind}DatasetDict") for kind in ("", "Iterable")):
        raise DataError(
            f"The data is a DatasetDict, with the splits {listed(map(str, data))}. Pass one of "
            'them, as in fit(data["train"], validation_data=data["validation"]).'
        )
    if hasattr(type(data), "__arrow_c_stream__") and not is_instance(data, "pandas", "Series"):
        return "stream"
    raise DataError(
        "The data must be a DataFrame of Spark, Dask, pandas or Polars, a Dataset, a table that "
        f"offers an Arrow stream, or a path; got {type(data).__name__}. Arrays fit in a table: "
        'pandas.DataFrame({"features": list(x), "label": y}).'
    )


def is_instance(data: Any, library: str, name: str) -> bool:
    """`isinstance` with no import: whoever has made such an object has imported its library."""
    return isinstance(data, getattr(sys.modules.get(library), name, ()))


def no_such_column(name: str, present: Sequence[str]) -> DataError:
    argument = {"features": "feature_columns", "label": "label_columns"}.get(name)
    default = f' Unless it is set, {argument} is ["{name}"].' if argument else ""
    return DataError(
        f'The table has no column "{name}".{suggestion(name, present)} Its columns are '
        f"{listed(present)}.{default}"
    )


def choose_columns(names: Sequence[str], request: ColumnRequest) -> list[str]:
    """Which of a table's columns to take. It refuses a table that lacks a required one."""
    counts = Counter(names)
    required = [*request.required, *filter(counts.get, request.optional)]
    require_columns(required, names)
    if request.carries:
        require_columns(names, names)
    others = [name for name in names if request.everything and counts[name] == 1]
    return list(dict.fromkeys([*others, *required]))


def require_columns(required: Sequence[str], present: Sequence[str]) -> None:
    counts = Counter(present)
    for name in required:
        if name not in counts:
            raise no_such_column(name, present)
        if counts[name] > 1:
            raise DataError(f'The table has several columns named "{name}". Rename all but one.')


def to_arrow(data: Any, request: ColumnRequest) -> pa.Table:
    """The requested columns of an Arrow table, or of a DataFrame of pandas or Polars."""
    kind = kind_of(data)
    names = data.schema.names if kind == "arrow" else list(map(str, data.columns))
    chosen = choose_columns(names, request)
    if kind == "arrow":
        return without_views(data.select(chosen).replace_schema_metadata())
    columns, indices = {}, {name: index for index, name in enumerate(names)}
    ready = _convert_numbers(data, [indices[name] for name in chosen]) if kind == "pandas" else {}
    for name in chosen:
        try:
            if indices[name] in ready:
                columns[name] = ready[indices[name]]
            elif kind == "polars":
                columns[name] = _from_polars(data.get_column(name))
            else:
                columns[name] = from_series(data.iloc[:, indices[name]])
        except Exception as error:  # its cells may be any objects
            if request.requires(name):
                raise DataError(
                    f'Column "{name}" cannot be read: {error}. Give it one type in every row.'
                ) from error
    return without_views(pa.table(columns))


def _convert_numbers(frame: Any, indices: list[int]) -> dict[int, pa.Array]:
    """Converts those of a short pandas table's columns that have NumPy's numbers, by index.

    Copying them all at once is far quicker than making a Series of each.
    """
    if len(frame) > _MOST_COPIED_ROWS or len(indices) < 4:
        return {}
    dtypes, by_dtype = frame.dtypes.tolist(), defaultdict(list)
    for index in indices:
        if isinstance(dtypes[index], np.dtype) and dtypes[index].char in _PLAIN_NUMBERS:
            by_dtype[dtypes[index]].append(index)
    converted = {}
    for own in by_dtype.values():
        columns = np.ascontiguousarray(frame.take(own, axis=1).to_numpy().T)
        for index, values in zip(own, columns, strict=True):
            converted[index] = pa.array(values, from_pandas=True)
    return converted


def to_storable(data: Any, request: ColumnRequest) -> pa.Table:
    """Converts to Arrow, less the columns that nothing requires and Parquet cannot hold."""
    table = to_arrow(data, request)
    return table.select(
        [f.name for f in table.schema if request.requires(f.name) or is_storable(f.type)]
    )


def blocks(table: pa.Table) -> Iterator[pa.Table]:
    """The table in slices of about `BLOCK_BYTES`: at least one, though it may be empty."""
    size = max(1, BLOCK_BYTES * len(table) // max(table.nbytes, 1))
    rows = 1 << size.bit_length() - 1  # rounded, so that the digest ignores Arrow's padding
    for start in range(0, max(len(table), 1), rows):
        yield from cut_by_decoded_size(table.slice(start, rows))


def has_sparse_columns(frame: Any) -> bool:
    return any(is_instance(dtype, "pandas", "SparseDtype") for dtype in frame.dtypes)


def from_series(series: Any) -> pa.Array:
    """A pandas column, whose cells may be arrays of any rank, Spark ML vectors or records.

    The bins of `pandas.cut` become text, such as "(0, 10]".
    """
    if is_instance(series.dtype, "pandas", "SparseDtype"):
        series = series.sparse.to_dense()
    categories = getattr(series.dtype, "categories", None)
    if any(is_instance(categories, "pandas", kind) for kind in ("IntervalIndex", "PeriodIndex")):
        series = series.cat.rename_categories(str)
    if series.dtype == object:
        cells = series.tolist()
        if any(hasattr(cell, "toArray") for cell in cells):
            return pa.array([c.toArray() if hasattr(c, "toArray") else c for c in cells])
        if any(getattr(cell, "ndim", 0) > 1 for cell in cells):
            return pa.array([_rows(cell) for cell in cells])
        if any(map(_starts_with_record, cells)):
            return _from_records(series.where(series.notna(), None).tolist())
    return pa.array(series, from_pandas=True)


def _starts_with_record(cell: Any) -> bool:
    while (isinstance(cell, list | tuple) or _is_object_array(cell)) and len(cell):
        cell = cell[0]
    return isinstance(cell, dict)


def _is_object_array(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim > 0


def _from_records(cells: list[Any]) -> pa.Array:
    """Converts to structs if that changes no record, and otherwise to JSON."""
    seen = ValueTypes()
    seen.add(cells)
    return make_json_column(cells) if seen.find_type() is None else pa.array(cells)


def without_views(table: pa.Table) -> pa.Table:
    """The table in Arrow's classic layouts, on which all of Arrow's functions work."""
    own = table.schema.types
    types = list(map(plain_type, own))
    if types == own:
        return table
    return pa.table(list(map(_in_layout, table.columns, types)), table.column_names)


@lru_cache(256)
def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type that a column has in `without_views`."""
    return retype(kind, _classic)


def retype(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """A type with `change` applied to the values inside its lists and structs."""
    types = pa.types
    if types.is_struct(kind):
        return pa.struct([field.with_type(retype(field.type, change)) for field in kind])
    if not is_list(kind):
        return change(kind)
    inner = kind.value_field.with_type(retype(kind.value_type, change))
    if types.is_large_list(kind):
        return pa.large_list(inner)
    return pa.list_(inner, getattr(kind, "list_size", -1))


def _classic(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _classic(kind.value_type), kind.ordered)
    if pa.types.is_run_end_encoded(kind):
        return _classic(kind.value_type)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def _in_layout(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    is_encoded = pa.types.is_run_end_encoded(column.type)
    return (pc.run_end_decode(column) if is_encoded else column).cast(kind)


@lru_cache(256)
def is_storable(kind: pa.DataType) -> bool:
    """Whether a column of this type can be shuffled, and written as Parquet."""
    try:
        rows = pa.table([pa.nulls(1, kind)], ["c"]).take([0])  # as shuffling will
        pq.write_table(rows.slice(1), pa.BufferOutputStream())
    except (pa.ArrowException, OSError):
        return False
    return True


def _from_polars(series: Any) -> pa.Array:
    """A Polars column. Arrow has neither its objects nor its integers of 128 bits."""
    kind = str(series.dtype)
    if kind == "Object":
        return pa.array([_rows(cell) for cell in series])
    return (series.cast(int) if kind in ("Int128", "UInt128") else series).to_arrow()


def _rows(cell: Any) -> Any:
    return [_rows(row) for row in cell] if getattr(cell, "ndim", 0) > 1 else cell
