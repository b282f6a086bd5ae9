"""Measuring a hop of training as it goes: its steps, loss, learning rate and speed."""

import time
from collections.abc import Callable
from typing import NamedTuple

from cerebro.events import StepReport

PERIOD_S = 2.0
_BRIEF_S = 0.05  # to work out a schedule's rate may take a hundredth of that


class Gauges(NamedTuple):
    """A model's running counts. Only their changes within a hop matter, so they may start anywhere.

    `loss_weight` is what `loss_sum` would be divided by, such as rows or tokens.
    """

    steps: int
    loss_sum: float
    loss_weight: float
    read_rate: Callable[[], float | None]


class Meter:
    """Turns one hop's gauges into reports. A loop gives it new ones whenever it `is_due`.

    Args:
        start: The gauges before the hop's first batch.
        steps_before: How many steps the model had taken by then.
        planned: How many it is to take in all, if that is known.
        send: Gets each report from within the hop.
    """

    def __init__(
        self,
        start: Gauges,
        steps_before: int,
        planned: int | None,
        send: Callable[[StepReport], None],
    ) -> None:
        self._latest, self._offset = start, steps_before - start.steps
        self._planned, self._send = planned, send
        self._started = time.monotonic()
        self._due = self._started + PERIOD_S
        self._timed_from = self._started, start.steps
        self._report: StepReport | None = None

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def note(self, gauges: Gauges) -> None:
        """Sends a report, unless no step has been taken since the last."""
        if gauges.steps <= self._latest.steps:
            return
        report, now = self.measure(gauges), time.monotonic()
        if self._report is None:  # the first steps are slow, so later speeds leave them out
            self._timed_from = now, gauges.steps
        self._latest, self._report, self._due = gauges, report, now + PERIOD_S
        self._send(report)

    def measure(self, gauges: Gauges) -> StepReport:
        """Makes a report, with the mean loss since the last one that was sent."""
        if gauges.steps <= self._latest.steps:  # fewer, if a callback has replaced the optimizer
            return self._report or StepReport(self._latest.steps + self._offset, 0, self._planned)
        now, (since, steps_then) = time.monotonic(), self._timed_from
        steps, loss = gauges.steps + self._offset, None
        if weight := gauges.loss_weight - self._latest.loss_weight:
            loss = _round((gauges.loss_sum - self._latest.loss_sum) / weight)
        rate = gauges.read_rate() if now - self._started > _BRIEF_S else None
        speed = (gauges.steps - steps_then) / max(now - since, 1e-9)
        planned = self._planned and max(self._planned, steps)
        return StepReport(steps, _round(speed), planned, loss, rate and _round(rate))


def _round(number: float) -> float:
    """Keeps five digits, which makes the journal shorter."""
    return float(f"{number:.5g}")
