"""The ways in which people and spreadsheets write dates, other than ISO 8601."""

import warnings
from contextlib import suppress
from typing import Any

import pyarrow as pa

_DAYS = ("%d/%m/%y", "%m/%d/%y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d-%b-%y", "%b %Y", "%b-%y")
_HOURS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_OF_SPREADSHEETS = [day + hour for day in _DAYS for hour in _HOURS]  # which pandas does not guess


def list_spellings(text: str, dayfirst: bool | None = None) -> list[str]:
    """Lists the formats, as for `strptime`, that read this date. Nobody writes 12.31.2026."""
    from pandas.tseries.api import guess_datetime_format

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        guesses = [guess_datetime_format(text, dayfirst=way) for way in (False, True)]
    ruled_out = {None: "%m.%d", True: "%m?%d", False: "%d?%m"}[dayfirst]
    starts = (*(ruled_out.replace("?", mark) for mark in "/-. "), *(f"%Y{m}%d" for m in "/-."))
    found = []
    for spelling in dict.fromkeys(filter(None, [*guesses, *_OF_SPREADSHEETS])):
        with suppress(ValueError):
            parse_spelt(pa.array([text]), spelling)
            found += [] if spelling.startswith(starts) else [spelling]
    return found


def parse_spelt(texts: Any, spelling: str) -> pa.Array:
    """Parses text as timestamps in UTC. Raises a `ValueError` if some is spelt otherwise."""
    import pandas as pd

    times = pd.to_datetime(texts.to_pandas(), format=spelling, utc=True)
    return pa.array(times.dt.tz_localize(None).dt.as_unit("us"))
