"""Telling whether a search is the one in a store, and if not, how it differs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from cerebro.checks import listed
from cerebro.scheduling.state import SearchState
from cerebro.storage.formats import FORMAT

Parts = dict[str, str]
"""A fingerprint's values. A key with a colon, such as "space:lr", only explains a difference."""

PYTHON = "about:python"
"""The Python that digested the code. It matters only for code that has no source."""
VERSION = "about:format"
"""The store's format. It is absent from the fingerprints of format 1."""
TABLE = "about:table"
"""The digest of all of a table's columns; "data" is that of the search's own."""

_DEFAULTS = {"keep": "last", "warm_start": "None", "epochs_per_pass": "1"}
"""Parts that are left out at their defaults, so that searches from before them keep their own."""

_DIGESTS = {
    "scorer": "the Scorer's function",
    "space": "the search space",
    "data": "the data",
    "builder": "the builder's code, or a value that it uses",
}


@dataclass(frozen=True)
class Fingerprint:
    """Digests of all that defines a search, which tell whether a run may resume a stored one.

    `code_in_format` and `data_in_format_1` give the parts that earlier formats digested otherwise.
    They are called only for a stored search of such a format. The second gets that search's parts.
    """

    parts: Parts
    code_in_format: Callable[[int], Parts] = lambda version: {}
    data_in_format_1: Callable[[Parts], Parts] = lambda stored: {}

    def resembles(self, stored: Parts) -> bool:
        """Whether all but perhaps the data is the same. It reads no table."""
        own = self._as_for(stored)
        unread = () if VERSION in stored else ("data",)
        keys = [key for key in own | stored if ":" not in key and key not in unread]
        return all(own.get(key) == stored.get(key) for key in keys)

    def changes(self, stored: SearchState) -> list[str]:
        """How this differs from the stored search, as phrases. Parts that it lacks are skipped."""
        old, new = stored.fingerprint, self._as_for(stored.fingerprint)
        if VERSION not in old:
            new = new | self.data_in_format_1(old)
        if "searcher" in new:  # a server's resumed search has no parts to compare
            optional = _DEFAULTS | {"scorer": ""}
            old, new = optional | old, optional | new
        keys = [key for key in old if ":" not in key and new.get(key, old[key]) != old[key]]
        if "data" not in keys and stored.uses_unknown_columns and self.table_differs(old):
            keys.append("data")
        return [describe_change(key, old, new) for key in keys]

    def table_differs(self, stored: Parts) -> bool:
        """Whether any column of the table has changed, even one that the search does not name."""
        return TABLE in stored and self.parts.get(TABLE, stored[TABLE]) != stored[TABLE]

    def _as_for(self, stored: Parts) -> Parts:
        """The parts, with the code digested as in the `stored` fingerprint's format."""
        version = format_of(stored)
        return self.parts if version == FORMAT else self.parts | self.code_in_format(version)


def format_of(parts: Parts) -> int:
    return int(parts.get(VERSION, 1))


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def describe_change(part: str, old: Parts, new: Parts) -> str:
    if part not in _DIGESTS:
        return f"{part} (was {old[part]}, now {new[part]})"
    keys = [key for key in old | new if key.startswith(f"{part}:") and old.get(key) != new.get(key)]
    return _DIGESTS[part] + (f" ({listed(key.partition(':')[2] for key in keys)})" if keys else "")
