"""Asynchronous successive halving (Li et al., arXiv 1810.05934), and Hyperband over it."""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise, product, starmap
from typing import NamedTuple

from cerebro.events import Limits
from cerebro.scheduling.policies.base import Create, Extend, Policy, Proposal
from cerebro.scheduling.policies.full import Sampler
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord

Rungs = tuple[int, ...]
Judge = Callable[[SearchState, TrialRecord, Rungs, int], float]
"""Gives the cost by which a trial is ranked at a rung that it has reached."""


class League(NamedTuple):
    """The trials that compete with each other: those of one bracket and one set of rows."""

    bracket: int
    row_set: str | None


def rung_epochs(min_epochs: int, eta: int, num_epochs: int) -> list[int]:
    """The epochs at which trials are compared, up to `num_epochs`."""
    rungs = []
    while min_epochs < num_epochs:
        rungs.append(min_epochs)
        min_epochs *= eta
    return [*rungs, num_epochs]


def judge_by_score(state: SearchState, trial: TrialRecord, rungs: Rungs, rung: int) -> float:
    return state.cost(trial.epochs[rungs[rung] - 1].score)


class ASHA(Policy):
    """Promotes the best 1 / `eta` of each rung's trials to the next rung.

    Bracket s starts its trials at rung s, and ranks them among themselves.
    """

    def __init__(
        self,
        sampler: Sampler,
        min_epochs: int,
        eta: int,
        brackets: int,
        points: float = math.inf,
        learns: bool = False,
    ) -> None:
        self._sampler, self.points, self.learns = sampler, points, learns
        self._min_epochs = min_epochs
        self._eta = eta
        self._brackets = brackets

    def propose(self, state: SearchState) -> Proposal | None:
        if trial := state.sorted_by(_id_if_cut_short).first:
            return Extend(trial.id, trial.target)
        rungs = tuple(rung_epochs(self._min_epochs, self._eta, state.limits.num_epochs))
        for rung in reversed(range(len(rungs) - 1)):
            brackets = range(min(rung + 1, self._brackets))
            for league in starmap(League, product(brackets, state.row_sets)):
                if promoted := self._find_promotable(state, rungs, league, rung):
                    return Extend(promoted.id, rungs[rung + 1])
        if self.may_create(state):
            by_bracket = state.sorted_by(_bracket, rungs)
            ends = map(by_bracket.count_below, range(self._brackets + 1))
            sizes = [end - start for start, end in pairwise(ends)]
            return Create(self._sampler(state), rungs[self._find_emptiest(sizes, len(rungs))])
        return self._carry_one_to_the_top(state)

    def outline(self, limits: Limits) -> tuple[int, str]:
        rungs = rung_epochs(self._min_epochs, self._eta, limits.num_epochs)
        starts, dealt = [0] * self._brackets, min(limits.num_models, 10_000)
        for _ in range(dealt):
            starts[self._find_emptiest(starts, len(rungs))] += 1
        starts = [count * limits.num_models // dealt for count in starts]
        reach = []
        for rung in range(len(rungs)):
            reach.append(max(1, sum(starts)))
            for bracket, count in enumerate(starts[: rung + 1]):
                starts[bracket] = self._count_promoted(count, rung, len(rungs))
        epochs = sum(
            n * (top - below) for n, (below, top) in zip(reach, pairwise([0, *rungs]), strict=True)
        )
        return epochs, ", ".join(f"{n} to epoch {top}" for n, top in zip(reach, rungs, strict=True))

    def _list_judges(self, rung: int) -> list[tuple[Judge, int]]:
        """What ranks a rung's trials. Each promotes its best one in so many."""
        return [(judge_by_score, self._eta)]

    def _count_promoted(self, count: int, rung: int, rungs: int) -> int:
        return count // self._eta

    def _find_promotable(
        self, state: SearchState, rungs: Rungs, league: League, rung: int
    ) -> TrialRecord | None:
        """The best trial that waits at a league's rung, if it is among the best of all there."""
        for judge, one_in in self._list_judges(rung):
            place = judge, rungs, league, rung
            if (best := state.sorted_by(_cost_if_waiting, *place).first) is None:
                return None
            results = state.sorted_by(_cost_at_rung, *place)
            if results.rank(best) < len(results) // one_in:
                return best
        return None

    def _find_emptiest(self, sizes: list[int], rungs: int) -> int:
        """The bracket that is furthest below its share.

        The shares are Hyperband's, which give each bracket about the same number of epochs.
        """

        def fullness(bracket: int) -> float:
            halvings = rungs - 1 - bracket
            return float(sizes[bracket] * (halvings + 1) / self._eta**halvings)

        return min(range(len(sizes)), key=fullness)

    def _carry_one_to_the_top(self, state: SearchState) -> Proposal | None:
        """Extends the best waiting trial of a set of rows to the last epoch, if none gets there.

        Too few trials can leave the top rung empty, and then no model is fully trained.
        """
        epochs = state.limits.num_epochs
        if any(trial.target < epochs or not trial.epochs for trial in state.active.values()):
            return None
        own = [trial for trial in state.trials if not trial.manual and not trial.error]
        if any(trial.paused_by_user for trial in own):
            return None
        topped = {trial.row_set for trial in own if trial.target >= epochs}
        waiting = [trial for trial in own if trial.extendable and trial.row_set not in topped]
        rivals = [trial for trial in waiting if trial.row_set == waiting[0].row_set]
        if not rivals:
            return None
        best = min(rivals, key=lambda t: (-len(t.epochs), state.cost(t.epochs[-1].score)))
        return Extend(best.id, epochs)


def _id_if_cut_short(state: SearchState, trial: TrialRecord) -> int | None:
    """A trial's id, if the budget stopped it before it had reached its rung."""
    is_short = len(trial.epochs) < trial.target and trial.extendable
    return trial.id if is_short and not trial.added else None


def _bracket(state: SearchState, rungs: Rungs, trial: TrialRecord) -> int | None:
    return None if trial.added else bisect_left(rungs, trial.first_target)


def _cost_at_rung(
    state: SearchState, judge: Judge, rungs: Rungs, league: League, rung: int, trial: TrialRecord
) -> float | None:
    if len(trial.epochs) < rungs[rung]:
        return None
    epoch = trial.epochs[rungs[rung] - 1]
    if (_bracket(state, rungs, trial), epoch.row_set) != league:
        return None
    return math.inf if trial.error else judge(state, trial, rungs, rung)


def _cost_if_waiting(
    state: SearchState, judge: Judge, rungs: Rungs, league: League, rung: int, trial: TrialRecord
) -> float | None:
    waits = trial.target < rungs[rung + 1] and trial.extendable
    return _cost_at_rung(state, judge, rungs, league, rung, trial) if waits else None
