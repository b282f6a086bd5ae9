"""The models that wait for a worker, in order of priority."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cerebro.events import ModelKey


class ReadyEntry(NamedTuple):
    """A waiting model. The lowest `rank` goes first. `workers` has a bit for each that suits it."""

    rank: float
    model: ModelKey
    workers: int


class ReadyQueue:
    """Entries, grouped by the workers that suit them, so that a search skips whole groups."""

    def __init__(self) -> None:
        self.entries: dict[ModelKey, ReadyEntry] = {}
        self._groups: dict[int, list[ReadyEntry]] = {}

    def add(self, entry: ReadyEntry) -> None:
        self.entries[entry.model] = entry
        insort(self._groups.setdefault(entry.workers, []), entry)

    def discard(self, model: ModelKey) -> None:
        if entry := self.entries.pop(model, None):
            group = self._groups[entry.workers]
            del group[bisect_left(group, entry)]
            if not group:
                del self._groups[entry.workers]

    def waits_for(self, worker: int, instead_of: int) -> bool:
        """Whether some entry suits this worker, and none of those others."""
        return any(suited >> worker & 1 and not suited & instead_of for suited in self._groups)

    def best_for(self, free: Callable[[], int]) -> Iterator[ReadyEntry]:
        """The entries that suit a free worker, best first. Workers may be taken meanwhile."""
        workers = free()
        heads = [group[0] for suited, group in self._groups.items() if suited & workers]
        heapq.heapify(heads)
        while heads and (workers := free()):
            entry = heapq.heappop(heads)
            if entry.workers & workers:
                yield entry
                group = self._groups[entry.workers]
                if (after := bisect_left(group, entry) + 1) < len(group):
                    heapq.heappush(heads, group[after])
