"""What to do about nulls, NaNs and infinities."""

import math
import numbers
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from cerebro.checks import listed
from cerebro.errors import ConfigError

Rule = str | float
"""Either "error", "drop", one of the `STRATEGIES`, or a fill value."""

STRATEGIES = ("mean", "median", "most_frequent")
"""The ways to learn a fill from the training rows."""

_COMMANDS = ("error", "drop", *STRATEGIES)
_MISSPELT = (*_COMMANDS, "mode", "most frequent")  # none is meant as text to fill with


@dataclass(frozen=True)
class Missing:
    """A search's `missing` argument: a rule for all columns, or one for each named column."""

    default: Rule = "error"
    by_column: tuple[tuple[str, Rule], ...] = ()  # in order of name
    labels: frozenset[str] = frozenset()  # which a fill for all columns passes over

    @classmethod
    def of(cls, given: Any) -> "Missing":
        if isinstance(given, Mapping):
            rules = {str(name): _rule(rule, text=True) for name, rule in given.items()}
            return cls("error", tuple(sorted(rules.items())))
        return cls(_rule(given, text=False))

    def __str__(self) -> str:
        return repr(dict(self.by_column) or self.default)

    def rule(self, column: str) -> Rule:
        if self.default != "drop" and not self.by_column and column in self.labels:
            return "error"
        place = bisect_left(self.by_column, column, key=itemgetter(0))
        return dict(self.by_column[place : place + 1]).get(column, self.default)


def _rule(given: Any, text: bool) -> Rule:
    """A checked rule. Only a dict may fill with text, or a misspelt "drop" would become a value."""
    if isinstance(given, str) and given.strip().lower() in _MISSPELT:
        text = False
    if isinstance(given, str) and (text or given in _COMMANDS):
        return given
    if isinstance(given, numbers.Real) and math.isfinite(given):
        return int(float(given)) if float(given).is_integer() else float(given)
    raise ConfigError(
        f"missing must be {listed(_COMMANDS)}, a finite number to fill with, or a dict from "
        f'columns to any of those or to text, as in {{"sex": "unknown"}}; got {given!r}.'
    )
