"""Counting the active models that can fuse, and so how large their groups should be."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from cerebro.events import ModelKey
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.state import SearchState

MAX_GROUP = 32
GROUP_BYTES = 32 << 20
"""The most that a group's states may take as they begin. Optimizers add to that later."""

FULL_GROUP = 8
"""A group of this many has most of what fusing gains."""

GROUPS_A_WORKER = 2
"""The work is cut into about this many groups for each worker, so that spare ones fill gaps."""


@dataclass
class Family:
    """The models that have one key."""

    active: set[ModelKey] = field(default_factory=set)
    known: set[ModelKey] = field(default_factory=set)  # also those that have paused or ended
    seconds: float | None = None  # the least that a member's hop of training has taken
    fuses: bool | None = None  # whether any has been fused; None until one has trained
    most: int = MAX_GROUP  # that a worker's memory holds
    largest_trained: int = 1


class Census:
    """Keeps running totals of the active models, so that no question takes longer with more.

    Attributes:
        spared: How many fewer models are active, if those that fill a group count as one.
    """

    def __init__(self, state: SearchState, workers: int, needs_proof: bool) -> None:
        """With `needs_proof`, models spare nothing until one with their key has been fused."""
        self._state, self._needs_proof = state, needs_proof
        self._workers = min(workers, len(state.layout.train.partitions))
        self._families = defaultdict[str, Family](Family)
        self._keys: dict[ModelKey, str] = {}
        self._seconds: dict[ModelKey, float] = {}  # of a hop, for each active model that has any
        self._all_seconds = 0.0
        self._spared_by: dict[str, float] = {}
        self.spared = 0.0

    def get_key(self, model: ModelRecord) -> str | None:
        """Get the key of an active model that can fuse, as of its last `count`."""
        return self._keys.get(model.key)

    def count(self, model: ModelRecord, seconds: float | None) -> None:
        """Take account of a model that has changed. `seconds` are those of its hop of training."""
        trial = self._state.trials[model.trial]
        self._all_seconds -= self._seconds.pop(model.key, 0)
        if trial.active and seconds is not None:
            self._seconds[model.key] = seconds
            self._all_seconds += seconds
        if before := self._keys.pop(model.key, None):
            self._families[before].active.remove(model.key)
            self._count_spared(before)
        if not (model.group_key and self._state.settings.fuse) or trial.parallel:
            return
        family = self._families[model.group_key]
        family.most = min(family.most, max(1, GROUP_BYTES // max(model.state_bytes, 1)))
        if seconds is not None:
            family.fuses = family.fuses or not model.is_alone
        if trial.active and not model.is_alone:
            self._keys[model.key] = model.group_key
            family.active.add(model.key)
            family.known.add(model.key)
            if seconds is not None:
                family.seconds = min(seconds, family.seconds or math.inf)
        self._count_spared(model.group_key)

    def _count_spared(self, key: str) -> None:
        """Count a key's models as one for each so many as it has had, up to two full groups.

        It takes two to fill one, where trials begin and pause at all times.
        """
        family, size = self._families[key], 1
        if family.fuses or (family.fuses is None and not self._needs_proof):
            size = max(1, min(2 * FULL_GROUP, family.most, len(family.known)))
        spared = len(family.active) * (1 - 1 / size)
        self.spared += spared - self._spared_by.get(key, 0)
        self._spared_by[key] = spared

    def note_group(self, key: str, size: int, is_lost: bool) -> None:
        """Note that a group trained, or was lost. If it is the largest yet, it may lack memory."""
        family = self._families[key]
        if not is_lost:
            family.largest_trained = max(family.largest_trained, size)
        elif size > family.largest_trained:
            family.most = min(family.most, max(family.largest_trained, size // 2, 2))

    def get_family(self, key: str) -> Family:
        return self._families[key]

    def choose_size(self, key: str) -> int:
        """Choose the size of a key's groups: as large as leaves work for every worker."""
        family = self._families[key]
        alike = len(family.active)
        share = alike / (len(self._state.active) * (self._state.num_folds or 1))
        if family.seconds and self._seconds and self._all_seconds > 0:
            share *= family.seconds * len(self._seconds) / self._all_seconds
        enough = self._workers
        if self._workers > 2:  # one group each would often wait for one another's partitions
            enough = max(enough, alike // 2)
        groups = min(enough, math.ceil(GROUPS_A_WORKER * self._workers * share))
        groups = max(groups, math.ceil(alike / family.most))
        return math.ceil(alike / groups)
