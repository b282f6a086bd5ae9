"""Errors in the words of a job."""

import re

from cerebro.jobs.schema import Backend, Data, Search, Table
from cerebro.usercode.tracebacks import condensed

_TABLES: dict[str, type[Table]] = {"data": Data, "search": Search, "backend": Backend}
_TERMS = {
    r"\bfeature_columns\b": "data.features",
    r"\blabel_columns\b": "data.labels",
    r"\bevaluation_metric\b": "search.metric",
    r"\bnum_(epochs|models)\b": r"search.\1",
    r'Pass missing="drop" to the search': 'Set missing = "drop" under [data]',
    r'Pass mode="max" or mode="min" to the search': 'Set mode = "max" or "min" under [search]',
    r"use another name": "use another name or --name",
    r'call load_result\(store, (".*")\)': r"run cerebro show STORE \1",
    r"Pass it: load_result\(.*\)\.": "Pass it: --estimator model.py:build",
    **{
        rf"^({'|'.join(table.model_fields)})(?= (must|is) )": rf"{name}.\1"
        for name, table in _TABLES.items()
    },
}


def in_job_terms(error: Exception) -> str:
    """An error's message, with a job's keys and the command's options for Python's names."""
    text = condensed(str(error))
    for pattern, term in _TERMS.items():
        text = re.sub(pattern, term, text)
    return text
