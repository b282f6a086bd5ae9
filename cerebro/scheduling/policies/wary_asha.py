"""ASHA that halves at a rung only if ranks there tell of later ranks."""

import math
from collections.abc import Callable

from cerebro.events import Limits
from cerebro.scheduling.policies.agreement import agreement
from cerebro.scheduling.policies.asha import ASHA, League, Rungs, rung_epochs
from cerebro.scheduling.policies.full import Sampler
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord

Groundwork = Callable[[SearchState], Callable[[], object]]

PANEL = 24
"""The first so many trials show how well ranks agree."""

AUDITED = 8
"""The first so many go on whatever their rank, or nothing would show what halving throws away."""

STRICTNESS = 3
"""A trial is promoted from among this many times fewer of the best than under plain ASHA."""

LEAST_PAIRS = 8
TO_EARN_TRUST = 0.85
TO_KEEP_TRUST = 0.5  # lower, since trials that were promoted differ less than all do


class WaryASHA(ASHA):
    """Promotes every trial from the rungs whose ranks disagree with the next rung's.

    The lowest rung must first show that they agree. A higher one is trusted until they do not.
    """

    def __init__(
        self,
        sampler: Sampler,
        min_epochs: int,
        eta: int,
        brackets: int,
        points: float,
        groundwork: Groundwork,
    ) -> None:
        super().__init__(sampler, min_epochs, eta, brackets, points, learns=True)
        self._groundwork = groundwork

    def groundwork(self, state: SearchState) -> Callable[[], object] | None:
        return self._groundwork(state) if self.may_create(state) else None

    def outline(self, limits: Limits) -> tuple[int, str]:
        second = rung_epochs(self._min_epochs, self._eta, limits.num_epochs)[:2][-1]
        return ASHA(self._sampler, second, self._eta, max(1, self._brackets - 1)).outline(limits)

    def _find_promotable(
        self, state: SearchState, rungs: Rungs, league: League, rung: int
    ) -> TrialRecord | None:
        waiting, trusted = (
            self._sort_waiting(state, rungs, league, rung),
            find_trusted_rung(state, rungs),
        )
        spared: list[TrialRecord] = []
        if rung < trusted and waiting.first:
            spared = [waiting.first]
        elif rung <= max(trusted, 1):
            spared = state.searched[: min(AUDITED, state.planned_trials // 8)]
        with_score = (t for t in spared if waiting.keys.get(t.id, math.inf) < math.inf)
        return next(with_score, None) or super()._find_promotable(state, rungs, league, rung)

    def _deserves(self, rank: int, results: int, waiting: int) -> bool:
        """Stricter, since as draws get better most are among a rung's best 1 / `eta` on arrival.

        A rung's very best always goes on, or the last and best draws would be left behind.
        """
        if not rank:
            return results >= self._eta
        is_top = rank < results // (STRICTNESS * self._eta)
        return is_top and (results - waiting) * self._eta < results


def find_trusted_rung(state: SearchState, rungs: Rungs) -> int:
    """The lowest rung at which to halve: the one above the highest whose ranks say little."""
    for rung in reversed(range(len(rungs) - 1)):
        found = agreement(state, rungs[rung], rungs[rung + 1], PANEL, LEAST_PAIRS)
        if found is None:
            if not rung:
                return 1
        elif found < (TO_KEEP_TRUST if rung else TO_EARN_TRUST):
            return rung + 1
    return 0
