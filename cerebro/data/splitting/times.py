"""A column of times, as numbers that sort as the times do."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.data.tensors.decoding import Array, plain
from cerebro.data.tensors.spellings import list_spellings, parse_spelt
from cerebro.errors import DataError

_ISO = "ISO8601"
_REMEDY = "Convert the column to dates, or write them like 2026-12-31."


def detect_spelling(name: str, column: Any) -> str | None:
    """The format of dates that are text; None for any other column.

    It refuses dates that can be read both with the day and with the month first.
    """
    column = plain(column)
    if not _is_text(column.type):
        return None
    texts = _present(name, column).unique()
    with suppress(ValueError):
        _parse(texts, _ISO)
        return _ISO
    first, readings = texts[0].as_py().strip(), {}
    for spelling in list_spellings(first):
        with suppress(ValueError):
            readings[_parse(texts, spelling).tobytes()] = spelling
    if len(readings) != 1:
        fault = "may have the day or the month first" if readings else "are in no one known form"
        raise DataError(f'The times in "{name}" {fault}; one is {first!r}. {_REMEDY}')
    return str(*readings.values())


def as_numbers(name: str, column: Any, spelling: str | None) -> Array:
    column = _present(name, plain(column))
    kind = column.type
    if spelling:
        try:
            return _parse(column, spelling)
        except ValueError as error:
            cause = str(error).partition(". ")[0]
            raise DataError(f'The times in "{name}" cannot be read: {cause}. {_REMEDY}') from None
    if pa.types.is_temporal(kind) and kind.bit_width <= 64:
        return np.asarray(column.view(f"int{kind.bit_width}").to_numpy())
    if pa.types.is_integer(kind):
        return np.asarray(column.to_numpy())
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return np.asarray(column.cast("float64").to_numpy())
    raise DataError(f'time needs a column of dates, times or numbers, but "{name}" holds {kind}.')


def _parse(texts: Any, spelling: str) -> Array:
    times = parse_spelt(pc.utf8_trim_whitespace(texts), spelling)
    if times.null_count:
        raise ValueError("some are empty")
    return np.asarray(times.view("int64").to_numpy())


def _present(name: str, column: Any) -> Any:
    if pc.any(pc.is_null(column, nan_is_null=True)).as_py():
        raise DataError(f'Some rows have no time in "{name}". Give them one, or leave them out.')
    return column


def _is_text(kind: pa.DataType) -> bool:
    return str(kind) in ("string", "large_string")
