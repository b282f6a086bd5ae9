"""ASHA that gives trials which start slowly a chance to show what they come to."""

import math
from collections.abc import Callable

from cerebro.events import Limits
from cerebro.scheduling.policies.asha import ASHA, Judge, League, Rungs, judge_by_score
from cerebro.scheduling.policies.full import Sampler
from cerebro.scheduling.policies.model import ModelSampler, count_random_draws
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord

SPARED = 3
"""One trial in so many passes the lowest rung whatever its rank.

Otherwise the sampler would see only quick starters go on, and learn to draw those.
"""


class PatientASHA(ASHA):
    """Judges trials by where they are heading too, and spares some the first judgement."""

    def __init__(
        self,
        sampler: Sampler,
        min_epochs: int,
        eta: int,
        brackets: int,
        points: float,
        model: ModelSampler,
    ) -> None:
        super().__init__(sampler, min_epochs, eta, brackets, points, learns=True)
        self._model = model

    def groundwork(self, state: SearchState) -> Callable[[], object] | None:
        return self._model.groundwork(state) if self.may_create(state) else None

    def limit_fused(self, workers: int, folds: int, limits: Limits) -> int:
        """Its first draws need no results, so all of them may train at once."""
        most = self.limit_active(workers, folds, limits)
        first = min(most, count_random_draws(limits.num_models))
        return max(first, super().limit_fused(workers, folds, limits))

    def _list_judges(self, rung: int) -> list[tuple[Judge, int]]:
        """The two mostly agree, so together they promote about one in `eta`."""
        if not rung:
            return [(_judge_if_new, self._eta)]
        return [(_judge_if_new, self._eta + 1), (_judge_by_trend, self._eta + 1)]

    def _count_promoted(self, count: int, rung: int, rungs: int) -> int:
        promoted = super()._count_promoted(count, rung, rungs)
        return promoted + ((count - promoted) // SPARED if not rung and rungs > 2 else 0)

    def _find_promotable(
        self, state: SearchState, rungs: Rungs, league: League, rung: int
    ) -> TrialRecord | None:
        spared = not rung and len(rungs) > 2 and state.sorted_by(_id_if_spared, rungs).first
        return spared or super()._find_promotable(state, rungs, league, rung)


def _judge_if_new(state: SearchState, trial: TrialRecord, rungs: Rungs, rung: int) -> float:
    """A trial that logs the very numbers of an earlier one ranks last: it would only retrace it."""
    is_repeat = (trial.id, rungs[rung]) in state.repeats
    return math.inf if is_repeat else judge_by_score(state, trial, rungs, rung)


def _judge_by_trend(state: SearchState, trial: TrialRecord, rungs: Rungs, rung: int) -> float:
    """A trial counts as gaining again what it has gained since the rung below."""
    cost = _judge_if_new(state, trial, rungs, rung)
    before = judge_by_score(state, trial, rungs, rung - 1)
    return cost - (before - cost) if before < math.inf else cost


def _id_if_spared(state: SearchState, rungs: Rungs, trial: TrialRecord) -> int | None:
    waits = trial.extendable and not trial.added and len(trial.epochs) == trial.target == rungs[0]
    is_spared = waits and trial.id % SPARED == SPARED - 1
    return trial.id if is_spared and _judge_if_new(state, trial, rungs, 0) < math.inf else None
