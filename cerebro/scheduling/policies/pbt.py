"""Population based training (Jaderberg et al., arXiv 1711.09846), with no barrier."""

import math
import random

from cerebro.events import Point
from cerebro.scheduling.policies.base import Create, Extend, Policy, Proposal
from cerebro.scheduling.policies.full import random_sampler, warm_first
from cerebro.scheduling.policies.population import Ids, Population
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

    abreast = True
    exact = False

    def __init__(self, space: Space, interval: int, quantile: float, resample: float) -> None:
        self._space = space
        self._founder = warm_first(space, random_sampler(space))
        self._interval = interval
        self._quantile = quantile
        self._resample = resample

    def propose(self, state: SearchState) -> Proposal | None:
        last = state.limits.num_epochs
        if len(state.sorted_by(_id_if_founder)) < state.limits.num_models:
            return Create(self._founder(state), min(self._interval, last))
        trial = state.sorted_by(_epochs_if_waiting).first
        if trial is None:
            return None
        donors = self._find_donors(state, trial) if trial.stage == "paused" else ()
        if not len(donors):
            return Extend(trial.id, min(len(trial.epochs) + self._interval, last))
        rng = random.Random(derive_seed(state.settings.seed, "pbt", len(state.trials)))
        donor = state.trials[donors[rng.choice(range(len(donors)))]]
        epochs = min(len(donor.epochs) + self._interval, last)
        return Create(self._perturb(donor.point, rng), epochs, donor.id, replaces=trial.id)

    def _find_donors(self, state: SearchState, trial: TrialRecord) -> Ids:
        """The strong trials that can replace `trial`; none unless it is weak."""
        population = state.indexes.get(Population, state, trial.row_set)
        share = max(1, math.floor(len(population) * self._quantile))
        better = population.better_than(trial)
        if len(better) < len(population) - share:
            return better[:0]
        return population.donors_among(better)[:share]

    def _perturb(self, point: Point, rng: random.Random) -> Point:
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


def _id_if_founder(state: SearchState, trial: TrialRecord) -> int | None:
    return None if trial.added or trial.origin else trial.id


def _epochs_if_waiting(state: SearchState, trial: TrialRecord) -> int | None:
    epochs = len(trial.epochs)
    return epochs if trial.extendable and epochs < state.limits.num_epochs else None
