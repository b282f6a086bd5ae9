"""Errors in the words of a job."""

import re

from cerebro.credentials import hide_credentials
from cerebro.jobs.schema import KEYS, Backend, Data, Search, Table
from cerebro.usercode.tracebacks import HEADER, condensed

_TABLES: dict[str, type[Table]] = {"data": Data, "search": Search, "backend": Backend}
_TERMS = {
    r'Pass missing="drop" to the search': 'Set missing = "drop" under [data]',
    r'Pass mode="max" or mode="min" to the search': 'Set mode = "max" or "min" under [search]',
    r"CSV\(path, (\w+)=([^)]*)\)": r"\1 = \2",
    r"([Pp]ass) ((sep|encoding|decimal|names) = .*)\.": r"\1 \2 under [data], or --\3 to predict.",
    r"Pass it as Images\(path\).*": 'Set format = "images" under [data], or --format for predict.',
    r"use another name": "use another name or --name",
    r'call load_result\(store, (".*")\)': r"run cerebro show STORE \1",
    r"Pass it: load_result\(.*\)\.": "Pass it: --estimator model.py:build",
    **{
        rf"^({'|'.join(table.model_fields)})(?= (must|is) )": rf"{name}.\1"
        for name, table in _TABLES.items()
    },
}
# What stands in quotes or in a path is the user's own word.
_NAME = re.compile(rf"""(?:"[^"\n]*")|(?<![\w'./-])({"|".join(KEYS)})(?![\w'/-]|\.\w)""")


def in_job_terms(error: Exception | str) -> str:
    """A message, with a job's keys and the command's options for Python's names."""
    text, header, traceback = hide_credentials(str(error)).partition(HEADER)
    for pattern, term in _TERMS.items():
        text = re.sub(pattern, term, text)
    text = _NAME.sub(lambda found: KEYS.get(found[1], found[0]), text)
    return text + condensed(header + traceback)
