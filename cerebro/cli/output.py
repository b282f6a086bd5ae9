"""What the commands print, and the files that they write."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cerebro.errors import ConfigError
from cerebro.jobs.reports import as_json
from cerebro.storage.open_store import OpenStore


def open_existing(path: str) -> OpenStore:
    store = OpenStore(path)
    if not store.exists(store.prefix_path):
        raise ConfigError(f"There is no store at {store.prefix_path}.")
    return store


def say(line: str) -> None:
    sys.stdout.write(f"{line}\n")


def confirm(question: str, is_given: bool) -> bool:
    """Whether to go ahead. Without `--yes` it asks, if there is a terminal to answer."""
    answer = "y" if is_given else ""
    if not is_given and sys.stdin and sys.stdin.isatty():
        with suppress(EOFError):
            answer = input(f"{question} [y/N] ").strip().lower()
    if answer not in ("y", "yes"):
        say("Nothing was deleted. To delete without a question, pass --yes.")
    return answer in ("y", "yes")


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
