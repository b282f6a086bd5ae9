"""One type for each column of a table whose files or partitions have drifted apart."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import retype
from cerebro.data.tensors.records import is_json, list_values, make_json_column
from cerebro.errors import DataError


class TypeChoice(NamedTuple):
    """A type for a column, with the test of whether it `holds` one part's values."""

    type: pa.DataType
    holds: Callable[[pa.ChunkedArray, pa.DataType], bool]


Misfits = Callable[[dict[str, TypeChoice]], Iterable[str]]
"""Runs `misfits` on all parts of a table."""


def common_schema(
    schemas: Sequence[pa.Schema],
    request: ColumnRequest,
    parts: str,
    find_misfits: Misfits,
) -> pa.Schema:
    """The schema that holds the rows of all `parts`, such as "files", each with its own schema.

    A column that no type suits is refused if it is required. Any other is left out,
    unless the request `carries` it: then it becomes text.
    """
    fields, drifted = {}, {}
    for name in schemas[0].names:
        with suppress(KeyError):  # some part could not store it
            own = [schema.field(name) for schema in schemas]
            fields[name] = own[0].with_nullable(any(field.nullable for field in own))
            types = list(dict.fromkeys(field.type for field in own))
            if len(types) > 1:
                drifted[name] = types
    choices = {name: list(_choices(name, types, request)) for name, types in drifted.items()}
    for attempt in count():
        for name in [name for name in choices if attempt == len(choices[name])]:
            _leave_out(name, drifted[name], request, parts)
            del choices[name], fields[name]
        if not choices:
            break
        tried = {name: each[attempt] for name, each in choices.items()}
        failed = set(find_misfits(tried))
        for name in (name for name in tried if name not in failed):
            fields[name] = fields[name].with_type(tried[name].type)
            del choices[name]
    return pa.schema(fields.values(), schemas[0].metadata)


def misfits(table: pa.Table, choices: dict[str, TypeChoice]) -> list[str]:
    """The columns whose values in this part do not fit their chosen type."""
    chosen = choices.items() if len(table) else ()
    return [name for name, (kind, holds) in chosen if not holds(table[name], kind)]


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Casts one part of a table to the `common_schema`."""
    if table.schema.equals(schema, check_metadata=True):
        return table
    columns = (
        _cast(column, kind)
        for column, kind in zip(table.select(schema.names).columns, schema.types, strict=True)
    )
    return pa.table(list(columns), schema=schema)


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> Any:
    if _is_null(column) and not _fits_roughly(column, kind):
        return pa.nulls(len(column), kind)
    if is_json(kind) and not is_json(column.type):
        return make_json_column(list_values(column))
    if kind == pa.large_string() and not _fits_exactly(column, kind):
        return make_json_column(list_values(column)).storage.cast(kind)
    return column.cast(kind, safe=False)


def _choices(name: str, types: list[pa.DataType], request: ColumnRequest) -> Iterator[TypeChoice]:
    """The types to try for a column, the best first."""
    if json_types := list(filter(is_json, types)):  # which holds any value
        yield TypeChoice(json_types[0], lambda column, kind: True)
    widest = _unify(types) or _unify([retype(kind, _loosen) for kind in types])
    if widest is not None:
        yield TypeChoice(widest, _fits_exactly)
    if request.spares(name):
        return
    if widest is not None and (integers := retype(widest, _as_integer)) != widest:
        # pandas makes floats of integers, in a file where one is missing.
        yield TypeChoice(integers, _fits_exactly)
    # And it makes floats of anything, in a file where all are missing.
    yield from (TypeChoice(kind, _fits_as_it_is) for kind in types)
    if request.carries and not request.requires(name):
        yield TypeChoice(pa.large_string(), lambda column, kind: True)


def _fits_exactly(column: pa.ChunkedArray, kind: pa.DataType, safe: bool = True) -> bool:
    try:
        column.cast(kind, safe=safe)
    except pa.ArrowException:
        return False
    return True


_fits_roughly = partial(_fits_exactly, safe=False)


def _fits_as_it_is(column: pa.ChunkedArray, kind: pa.DataType) -> bool:
    return column.type == kind or _is_null(column)


def _is_null(column: pa.ChunkedArray) -> bool:
    return bool(column.null_count == len(column))


def _unify(types: list[pa.DataType]) -> pa.DataType | None:
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"": kind}) for kind in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def _loosen(kind: pa.DataType) -> pa.DataType:
    """A type that unifies with more: a category's values, a flag as a number, a day as a time."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if pa.types.is_date(kind):
        return pa.timestamp("ms")
    if pa.types.is_timestamp(kind) and kind.tz:
        return pa.timestamp(kind.unit, "UTC")
    return pa.int8() if pa.types.is_boolean(kind) else kind


def _as_integer(kind: pa.DataType) -> pa.DataType:
    return pa.int64() if pa.types.is_floating(kind) else kind


def _leave_out(name: str, types: list[pa.DataType], request: ColumnRequest, parts: str) -> None:
    kinds = listed(map(str, types))
    fault = f'The table\'s {parts} disagree on column "{name}", whose types are {kinds}.'
    if request.requires(name):
        raise DataError(f"{fault} Give it one type in every row.")
    if not request.spares(name):
        warnings.warn(f"{fault} It is left out.", stacklevel=1)
