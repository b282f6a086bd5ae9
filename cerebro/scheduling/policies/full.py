"""Grid, random and TPE search: every trial gets all the epochs."""

from collections.abc import Callable

from cerebro.events import Point
from cerebro.scheduling.policies.base import Create, Extend, Policy, Proposal
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.tree import Space

Sampler = Callable[[SearchState], Point]
"""Gives the point of the next trial, which is the searcher's number `len(state.searched)`."""


def random_sampler(space: Space) -> Sampler:
    return lambda state: space.random_point(state.settings.seed, len(state.searched))


class FullTraining(Policy):
    """Trains every trial for all epochs, at points that do not depend on results."""

    adaptive = False

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def concurrency(self, workers: int) -> int:
        return max(16, 8 * workers)

    def propose(self, state: SearchState) -> Proposal | None:
        epochs = state.limits.num_epochs
        # Only a later run can find trials that ended short of the limit.
        if state.runs > 1 and (trial := state.sorted_by(_id_if_short).first):
            return Extend(trial.id, epochs)
        if len(state.searched) < state.limits.num_models:
            return Create(self._sampler(state), epochs)
        return None


class AdaptiveFullTraining(FullTraining):
    """Full training, with a sampler that learns from results.

    Fewer trials run at once, which gives the sampler more to learn from.
    """

    adaptive = True

    def __init__(self, sampler: Sampler, parallelism: int | None) -> None:
        super().__init__(sampler)
        self._parallelism = parallelism

    def concurrency(self, workers: int) -> int:
        return self._parallelism or workers + workers // 2


def _id_if_short(state: SearchState, trial: TrialRecord) -> int | None:
    return trial.id if trial.extendable and len(trial.epochs) < state.limits.num_epochs else None
