"""Columns that lie in the names of folders, as in `year=2026/part-0.parquet`."""

import re
from collections.abc import Callable, Iterable
from urllib.parse import unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES: dict[str, tuple[re.Pattern[str], Callable[[str], object]]] = {
    "int64": (re.compile(r"-?\d{1,18}"), int),
    "double": (re.compile(r"-?\d{1,15}(\.\d+)?([eE][-+]?\d+)?"), float),
    "bool": (re.compile("true|false", re.IGNORECASE), str.lower),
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


def key_types(
    files: Iterable[str], is_named: Callable[[str], bool] = lambda key: False
) -> dict[str, str]:
    """Gives each key an Arrow type. It holds numbers only if those print as the folders are named.

    A key that `is_named` by a search may have leading zeros, as `month=01` has, if no two merge.
    """
    return {key: _choose_type(texts, is_named(key)) for key, texts in _values(files).items()}


def read_key(text: str | None, kind: str) -> pa.Scalar:
    return pa.scalar(text, pa.string()).cast(kind)


def _values(files: Iterable[str]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = {}
    for file in files:
        for key, value in keys_in(file).items():
            values.setdefault(key, set()).update(() if value is None else [value])
    return values


def _choose_type(texts: set[str], is_named: bool) -> str:
    for kind, (form, convert) in _TYPES.items():
        if all(map(form.fullmatch, texts)):
            values = {text: convert(text) for text in texts}
            is_exact = all(str(value).lower() == text.lower() for text, value in values.items())
            is_distinct = len(set(values.values())) == len(texts)
            return kind if is_exact or (is_named and is_distinct) else "string"
    return "string"
