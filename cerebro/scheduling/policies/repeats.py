"""Keeping a sampler from points that the search has tried."""

import random
from itertools import count
from typing import Any

from cerebro.events import Point
from cerebro.scheduling.indexes import Index
from cerebro.scheduling.policies.full import Sampler
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed
from cerebro.space.grid import MAX_GRID
from cerebro.space.tree import Space

_REDRAWS = 100  # after which it is quicker to list the points that are left


class Tried(Index):
    """The points of the search's trials, a user's included."""

    def __init__(self) -> None:
        self._points: set[frozenset[Any]] = set()

    def __contains__(self, point: Point) -> bool:
        return frozenset(point.items()) in self._points

    def update(self, trial: TrialRecord) -> None:
        if trial.is_in_space:
            self._points.add(frozenset(trial.point.items()))


def without_repeats(space: Space, sampler: Sampler) -> Sampler:
    """Replaces a point that was tried with a random one that was not, if one is left."""
    can_be_listed = space.size <= MAX_GRID

    def sample(state: SearchState) -> Point:
        point, tried, number = sampler(state), state.indexes.get(Tried), len(state.searched)
        for attempt in count():
            if point not in tried:
                break
            seed = derive_seed(state.sampling_seed, "again", number, attempt)
            if can_be_listed and attempt == _REDRAWS:
                grid = space.grid()
                left = [place for place, each in enumerate(grid) if each not in tried]
                return grid[random.Random(seed).choice(left)] if left else point
            point = space.random_point(seed, number)
        return point

    return sample
