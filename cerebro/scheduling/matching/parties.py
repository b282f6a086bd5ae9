"""Keeping the models that wait for a worker in the groups that they will hop in."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from cerebro.events import ModelKey
from cerebro.scheduling.matching.census import FULL_GROUP, Census
from cerebro.scheduling.model_record import ModelRecord

SLACK = 1.25
"""A party is cut up once it has this many times its size, which varies a little all the time."""


@dataclass(eq=False)
class Party:
    """Ready models with one key, which have the same `way` ahead of them in their pass."""

    models: list[ModelRecord]
    way: Hashable

    @property
    def leader(self) -> ModelKey:
        return self.models[0].key


class Parties:
    """The waiting parties. Models that have hopped together stay together, if their ways do.

    A small party joins another that waits for the same partitions, and one that has grown too
    large for the work that is left is cut up. Nobody waits for company. A trial's folds end each
    epoch together, so they are kept in one party where it has room.
    """

    def __init__(self, census: Census) -> None:
        self._census = census
        self._by_member: dict[ModelKey, Party] = {}
        self._by_way = defaultdict[Hashable, list[Party]](list)
        self._labels: dict[ModelKey, int] = {}  # equal for models that were last in one party
        self._new_labels = itertools.count()

    def get(self, model: ModelKey) -> Party | None:
        return self._by_member.get(model)

    def remove(self, party: Party) -> None:
        self._by_way[party.way].remove(party)
        if not self._by_way[party.way]:
            del self._by_way[party.way]
        for model in party.models:
            del self._by_member[model.key]

    def place(self, arrivals: Iterable[tuple[ModelRecord, Hashable]]) -> set[ModelKey]:
        """Put models, each with its way, in parties. Returns all models of those that changed."""
        companies = defaultdict[tuple[str, Hashable, int], list[ModelRecord]](list)
        for model, way in arrivals:
            label = self._labels.get(model.key, ~model.trial)  # at first, each trial has its own
            companies[str(model.group_key), way, label].append(model)
        changed = set[ModelKey]()
        for (key, way, _), models in companies.items():
            size, most = self._census.choose_size(key), self._census.get_family(key).most
            if len(models) > min(most, SLACK * size):
                parts = _cut(models, size)
            else:
                parts = [self._join(models, (key, way), size)]
            for part in parts:
                self._add(Party(part, (key, way)))
                changed.update(model.key for model in part)
        return changed

    def _join(self, models: list[ModelRecord], way: Hashable, size: int) -> list[ModelRecord]:
        """Return the models, with those of the smallest waiting party if both gain by that."""
        if len(models) >= size or way not in self._by_way:
            return models
        other = min(self._by_way[way], key=lambda party: len(party.models))
        sizes = len(models), len(other.models)
        if sum(sizes) > size or min(sizes) >= FULL_GROUP:
            return models
        self.remove(other)
        return sorted(other.models + models, key=lambda model: model.key)

    def _add(self, party: Party) -> None:
        self._by_way[party.way].append(party)
        label = next(self._new_labels)
        for model in party.models:
            self._by_member[model.key], self._labels[model.key] = party, label


def _cut(models: list[ModelRecord], size: int) -> list[list[ModelRecord]]:
    """Cut models into even parts of at most `size`, between trials if their folds fit in one."""
    blocks = [list(folds) for _, folds in itertools.groupby(models, lambda model: model.trial)]
    if max(map(len, blocks)) > size:
        blocks = [[model] for model in models]
    count = math.ceil(len(blocks) / (size // max(map(len, blocks))))
    ends = [len(blocks) * part // count for part in range(count + 1)]
    return [list(itertools.chain(*blocks[start:end])) for start, end in itertools.pairwise(ends)]
