"""Grid, random and TPE search: every trial gets all the epochs."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

from cerebro.events import Limits, Point
from cerebro.scheduling.policies.base import Create, Extend, Policy, Proposal
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.tree import Space

MAX_WARM_POINTS = 10

Sampler = Callable[[SearchState], Point]
"""Gives the point of the next trial, which is the searcher's number `len(state.searched)`."""


def random_sampler(space: Space) -> Sampler:
    return lambda state: space.random_point(state.sampling_seed, len(state.searched))


def warm_point(space: Space, state: SearchState, number: int) -> Point | None:
    """The point of the searcher's trial of this number, if an earlier search supplies it.

    The best earlier points take up to a quarter of the trials. New dimensions are drawn at random.
    """
    if number >= min(len(state.warm_start), MAX_WARM_POINTS, -(-state.limits.num_models // 4)):
        return None
    earlier = state.warm_start[number].point
    return space.random_point(state.sampling_seed, number, earlier)


def warm_first(space: Space, sampler: Sampler) -> Sampler:
    def sample(state: SearchState) -> Point:
        point = warm_point(space, state, len(state.searched))
        return sampler(state) if point is None else point

    return sample


def grid_sampler(grid: Sequence[Point]) -> Sampler:
    """Goes through the grid in order, but for an earlier search's points, which come first.

    In a grid that has grown, it passes over the points of the trials from before.
    """

    @lru_cache(1)
    def order(state: SearchState) -> list[int]:
        ranks = {frozenset(t.point.items()): n for n, t in reversed([*enumerate(state.warm_start)])}
        paths = {path for trial in state.warm_start for path in trial.point}
        known = (frozenset(item for item in point.items() if item[0] in paths) for point in grid)
        keys = [ranks.get(each, len(state.warm_start)) for each in known]
        earlier = state.searched[: state.drawn_before_growth]
        tried = {frozenset(trial.point.items()) for trial in earlier}
        left = (n for n, point in enumerate(grid) if frozenset(point.items()) not in tried)
        return sorted(left, key=keys.__getitem__)

    def sample(state: SearchState) -> Point:
        number = len(state.searched) - state.drawn_before_growth
        is_in_order = not (state.warm_start or state.drawn_before_growth)
        return grid[number if is_in_order else order(state)[number]]

    return sample


class FullTraining(Policy):
    """Trains every trial for all epochs, at points that do not depend on results."""

    adaptive = False

    def __init__(self, sampler: Sampler, points: float = math.inf) -> None:
        self._sampler, self.points = sampler, points

    def concurrency(self, workers: int) -> int:
        return max(16, 8 * workers)

    def propose(self, state: SearchState) -> Proposal | None:
        epochs = state.limits.num_epochs
        # Only a later run can find trials that ended short of the limit.
        if state.runs > 1 and (trial := state.sorted_by(_id_if_short).first):
            return Extend(trial.id, epochs)
        if self.may_create(state):
            return Create(self._sampler(state), epochs)
        return None


class AdaptiveFullTraining(FullTraining):
    """Full training, with a sampler that learns from results.

    Fewer trials run at once, which gives the sampler more to learn from.
    """

    adaptive = learns = True

    def __init__(self, sampler: Sampler, parallelism: int | None, points: float = math.inf) -> None:
        super().__init__(sampler, points)
        self._parallelism = parallelism

    def concurrency(self, workers: int) -> int:
        return workers + workers // 2

    def trials_at_once(self, workers: int, folds: int) -> int:
        return self._parallelism or super().trials_at_once(workers, folds)

    def limit_fused(self, workers: int, folds: int, limits: Limits) -> int:
        return self._parallelism or super().limit_fused(workers, folds, limits)


def _id_if_short(state: SearchState, trial: TrialRecord) -> int | None:
    return trial.id if trial.extendable and len(trial.epochs) < state.limits.num_epochs else None
