"""What the commands print, and the files that they write."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cerebro.errors import ConfigError
from cerebro.usercode.tracebacks import condensed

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
}


def in_job_terms(error: Exception) -> str:
    """An error's message, with a job's keys and the command's options for Python's names."""
    text = condensed(str(error))
    for pattern, term in _TERMS.items():
        text = re.sub(pattern, term, text)
    return text


def print_json(value: Any) -> None:
    sys.stdout.write(as_json(value) + "\n")


def as_json(value: Any) -> str:
    """Strict JSON: null for a number that is not finite, and text for an object."""
    return json.dumps(_strict(value), default=str, allow_nan=False)


@contextmanager
def only_json() -> Iterator[Callable[[Any], None]]:
    """Gives the one way to standard output. All else goes to standard error, a JVM's lines too."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as kept:
        os.dup2(2, 1)

        def emit(value: Any) -> None:
            kept.write(as_json(value) + "\n")

        yield emit


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    if not path.parent.is_dir() or path.is_dir():
        raise ConfigError(f"--output must be a file in a folder that exists; got {path}.")
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
