"""Refusing ids that a floating-point input would merge."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire, is_rounded
from cerebro.errors import DataError
from cerebro.layout import Column
from cerebro.models.signature import Signature

LookedUp = Callable[[list[Array]], list[Array]]
"""Runs a model on an array for each input wire, and gives all that it took for ids."""


def refuse_merged_ids(signature: Signature, looked_up: LookedUp, remedy: str) -> None:
    """Refuses a column whose input rounds its whole numbers, if the model looks them up.

    It does if two neighbouring numbers reach a lookup as two ids, whatever comes between. Numbers
    that are scaled, or put in buckets, do not.
    """
    wires, columns = signature.input_wires, signature.columns
    for wire in wires:
        for column in (columns[name] for name in wire.columns):
            if is_rounded(column, wire.dtype) and _is_looked_up(column, wire, signature, looked_up):
                raise DataError(
                    f'Column "{column.name}" holds ids from {column.low:.0f} to {column.high:.0f}, '
                    f"but they reach the model as {wire.dtype}, which would give neighbouring ids "
                    f"one number. {remedy}"
                )


def _is_looked_up(column: Column, wire: Wire, signature: Signature, looked_up: LookedUp) -> bool:
    largest = np.array(extreme(column), wire.dtype)

    def ids_at(value: Array) -> list[Array]:
        return looked_up(rows_of(signature, lambda c: value if c.name == column.name else c.low))

    with suppress(Exception):  # a model that fails on these rows shows nothing
        pairs = zip(ids_at(largest), ids_at(np.nextafter(largest, 0 * largest)), strict=True)
        return any((one != other).any() and not (one % 1).any() for one, other in pairs)
    return False


def extreme(column: Column) -> float:
    """The column's value that is furthest from 0."""
    return max(column.low, column.high, key=abs)


def rows_of(signature: Signature, value_of: Callable[[Column], Any]) -> list[Array]:
    """Two rows for each input wire, with one value throughout each column of numbers."""
    return [_rows(wire, signature, value_of) for wire in signature.input_wires]


def _rows(wire: Wire, signature: Signature, value_of: Callable[[Column], Any]) -> Array:
    if wire.dtype == "string":
        return np.full((2, *wire.shape), "", object)
    columns = [signature.columns[each] for each in wire.columns]
    values = [value_of(column) for column in columns]
    if len(columns) == 1:
        return np.full((2, *wire.shape), values[0], wire.dtype)
    row = np.repeat(
        np.array(values, "float64"), [np.prod(column.shape, dtype="int64") for column in columns]
    )
    return np.stack([row, row]).reshape(2, *wire.shape).astype(wire.dtype)
