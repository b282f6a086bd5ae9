"""What the commands print, and the files that they write."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cerebro.errors import ConfigError
from cerebro.jobs.reports import as_json


def print_json(value: Any) -> None:
    sys.stdout.write(as_json(value) + "\n")


@contextmanager
def only_json() -> Iterator[Callable[[Any], None]]:
    """Yield a function that prints JSON, which is then the only way to standard output.

    All else goes to standard error, a JVM's lines too.
    """
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as kept:
        os.dup2(2, 1)

        def emit(value: Any) -> None:
            kept.write(as_json(value) + "\n")

        yield emit


@contextmanager
def replace_when_written(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    if not path.parent.is_dir() or path.is_dir():
        raise ConfigError(f"--output must be a file in a folder that exists; got {path}.")
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
