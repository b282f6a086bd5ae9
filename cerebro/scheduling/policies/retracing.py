"""Training a trial of another search again, through the same ancestors."""

from collections.abc import Sequence

from cerebro.events import Limits, Point
from cerebro.scheduling.policies.base import Create, Policy, Proposal
from cerebro.scheduling.state import SearchState


class Retracing(Policy):
    """Trains a chain of trials, one for each leg, each the child of the one before.

    Each leg is a point, and the epoch to which it trains from where the last leg ended.
    """

    adaptive = False

    def __init__(self, legs: Sequence[tuple[Point, int]]) -> None:
        self._legs = legs

    def outline(self, limits: Limits) -> tuple[int, str]:
        return self._legs[-1][1], f"{self._legs[-1][1]} epochs in all"

    def propose(self, state: SearchState) -> Proposal | None:
        if not state.trials:
            return Create(*self._legs[0])
        last = state.trials[-1]
        if last.active or last.error or len(state.trials) == len(self._legs):
            return None
        replaced = None if last.closed else last.id  # its own callback may have ended it
        return Create(*self._legs[len(state.trials)], parent=last.id, replaces=replaced)
