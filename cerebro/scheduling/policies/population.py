"""A PBT population, sorted at each epoch at which two of its members can be compared."""

import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cerebro.scheduling.indexes import Index
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord

Ids = NDArray[np.int64]


class _Standing:
    """The members that have finished some number of epochs, in order of their cost there."""

    def __init__(self, costs: dict[int, float]) -> None:
        self.cost_of = costs
        self.ids = array("q", sorted(costs, key=costs.__getitem__))
        self.costs = array("d", map(costs.__getitem__, self.ids))

    def add(self, trial: int, cost: float) -> None:
        place = bisect_left(self.costs, cost)
        self.cost_of[trial] = cost
        self.ids.insert(place, trial)
        self.costs.insert(place, cost)

    def discard(self, trial: int) -> None:
        if trial in self.cost_of:
            place = self.ids.index(trial, bisect_left(self.costs, self.cost_of.pop(trial)))
            del self.ids[place], self.costs[place]

    def list_ahead(self, trial: int) -> Ids:
        cost = self.cost_of.get(trial, -math.inf)
        return np.array(self.ids[: bisect_left(self.costs, cost)], "int64")


class Population(Index):
    """The trials that PBT compares: those that are validated on one set of rows.

    One beats another if it has the lower cost at the latest epoch that both have finished. That
    is the last epoch of one of them, so there is a standing for each length that a member has.
    """

    def __init__(self, state: SearchState, row_set: str | None) -> None:
        self._state, self._row_set = state, row_set
        self._lengths = array("q")  # in epochs, by id; 0 for a trial that is not a member
        self._can_donate = array("b")
        self._by_length: dict[int, set[int]] = defaultdict(set)
        self._standings: dict[int, _Standing] = {}

    def __len__(self) -> int:
        return sum(map(len, self._by_length.values()))

    def update(self, trial: TrialRecord) -> None:
        for column in (self._lengths, self._can_donate):
            column.extend([0] * (trial.id + 1 - len(column)))
        is_member = not (trial.error or trial.manual or trial.reason == "replaced")
        is_member &= trial.row_set == self._row_set
        before, length = self._lengths[trial.id], len(trial.epochs) if is_member else 0
        self._lengths[trial.id] = length
        is_under_way = trial.inherited < length < self._state.limits.num_epochs
        self._can_donate[trial.id] = is_under_way and not trial.is_discarded
        if before:
            self._by_length[before].remove(trial.id)
        if length:
            self._by_length[length].add(trial.id)
        if before and not self._by_length[before]:
            del self._by_length[before]
            self._standings.pop(before, None)
        for epochs, standing in self._standings.items():
            cost = self._cost(trial.id, epochs) if epochs <= length else None
            if cost != standing.cost_of.get(trial.id):
                standing.discard(trial.id)
                if cost is not None:
                    standing.add(trial.id, cost)

    def better_than(self, member: TrialRecord) -> Ids:
        """The members that beat this one."""
        own = len(member.epochs)
        found = [self._get_standing(own).list_ahead(member.id)]
        for epochs in (epochs for epochs in self._by_length if epochs < own):
            ahead = self._get_standing(epochs).list_ahead(member.id)
            found.append(ahead[_view(self._lengths)[ahead] == epochs])
        return np.concatenate(found)

    def donors_among(self, members: Ids) -> Ids:
        """The members that can have a child, by how many of `members` beat them, then by id."""
        count = len(self._lengths)
        lengths, defeats = np.zeros(count, "int64"), np.zeros(count, "int64")
        lengths[members] = _view(self._lengths)[members]
        for epochs in self._by_length:
            standing = self._get_standing(epochs)
            places = np.flatnonzero(lengths[_view(standing.ids)])
            ids, costs = _view(standing.ids)[places], _view(standing.costs)[places]
            ahead, end_here = _find_first_equals(costs), lengths[ids] == epochs
            # One that goes further is compared here only with those that end here.
            defeats[ids] += np.where(end_here, ahead, (end_here.cumsum() - end_here)[ahead])
        able = members[_view(self._can_donate)[members] == 1]
        return np.asarray(np.sort(defeats[able] * count + able) % count)

    def _get_standing(self, epochs: int) -> _Standing:
        if epochs not in self._standings:
            groups = (ids for length, ids in self._by_length.items() if length >= epochs)
            costs = {trial: self._cost(trial, epochs) for ids in groups for trial in ids}
            known = {trial: cost for trial, cost in costs.items() if cost is not None}
            self._standings[epochs] = _Standing(known)
        return self._standings[epochs]

    def _cost(self, trial: int, epochs: int) -> float | None:
        """None for an epoch of an ancestor that was validated on other rows."""
        epoch = self._state.trials[trial].epochs[epochs - 1]
        return self._state.cost(epoch.score) if epoch.row_set == self._row_set else None


def _view(values: "array[Any]") -> NDArray[Any]:
    """The array's own memory. It cannot grow or shrink until the view has been dropped."""
    return np.frombuffer(values, values.typecode)


def _find_first_equals(ordered: NDArray[Any]) -> Ids:
    """For each of these sorted values, the place of the first that equals it."""
    places = np.arange(len(ordered))
    places[1:] *= ordered[1:] != ordered[:-1]
    return np.maximum.accumulate(places)
