"""Telling whether a search is the one in a store, and if not, how it differs."""

import sys
from dataclasses import dataclass

from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.scheduling.state import SearchState

Parts = dict[str, str]
"""A fingerprint's values. A key with a colon, such as "space:lr", only explains a difference."""

PYTHON = "about:python"
"""The Python that digested the code. It matters only for code that has no source."""
TABLE = "about:table"
"""The digest of all of a table's columns; "data" is that of the search's own."""
PREDICT = "scorer:predict"
"""The digest of a Scorer's `predict`, which may read any column."""

ALSO = "also:"
"""Stands before the key of a second value that counts as the same, such as a changed default."""

_DIGESTS = {
    "scorer": "the Scorer's function",
    "space": "the search space",
    "data": "the data",
    "builder": "the builder's code, or a value that it uses",
}


class OtherSearch(ConfigError):
    """The search differs from the stored one of its name."""


@dataclass(frozen=True)
class Fingerprint:
    """Digests of all that defines a search, which tell whether a run may resume a stored one.

    A part that either lacks is not compared: a server resumes a search without its table.
    """

    parts: Parts

    def resembles(self, stored: Parts) -> bool:
        """Whether it has every part of the stored fingerprint, with the same value."""
        keys = (key for key in stored if ":" not in key)
        return all(key in self.parts and not self.differs_in(key, stored) for key in keys)

    def describe_changes(self, stored: SearchState) -> list[str]:
        """How this differs from the stored search, as phrases."""
        old = stored.fingerprint
        keys = [key for key in old if ":" not in key and self.differs_in(key, old)]
        may_use_any = stored.uses_unknown_columns or PREDICT in old
        if "data" not in keys and may_use_any and self.differs_in(TABLE, old):
            keys.append("data")
        return [describe_change(key, old, self.parts) for key in keys]

    def differs_in(self, key: str, stored: Parts) -> bool:
        if key not in stored or key not in self.parts:
            return False
        return self.parts[key] not in (stored[key], stored.get(f"{ALSO}{key}"))


def refuse_changes(name: str, changes: list[str]) -> None:
    """Raise an error that lists how a search differs from the stored one, if it does."""
    if changes:
        raise OtherSearch(
            f'The store already has a search named "{name}", and this one differs from it in '
            f"{'; and in '.join(changes)}. To resume it, undo that. To start afresh, use another "
            f'name, or overwrite=True. To read it, call load_result(store, "{name}").'
        )


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def describe_change(part: str, old: Parts, new: Parts) -> str:
    if part not in _DIGESTS:
        return f"{part} (was {old[part]}, now {new[part]})"
    keys = [key for key in old | new if key.startswith(f"{part}:") and old.get(key) != new.get(key)]
    return _DIGESTS[part] + (f" ({listed(key.partition(':')[2] for key in keys)})" if keys else "")
