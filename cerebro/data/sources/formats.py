"""Paths that a user has said more about: `CSV`, `Delta` and `Images`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, date, datetime
from typing import Any, Literal

from cerebro.checks import check_integer, listed, one_of
from cerebro.credentials import hide_credentials
from cerebro.errors import ConfigError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Stored:
    """A table that lies in files, at a local or remote path."""

    path: PathLike

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise ConfigError(f"{type(self).__name__} needs a path; got {self.path!r}.")

    def __repr__(self) -> str:
        shown = (f"{name}={hide_credentials(value)!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class CSV(Stored):
    """A CSV file, or a folder of them, with whatever Cerebro should not work out for itself.

    Args:
        path: A file or a folder.
        sep: The character between fields.
        encoding: One of Python's encodings, such as "cp1252", for a file that is not in Unicode.
        decimal: The mark before decimals, "." or ",". The other then stands between thousands.
        dayfirst: Whether a date such as 01/02/2026 has its day before its month.
        names: The columns' names, for a file that has no header.

    >>> search.fit(CSV("sales.csv", sep=";", decimal=","))
    """

    _: KW_ONLY
    sep: str | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    dayfirst: bool | None = None
    names: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        sep = self.sep
        if sep is not None and (not isinstance(sep, str) or len(sep) != 1 or sep in '"\r\n'):
            raise ConfigError(f'sep must be one character, such as ";" or a tab; got {sep!r}.')
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise ConfigError(
                f'encoding must name an encoding, such as "cp1252"; got {self.encoding!r}.'
            ) from None
        one_of("decimal", self.decimal, (".", ",", None))
        one_of("dayfirst", self.dayfirst, (True, False, None))
        if self.names is not None:
            object.__setattr__(self, "names", _check_names(self.names))


@dataclass(frozen=True, repr=False)
class Delta(Stored):
    """A Delta table, at its latest version or at an earlier one.

    Args:
        path: The table's folder, which holds `_delta_log`.
        version: A version's number.
        timestamp: A time, for the version that was then the latest: a `datetime`, a date, or text
            such as "2026-03-01T08:00+01:00". With no zone, it is in UTC.

    >>> search.fit(Delta("s3://lake/clicks", version=12))
    """

    _: KW_ONLY
    version: int | None = None
    timestamp: datetime | date | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.version is not None and self.timestamp is not None:
            raise ConfigError("Delta takes a version or a timestamp, not both.")
        if self.version is not None:
            object.__setattr__(self, "version", check_integer("Delta's version", self.version, 0))
        if self.timestamp is not None:
            object.__setattr__(self, "timestamp", _in_utc(self.timestamp))


@dataclass(frozen=True, repr=False)
class Images(Stored):
    """A folder with a folder of images for each class, as a table.

    Its columns are "image" (each file's bytes), "label" (the name of the class's folder) and
    "path". Images that lie in no class's folder have no label, which suits `transform`.

    >>> GridSearch(backend, store, build, space, 5, feature_columns="image").fit(Images("flowers"))
    """


def _check_names(names: Any) -> tuple[str, ...]:
    own = () if isinstance(names, str) or not hasattr(names, "__iter__") else tuple(names)
    if not own or not all(isinstance(name, str) and name for name in own):
        raise ConfigError(f'names must be a list, such as ["label", "text"]; got {names!r}.')
    if twice := [name for name, count in Counter(own).items() if count > 1]:
        raise ConfigError(f"names has {listed(twice)} twice. Give each column its own name.")
    return own


def _in_utc(timestamp: Any) -> datetime:
    try:
        time = datetime.fromisoformat(
            timestamp.isoformat() if isinstance(timestamp, date) else timestamp
        )
    except (TypeError, ValueError):
        raise ConfigError(
            'Delta\'s timestamp must be a datetime, or text such as "2026-03-01T08:00"; got '
            f"{timestamp!r}."
        ) from None
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
