"""Pairing idle workers with the models that need their partitions."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Container, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from cerebro.events import Group, Hop, ModelKey, get_split
from cerebro.scheduling.matching.census import FULL_GROUP, Census
from cerebro.scheduling.matching.parties import Parties
from cerebro.scheduling.matching.ready_queue import ReadyEntry, ReadyQueue
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.ownership import Ownership
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed

_UNMEASURED_S = 1e12
"""A party's hop until one has been timed. Models begin before it goes, and so can join it."""

Allowed = Callable[[TrialRecord], bool]
"""Says whether a trial may have a hop now."""


class Match(NamedTuple):
    """The members of a group, and its workers with the partitions of each.

    Only a data-parallel epoch has several workers, and it has one member.
    """

    models: list[ModelRecord]
    seats: dict[int, list[int]]


class Matcher:
    """Gives ready models to idle workers.

    It is greedy, with the longest remaining work first, judged by measured hop times. Models that
    can fuse wait as a party, which has one entry, under its leader. A set of workers is an integer
    here, with a bit for each.
    """

    def __init__(
        self, state: SearchState, ownership: Ownership, census: Census, abreast: bool
    ) -> None:
        """With `abreast`, the party whose trials have had the fewest epochs goes first."""
        self._abreast = abreast
        self._state = state
        self._ownership = ownership
        self._census = census
        self._parties = Parties(census)
        self._arrivals: dict[ModelKey, ModelRecord] = {}  # ready, and yet to be put in a party
        self._seconds: dict[ModelKey, float] = {}  # of a training hop
        self._last_worker: dict[ModelKey, int] = {}
        self._ready = ReadyQueue()
        self._changed: set[ModelKey] = set()  # the models whose entries are out of date
        self._expected: dict[ModelKey, int] = {}  # the worker that fetches a model's state

    def observe(self, hop: Hop, worker: int, seconds: float) -> None:
        """Note where a hop ran, and how long it took."""
        self._last_worker[hop.key] = worker
        if hop.kind == "train":  # the least, because a worker's first hop also optimises the graph
            self._seconds[hop.key] = min(seconds, self._seconds.get(hop.key, math.inf))

    def forget(self, trial: int | None = None) -> None:
        """Drop a changed trial's entries; or with none, all, since ownership has changed."""
        if trial is None:
            self._ready, self._changed, self._expected = ReadyQueue(), set(), {}
        for number in self._state.active if trial is None else [trial]:
            for model in self._state.trials[number].models:
                self._census.count(model, self._seconds.get(model.key))
                self._drop(model.key)

    def _drop(self, key: ModelKey) -> None:
        """Take a model out of the queue until the next refresh, and its party with it."""
        keys = [key]
        self._arrivals.pop(key, None)
        if party := self._parties.get(key):
            self._parties.remove(party)
            keys = [model.key for model in party.models]
        self._dequeue(keys)
        self._changed.update(keys)

    def _dequeue(self, keys: Iterable[ModelKey]) -> None:
        for key in keys:
            self._ready.discard(key)
            self._expected.pop(key, None)

    def _list_members(self, leader: ModelKey, allowed: Allowed) -> list[ModelRecord]:
        """List the models of an entry that may have a hop now."""
        party = self._parties.get(leader)
        models = party.models if party else [self._state.get_model(leader)]
        return [model for model in models if allowed(self._state.trials[model.trial])]

    def needs_team(self, model: ModelRecord) -> bool:
        """Whether a model's next hop takes every worker that has a training partition."""
        return model.stage == "train" and self._state.trials[model.trial].parallel is not None

    def match(
        self,
        idle: list[int],
        running: Container[ModelKey],
        writing: Iterable[tuple[int, Hop]],
        allowed: Allowed,
    ) -> list[Match]:
        """Pair models with workers, until no idle worker can serve a ready model.

        Args:
            idle: The workers that are not computing.
            running: The models that have a hop under way.
            writing: The hops whose checkpoints are still being written, each with its worker.
            allowed: The trials that may have a hop now.
        """
        self._refresh(running)
        free, matches, taken = _bits(idle), list[Match](), set[ModelKey]()
        if self._arrivals and not self._will_all_begin(free, allowed):
            self._form_parties()
        entries: Iterable[ReadyEntry] = self._ready.best_for(lambda: free)
        if claims := sorted(self._list_claims(free, writing)):
            entries = heapq.merge(entries, claims)
        for _, key, workers in entries:
            members = self._list_members(key, allowed)
            if key in taken or not workers & free or not members:
                continue
            model = members[0]
            if key in running:
                free &= ~workers
            elif self.needs_team(model):
                if workers & free == workers:
                    matches.append(Match([model], self._seat_team()))
                    taken.add(key)
                free &= ~workers  # if some are busy the others wait, or it would never have all
            else:
                worker = self._choose_worker(model, workers & free)
                free ^= 1 << worker
                partition = next(p for p, w in self._next_partitions(model) if w == worker)
                matches.append(Match(members, {worker: [partition]}))
                taken.add(key)
        for key in taken:
            self._drop(key)
        return matches

    def _choose_worker(self, model: ModelRecord, workers: int) -> int:
        """Choose the worker that has the model's state, unless others wait for just that one."""
        worker = self._last_worker.get(model.key, 0)
        if not workers >> worker & 1:
            worker = _find_lowest(workers)
        others = workers ^ 1 << worker
        if model.stage == "finish" and others and self._ready.waits_for(worker, others):
            return _find_lowest(others)
        return worker

    def forecast(
        self, busy: Mapping[int, tuple[Group, float]], allowed: Allowed
    ) -> dict[int, ModelRecord]:
        """The model that each busy worker is likely to get next, unless one is expected already.

        `busy` gives each worker's present group, and when it got that. Call this after `match`.
        """
        taken = set(self._expected.values())
        ends = {
            worker: sent + sum(self._seconds.get(hop.key, 0) for hop in group)
            for worker, (group, sent) in busy.items()
            if worker not in taken
        }
        free, found = _bits(ends), {}
        entries = self._ready.best_for(lambda: free)
        for _, key, workers in entries:
            model = self._state.get_model(key)
            if key in self._expected or self.needs_team(model):
                continue
            if allowed(self._state.trials[model.trial]):
                worker = min((w for w in ends if (workers & free) >> w & 1), key=ends.__getitem__)
                free ^= 1 << worker
                self._expected[key], found[worker] = worker, model
        return found

    def _refresh(self, running: Container[ModelKey]) -> None:
        """Queue the models that have changed. Folds that fuse wait until all have begun."""
        for key in [key for key in self._changed if key not in running]:
            self._changed.remove(key)
            model = self._state.get_model(key)
            if model.trial not in self._state.active or model.stage in ("waiting", "ended"):
                continue
            if not self._may_join_party(model):
                self._enqueue(model, self._estimate_work(model))
            elif all(fold.stage != "begin" for fold in self._state.trials[model.trial].folds):
                self._arrivals[key] = model

    def _will_all_begin(self, free: int, allowed: Allowed) -> bool:
        """Whether each free worker is to begin a model. Parties are better sized after that."""
        best = itertools.islice(self._ready.best_for(lambda: free), free.bit_count())
        models = [model for entry in best for model in self._list_members(entry.model, allowed)]
        return sum(model.stage == "begin" for model in models) == free.bit_count()

    def _form_parties(self) -> None:
        arrivals, self._arrivals = self._arrivals, {}
        placed = self._parties.place(
            (model, (model.stage, len(model.visited), frozenset(self._next_partitions(model))))
            for _, model in sorted(arrivals.items())
        )
        self._dequeue(placed)
        for party in map(self._parties.get, placed):
            if party and party.leader not in self._ready.entries:
                self._enqueue(party.models[0], self._estimate_joint_work(party.models))

    def _enqueue(self, model: ModelRecord, work: float) -> None:
        workers = _bits({worker for _, worker in self._next_partitions(model)})
        self._ready.add(ReadyEntry(-work, model.key, workers))

    def _may_join_party(self, model: ModelRecord) -> bool:
        """Whether a model may hop with others. If its last hop was lost, it may be the cause."""
        fuses = self._census.get_key(model) is not None
        return fuses and not model.lost_hops and model.stage in ("train", "validate")

    def _list_claims(self, free: int, writing: Iterable[tuple[int, Hop]]) -> Iterable[ReadyEntry]:
        """List further entries, each of which is for one free worker.

        A model whose state the worker has fetched counts as one hop longer, unless models are so
        few that a change of order would leave a worker idle.

        A model whose checkpoint the worker is writing keeps its rank, if it could go on there. The
        worker then waits for the write, or the longest trial would wait for a shorter one's hop.
        """
        models = len(self._state.active) * (self._state.num_folds or 1)
        plenty = models >= 2 * len(self._ownership.present)
        for key, worker in self._expected.items() if plenty else ():
            if free >> worker & 1:
                rank = self._ready.entries[key].rank - self._seconds.get(key, 0)
                yield ReadyEntry(rank, key, 1 << worker)
        for worker, hop in writing:
            if free >> worker & 1 and hop.kind != "finish":
                model = self._state.get_model(hop.key)
                unmet = set(self._ownership.get_partitions(worker, hop.split)) - set(model.visited)
                if hop.kind == "begin" or hop.last or unmet - {hop.partition}:
                    rank = -self._estimate_work(model, more_hops=hop.kind == "train")
                    yield ReadyEntry(rank, hop.key, 1 << worker)

    def _seat_team(self) -> dict[int, list[int]]:
        workers = sorted(set(self._ownership.holders("train").values()))
        return {
            worker: sorted(self._ownership.get_partitions(worker, "train")) for worker in workers
        }

    def _estimate_work(self, model: ModelRecord, more_hops: int = 0) -> float:
        """Estimate the work that a model has left, after `more_hops` of training.

        Unmeasured models go first, and so do those with only short hops left.
        """
        if model.stage in ("finish", "rescore") or model.key not in self._seconds:
            return math.inf
        # A budget may end the search at any time, and trials should then be equally far along.
        seconds = 1 if self._state.limits.time_budget_s else self._seconds[model.key]
        return (self._count_hops_left(model) - more_hops) * seconds

    def _estimate_joint_work(self, models: list[ModelRecord]) -> float:
        """Estimate the work that a party has left.

        One that lacks members counts for less, so that it is likely to wait until others come by.
        """
        key = self._census.get_key(models[0])
        assert key is not None
        usual = self._census.get_family(key).seconds
        if usual is None:
            return _UNMEASURED_S * len(models)
        if self._abreast:
            return self._state.limits.num_epochs - min(len(model.epochs) for model in models)
        fullness = min(1, len(models) / min(FULL_GROUP, self._census.choose_size(key)))
        if self._state.limits.time_budget_s:
            return fullness * max(map(self._count_hops_left, models))
        return fullness * usual * sum(map(self._count_hops_left, models))

    def _count_hops_left(self, model: ModelRecord) -> int:
        """Count a model's hops of training up to its target, and one for all else."""
        epochs = self._state.trials[model.trial].target - len(model.epochs)
        return epochs * len(self._state.layout.train.partitions) - len(model.current.trained) + 1

    def _next_partitions(self, model: ModelRecord) -> Iterable[tuple[int, int]]:
        """The partitions that the model may go to next, each with its worker."""
        assert model.stage != "waiting" and model.stage != "ended"  # noqa: PT018
        split, settings = get_split(model.stage), self._state.settings
        holders = self._ownership.holders(split)
        if model.stage in ("begin", "finish"):
            return holders.items()
        if self.needs_team(model):
            is_complete = len(holders) == len(self._state.layout.train.partitions)
            return holders.items() if is_complete else ()
        if settings.in_order:
            wanted = len(model.visited)
        elif settings.visit_order == "fixed":
            count = len(self._state.layout.split(split).partitions)
            ring = _ring(settings.seed, len(model.epochs), count)
            wanted = ring[(sum(model.key) + len(model.visited)) % count]
        else:
            visited = set(model.visited)
            return (pair for pair in holders.items() if pair[0] not in visited)
        return [(wanted, holders[wanted])] if wanted in holders else []


def _bits(workers: Iterable[int]) -> int:
    return sum(1 << worker for worker in workers)


def _find_lowest(workers: int) -> int:
    return (workers & -workers).bit_length() - 1


@lru_cache(maxsize=1024)
def _ring(seed: int, epoch: int, count: int) -> list[int]:
    """An epoch's fixed order of partitions.

    Trials go round one shuffled ring from different starts, so that they seldom collide.
    """
    rng = random.Random(derive_seed(seed, "visits", epoch))
    return sorted(range(count), key=lambda _: rng.random())
