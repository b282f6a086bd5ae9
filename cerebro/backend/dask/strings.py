"""Catching the arrays and records that Dask has turned into text."""

import re
from collections.abc import Sequence

import dask
import pandas as pd

from cerebro.errors import DataError

_PRINTED_ARRAY = re.compile(
    r"\[[\[\s]*(-?(\d|nan|inf)|True|False|np\.|array\().*\]|\[*\{'[^']*': .*\}\]*", re.DOTALL
)


def columns_at_risk(names: Sequence[str]) -> Sequence[str]:
    """The columns that Dask may have made text: all of `names`, unless it is told not to."""
    return () if dask.config.get("dataframe.convert-string", None) is False else names


def refuse_printed_arrays(names: Sequence[str], part: pd.DataFrame) -> pd.DataFrame:
    """`part` itself. Raises a DataError if a column in `names` has arrays that became text.

    Unless it is told not to, Dask turns every column of objects into text as it loads it.
    """
    wanted = set(names)
    for name, column in part.items():
        if str(name) in wanted and isinstance(column.dtype, pd.StringDtype):
            sample = column.head(100).dropna().tolist()
            if sample and all(map(_PRINTED_ARRAY.fullmatch, sample)):
                raise DataError(
                    f'Column "{name}" holds text such as {sample[0][:40]!r}, which is what Dask '
                    "makes of arrays and records. Call "
                    'dask.config.set({"dataframe.convert-string": False}) before you make the '
                    "DataFrame."
                )
    return part
