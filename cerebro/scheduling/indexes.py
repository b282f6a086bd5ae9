"""Indexes over a search's trials, so that a decision need not look at every trial.

An index is worked out from the state and is never stored, so a resumed search has the same ones.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile
from typing import Any, TypeVar

from cerebro.scheduling.trial import TrialRecord


class Index(ABC):
    """Something about all trials that can be kept true one trial at a time."""

    @abstractmethod
    def update(self, trial: TrialRecord) -> None:
        """Takes in a new or a changed trial, in place of whatever it had of that trial."""


IndexT = TypeVar("IndexT", bound=Index)


class Indexes:
    """One search's indexes. Each is made when first asked for, and then told only of changes."""

    def __init__(self, trials: list[TrialRecord]) -> None:
        self._trials = trials
        self._changes = 0
        self._changed_at = OrderedDict[int, int]()  # by trial, with the latest last
        self._made: dict[Hashable, tuple[Any, int]] = {}  # each with the changes that it has seen

    def note_change(self, trial: int) -> None:
        self._changes += 1
        self._changed_at[trial] = self._changes
        self._changed_at.move_to_end(trial)

    def clear(self) -> None:
        """Drops every index, after a change that may bear on all trials."""
        self._made.clear()

    def get(self, kind: Callable[..., IndexT], *arguments: Hashable) -> IndexT:
        """The index `kind(*arguments)`, up to date until the next event."""
        key = kind, arguments
        index: IndexT
        index, seen = self._made.get(key) or (kind(*arguments), 0)
        for trial, _ in takewhile(lambda each: each[1] > seen, reversed(self._changed_at.items())):
            index.update(self._trials[trial])
        self._made[key] = index, self._changes
        return index


class SortedTrials(Index):
    """Trials in order of `key(*arguments, trial)` and then of id, less those whose key is None."""

    def __init__(self, key: Callable[..., float | None], *arguments: Any) -> None:
        self._key = key
        self._arguments = arguments
        self._entries: list[tuple[float, int, TrialRecord]] = []
        self.keys: dict[int, float] = {}  # by id

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[TrialRecord]:
        return (trial for _, _, trial in self._entries)

    def __reversed__(self) -> Iterator[TrialRecord]:
        return (trial for _, _, trial in reversed(self._entries))

    def __getitem__(self, rank: int) -> TrialRecord:
        return self._entries[rank][2]

    @property
    def first(self) -> TrialRecord | None:
        return self[0] if self._entries else None

    def rank(self, trial: TrialRecord) -> int:
        """How many trials come before this one, which must be among them."""
        return bisect_left(self._entries, (self.keys[trial.id], trial.id))

    def count_below(self, key: float) -> int:
        return bisect_left(self._entries, (key,))

    def update(self, trial: TrialRecord) -> None:
        key = self._key(*self._arguments, trial)
        if key == self.keys.get(trial.id):
            return
        if trial.id in self.keys:
            del self._entries[self.rank(trial)], self.keys[trial.id]
        if key is not None:
            self.keys[trial.id] = key
            insort(self._entries, (key, trial.id, trial))
