"""Columns that lie in the names of folders, as in `year=2026/part-0.parquet`."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES = {
    "int64": re.compile(r"-?\d{1,18}"),
    "double": re.compile(r"-?\d{1,15}(\.\d+)?([eE][-+]?\d+)?"),
    "bool": re.compile("true|false", re.IGNORECASE),
}


def is_hidden(file: str) -> bool:
    """Whether a name in a path starts with "." or "_", unless it is a folder such as `_key=1`."""
    *folders, name = file.split("/")
    plain = (folder for folder in folders if not (folder.startswith("_") and "=" in folder))
    return any(part.startswith((".", "_")) for part in (*plain, name))


def keys_in(file: str) -> dict[str, str | None]:
    """The columns that a file's path gives, with their values as text."""
    pairs = (part.partition("=") for part in file.split("/")[:-1])
    return {unquote(k): None if v == _NULL else unquote(v) for k, equals, v in pairs if equals}


def key_types(files: Iterable[str]) -> dict[str, str]:
    """The first Arrow type that holds all of a key's values, for each key."""
    return {key: _choose_type(texts) for key, texts in _values(files).items()}


def find_merged_folders(files: Iterable[str]) -> Iterator[list[str]]:
    """Groups of folders whose names spell one number, as `v=1.1` and `v=1.10` do."""
    for key, texts in _values(files).items():
        if number := {"int64": int, "double": float}.get(_choose_type(texts)):
            spellings: dict[float, list[str]] = {}
            for text in sorted(texts):
                spellings.setdefault(number(text), []).append(f"{key}={text}")
            yield from (group for group in spellings.values() if len(group) > 1)


def _values(files: Iterable[str]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for file in files:
        for key, value in keys_in(file).items():
            values.setdefault(key, set()).update(() if value is None else [value])
    return values


def _choose_type(texts: set[str]) -> str:
    return next((t for t, form in _TYPES.items() if all(map(form.fullmatch, texts))), "string")
