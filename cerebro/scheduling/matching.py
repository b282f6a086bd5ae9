"""Pairing idle workers with the trials that need their partitions."""

import heapq
import math
import random
from collections.abc import Iterable, Iterator
from functools import lru_cache

from cerebro.events import HopKind, split_of
from cerebro.scheduling.ownership import Ownership
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed

Seats = dict[int, list[int]]
"""The workers of one hop, each with its partitions. Only a data-parallel epoch has several."""


class Matcher:
    """Gives ready trials to idle workers.

    It is greedy, with the longest remaining work first, judged by measured hop times.
    """

    def __init__(self, state: SearchState, ownership: Ownership) -> None:
        self._state = state
        self._ownership = ownership
        self._seconds: dict[int, float] = {}  # of a training hop, by trial
        self._last_worker: dict[int, int] = {}
        self._entries: dict[int | None, tuple[float, int, int]] = {}

    def observe(self, trial: int, kind: HopKind, worker: int, seconds: float) -> None:
        """Notes where a trial's hop ran, and how long it took."""
        self._last_worker[trial] = worker
        if kind == "train":  # the least, because a worker's first hop also optimises the graph
            self._seconds[trial] = min(seconds, self._seconds.get(trial, math.inf))

    def forget(self, trial: int | None = None) -> None:
        """Drops a changed trial's entry; or with none, every entry, since ownership has changed."""
        if trial is None:
            self._entries.clear()
        self._entries.pop(trial, None)

    def match(self, idle: list[int], ready: list[int]) -> Iterator[tuple[TrialRecord, Seats]]:
        """Yields trials with their workers, until no idle worker can serve a ready trial."""
        free, known = sum(1 << worker for worker in idle), self._entries.get
        queue = [
            entry for trial in ready if (entry := known(trial) or self._entry(trial))[2] & free
        ]
        heapq.heapify(queue)
        while queue and free:
            _, number, workers = heapq.heappop(queue)
            trial = self._state.trials[number]
            if trial.needs_team:
                if workers & free == workers:
                    yield trial, self._team()
                free &= ~workers  # if some are busy the others wait, or it would never have all
            elif workers := workers & free:
                worker = self._last_worker.get(number, 0)  # it still has the trial's state loaded
                if not workers >> worker & 1:
                    worker = (workers & -workers).bit_length() - 1
                free ^= 1 << worker
                partition = next(p for p, w in self._next_partitions(trial) if w == worker)
                yield trial, {worker: [partition]}

    def _team(self) -> Seats:
        workers = sorted(set(self._ownership.holders("train").values()))
        return {
            worker: sorted(self._ownership.partitions_of(worker, "train")) for worker in workers
        }

    def _entry(self, number: int) -> tuple[float, int, int]:
        """A trial's priority, its id, and a bit for each worker that can serve it."""
        trial = self._state.trials[number]
        owners = {worker for _, worker in self._next_partitions(trial)}
        workers = sum(1 << worker for worker in owners)
        self._entries[number] = -self._remaining(trial), number, workers
        return self._entries[number]

    def _remaining(self, trial: TrialRecord) -> float:
        """The work that a trial has left.

        Unmeasured trials go first, and so do those with only short hops left.
        """
        if trial.stage in ("finish", "rescore") or trial.id not in self._seconds:
            return math.inf
        hops = (trial.target - len(trial.epochs)) * len(self._state.layout.train.partitions)
        # A budget may end the search at any time, and trials should then be equally far along.
        seconds = 1 if self._state.limits.time_budget_s else self._seconds[trial.id]
        return (hops - len(trial.current.trained) + 1) * seconds

    def _next_partitions(self, trial: TrialRecord) -> Iterable[tuple[int, int]]:
        """The partitions that the trial may go to next, each with its worker."""
        assert trial.stage != "paused" and trial.stage != "ended"  # noqa: PT018
        split, settings = split_of(trial.stage), self._state.settings
        holders = self._ownership.holders(split)
        if trial.stage in ("begin", "finish"):
            return holders.items()
        if trial.needs_team:
            return (
                holders.items() if len(holders) == len(self._state.layout.train.partitions) else ()
            )
        if settings.visit_order == "fixed":
            count = len(self._state.layout.split(split).partitions)
            ring = _ring(settings.seed, len(trial.epochs), count)
            wanted = ring[(trial.id + len(trial.met)) % count]
            return [(wanted, holders[wanted])] if wanted in holders else []
        met = set(trial.met)
        return (pair for pair in holders.items() if pair[0] not in met)


@lru_cache(maxsize=1024)
def _ring(seed: int, epoch: int, count: int) -> list[int]:
    """An epoch's fixed order of partitions.

    Trials go round one shuffled ring from different starts, so that they seldom collide.
    """
    rng = random.Random(derive_seed(seed, "visits", epoch))
    return sorted(range(count), key=lambda _: rng.random())
