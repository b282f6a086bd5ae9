"""Training a trial of another search again, through the same ancestors."""

from collections.abc import Sequence

from cerebro.events import Limits, Point
from cerebro.scheduling.policy import Action, Create, Policy
from cerebro.scheduling.state import SearchState


class Retracing(Policy):
    """Each leg is a point, and the epoch to which it trains from where the last leg ended."""

    adaptive = False

    def __init__(self, legs: Sequence[tuple[Point, int]]) -> None:
        self._legs = legs

    def outline(self, limits: Limits) -> tuple[int, str]:
        return limits.num_epochs, f"{limits.num_epochs} epochs in all"

    def propose(self, state: SearchState) -> Action | None:
        if not state.trials:
            return Create(*self._legs[0])
        last = state.trials[-1]
        if last.stage != "paused" or len(state.trials) == len(self._legs):
            return None
        return Create(*self._legs[len(state.trials)], parent=last.id, replaces=last.id)
