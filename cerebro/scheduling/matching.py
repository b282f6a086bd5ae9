"""Pairing idle workers with the trials that need their partitions."""

import math
import random
from collections.abc import Iterator
from functools import lru_cache

from cerebro.events import HopKind, split_of
from cerebro.scheduling.ownership import Ownership
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed


class Matcher:
    """Greedy, with the longest remaining work first, judged by measured hop times."""

    def __init__(self, state: SearchState, ownership: Ownership) -> None:
        self._state = state
        self._ownership = ownership
        self._seconds: dict[int, float] = {}  # of a training hop, by trial
        self._last_worker: dict[int, int] = {}

    def observe(self, trial: int, kind: HopKind, worker: int, seconds: float) -> None:
        self._last_worker[trial] = worker
        if kind == "train":  # the least, because a worker's first hop also optimises the graph
            self._seconds[trial] = min(seconds, self._seconds.get(trial, math.inf))

    def match(
        self, idle: list[int], ready: list[TrialRecord]
    ) -> Iterator[tuple[int, TrialRecord, int]]:
        """Yields worker, trial and partition, until no idle worker can serve a ready trial."""
        idle = list(idle)
        for trial in sorted(ready, key=self._remaining, reverse=True):
            if not idle:
                return
            # The worker that ran the trial last still has its state loaded.
            for worker in sorted(idle, key=lambda w: w != self._last_worker.get(trial.id)):
                partition = self._partition(trial, worker)
                if partition is not None:
                    idle.remove(worker)
                    yield worker, trial, partition
                    break

    def _remaining(self, trial: TrialRecord) -> float:
        """Unmeasured trials go first, and so do those with only short hops left."""
        if trial.stage in ("finish", "rescore") or trial.id not in self._seconds:
            return math.inf
        hops = (trial.target - len(trial.epochs)) * len(self._state.layout.train.partitions)
        return (hops - len(trial.current.trained) + 1) * self._seconds[trial.id]

    def _partition(self, trial: TrialRecord, worker: int) -> int | None:
        assert trial.stage != "paused" and trial.stage != "ended"  # noqa: PT018
        split = split_of(trial.stage)
        held = self._ownership.held(worker, split)
        if trial.stage in ("begin", "finish"):
            return held[0] if held else None
        settings = self._state.settings
        if settings.visit_order == "fixed":
            count = len(self._state.layout.split(split).partitions)
            ring = _ring(settings.seed, len(trial.epochs), count)
            wanted = ring[(trial.id + len(trial.met)) % count]
            return wanted if wanted in held else None
        return next((partition for partition in held if partition not in trial.met), None)


@lru_cache(maxsize=1024)
def _ring(seed: int, epoch: int, count: int) -> list[int]:
    """Trials go round one shuffled ring from different starts, so that they seldom collide."""
    rng = random.Random(derive_seed(seed, "visits", epoch))
    return sorted(range(count), key=lambda _: rng.random())
