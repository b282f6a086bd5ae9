"""What the journal says of one model's optimizer steps. It is only shown, and decides nothing."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cerebro.events import StepReport

_LEAST_GAP_S = 2.0
_LEAST_GROWTH = 1.01  # of the steps between two points, so a million steps have under a thousand


class CurvePoint(NamedTuple):
    """A report, and when it was journaled."""

    at: float
    report: StepReport


@dataclass(frozen=True)
class StepLog:
    """A model's latest report, those that it may go back to, and its curve by step.

    The curve's steps always rise. It keeps what a lost or stopped hop reported, until those steps
    are taken again.
    """

    latest: StepReport | None = None
    at_checkpoint: StepReport | None = None
    at_epoch: StepReport | None = None
    curve: tuple[CurvePoint, ...] = ()
    unplotted_s: float = 0.0  # of training, in the hops since the last that gave a point

    def add_report(self, point: CurvePoint) -> "StepLog":
        """Take a report from within a hop."""
        return replace(self, latest=point.report, curve=self._extend_curve(point, True))

    def end_hop(self, point: CurvePoint, seconds: float) -> "StepLog":
        """Take the report with which a hop of so many seconds ended. Brief hops share a point."""
        seconds += self.unplotted_s
        is_due = seconds >= _LEAST_GAP_S
        curve = self._extend_curve(point, is_due)
        return StepLog(point.report, point.report, self.at_epoch, curve, 0 if is_due else seconds)

    def end_epoch(self) -> "StepLog":
        return replace(self, at_epoch=self.at_checkpoint)

    def drop_hop(self) -> "StepLog":
        return replace(self, latest=self.at_checkpoint)

    def drop_epoch(self) -> "StepLog":
        return replace(self, latest=self.at_epoch, at_checkpoint=self.at_epoch)

    def _extend_curve(self, point: CurvePoint, is_due: bool) -> tuple[CurvePoint, ...]:
        curve, steps = self.curve, point.report.steps
        if curve and curve[-1].report.steps > steps:
            curve = tuple(each for each in curve if each.report.steps <= steps)
        before = curve[-1].report.steps if curve else 0
        is_last = bool(curve) and steps == point.report.planned
        if steps > before and (is_last or (is_due and steps >= before * _LEAST_GROWTH)):
            return *curve, point
        return curve
