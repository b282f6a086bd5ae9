"""ASHA that gives trials which start slowly a chance to show what they come to."""

import math
from collections.abc import Callable

from cerebro.events import Limits
from cerebro.scheduling.policies.asha import ASHA, League, Rungs
from cerebro.scheduling.policies.full import Sampler
from cerebro.scheduling.policies.model import ModelSampler, count_random_draws
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord

SPARED = 3
"""One trial in so many passes the lowest rung whatever its rank.

Otherwise the sampler would see only quick starters go on, and learn to draw those.
"""


class PatientASHA(ASHA):
    """Judges a trial by where it is heading, and spares some the first judgement."""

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

    @staticmethod
    def judge(state: SearchState, trial: TrialRecord, rungs: Rungs, rung: int) -> float:
        """A trial counts as gaining again what it has gained since the rung below.

        One that logs the very numbers of an earlier trial ranks last: it would only retrace it.
        """
        if (trial.id, rungs[rung]) in state.repeats:
            return math.inf
        cost, before = (ASHA.judge(state, trial, rungs, at) for at in (rung, max(rung - 1, 0)))
        return cost - (before - cost) if before < math.inf else cost

    def _count_promoted(self, count: int, rung: int, rungs: int) -> int:
        promoted = super()._count_promoted(count, rung, rungs)
        return promoted + ((count - promoted) // SPARED if not rung and rungs > 2 else 0)

    def _find_promotable(
        self, state: SearchState, rungs: Rungs, league: League, rung: int
    ) -> TrialRecord | None:
        spared = not rung and len(rungs) > 2 and state.sorted_by(_id_if_spared, rungs).first
        return spared or super()._find_promotable(state, rungs, league, rung)


def _id_if_spared(state: SearchState, rungs: Rungs, trial: TrialRecord) -> int | None:
    waits = trial.extendable and not trial.added and len(trial.epochs) == trial.target == rungs[0]
    is_spared = waits and trial.id % SPARED == SPARED - 1
    return trial.id if is_spared and PatientASHA.judge(state, trial, rungs, 0) < math.inf else None
