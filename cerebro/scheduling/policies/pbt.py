"""Population based training (Jaderberg et al., arXiv 1711.09846), with no barrier."""

import math
import random

from cerebro.events import Point
from cerebro.scheduling.policies.base import Create, Extend, Policy, Proposal
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed
from cerebro.space.dimensions import Choice, Range
from cerebro.space.tree import Space

FACTORS = (0.8, 1.25)


class PBT(Policy):
    """Every `interval` epochs a trial goes on, or gives its place to a strong trial's child.

    Trials are compared in pairs, at the latest epoch that both have finished, so nobody waits
    and nobody is judged against longer training.
    """

    exact = False

    def __init__(self, space: Space, interval: int, quantile: float, resample: float) -> None:
        self._space = space
        self._interval = interval
        self._quantile = quantile
        self._resample = resample

    def propose(self, state: SearchState) -> Proposal | None:
        last = state.limits.num_epochs
        if sum(trial.origin is None for trial in state.searched) < state.limits.num_models:
            point = self._space.random_point(state.settings.seed, len(state.searched))
            return Create(point, min(self._interval, last))
        waiting = [t for t in state.trials if t.extendable and len(t.epochs) < last]
        if not waiting:
            return None
        trial = min(waiting, key=lambda trial: len(trial.epochs))
        rng = random.Random(derive_seed(state.settings.seed, "pbt", len(state.trials)))
        donors = self._donors(state, trial) if trial.stage == "paused" else []
        if not donors:
            return Extend(trial.id, min(len(trial.epochs) + self._interval, last))
        donor = rng.choice(donors)
        epochs = min(len(donor.epochs) + self._interval, last)
        return Create(self._perturbed(donor.point, rng), epochs, donor.id, replaces=trial.id)

    def _donors(self, state: SearchState, trial: TrialRecord) -> list[TrialRecord]:
        """The strong trials that can replace `trial`; none unless it is weak."""
        population = [
            t
            for t in state.trials
            if t.epochs and not (t.error or t.manual or t.reason == "replaced")
        ]

        def beats(one: TrialRecord, other: TrialRecord) -> bool:
            epoch = min(len(one.epochs), len(other.epochs)) - 1
            return state.cost(one.epochs[epoch].score) < state.cost(other.epochs[epoch].score)

        share = max(1, math.floor(len(population) * self._quantile))
        better = [other for other in population if beats(other, trial)]
        if len(better) < len(population) - share:
            return []
        able = [t for t in better if t.inherited < len(t.epochs) < state.limits.num_epochs]
        return sorted(able, key=lambda t: sum(beats(other, t) for other in better))[:share]

    def _perturbed(self, point: Point, rng: random.Random) -> Point:
        """A child's point: each of its parent's values is moved a step, or drawn again.

        The worker that builds the child takes back any change that alters the model's shape.
        """

        def pick(path: str, dimension: Choice | Range) -> float:
            value: float = point[path]
            if self._space.branches(path):
                return value
            if rng.random() < self._resample:
                return dimension.at(rng.random())
            if isinstance(dimension, Choice):
                return min(max(value + rng.choice((-1, 1)), 0), len(dimension.options) - 1)
            factor = rng.choice(FACTORS)
            moved = dimension.nearest(value * factor)
            if moved == value and dimension.q:
                return dimension.nearest(value + math.copysign(dimension.q, factor - 1))
            return moved

        return self._space.point(pick)
