"""A column of times, as numbers that sort as the times do."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.data.tensors.decoding import Array, plain
from cerebro.errors import DataError

_DAYS = ("%d/%m/%y", "%m/%d/%y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d-%b-%y", "%b %Y", "%b-%y")
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_OF_SPREADSHEETS = [day + hour for day in _DAYS for hour in _HOURS]  # which pandas does not guess
_ISO = "ISO8601"
_REMEDY = "Convert the column to dates, or write them like 2026-12-31."


def detect_spelling(name: str, column: Any) -> str | None:
    """The format of dates that are text; None for any other column.

    It refuses dates that can be read both with the day and with the month first.
    """
    column = plain(column)
    if not _is_text(column.type):
        return None
    from pandas.tseries.api import guess_datetime_format

    texts = _present(name, column).unique()
    with suppress(ValueError):
        _parse(texts, _ISO)
        return _ISO
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        first = texts[0].as_py().strip()
        guesses = [guess_datetime_format(first, dayfirst=way) for way in (False, True)]
    readings = {}
    for spelling in filter(None, [*guesses, *_OF_SPREADSHEETS]):
        with suppress(ValueError):
            _parse(texts[:1], spelling)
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
    import pandas as pd

    times = pd.to_datetime(pc.utf8_trim_whitespace(texts).to_pandas(), format=spelling, utc=True)
    if times.isna().any():
        raise ValueError("some are empty")
    return np.asarray(times.dt.as_unit("us").astype("int64"))


def _present(name: str, column: Any) -> Any:
    if pc.any(pc.is_null(column, nan_is_null=True)).as_py():
        raise DataError(f'Some rows have no time in "{name}". Give them one, or leave them out.')
    return column


def _is_text(kind: pa.DataType) -> bool:
    return str(kind) in ("string", "large_string")
