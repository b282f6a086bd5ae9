"""Holding back the workers' reports of steps, so that few reach the journal. It does no I/O."""

import math

from cerebro.events import StepReport
from cerebro.scheduling.signals import StepsReported

FIRST_WAIT_S = 1.0
_DOUBLING = 10_000


class StepReports:
    """Keeps each hop's latest report, and passes them all on together, after a wait.

    The wait doubles with every 10,000 reports that a run has passed on. So a week on 100 workers
    journals about 120,000 of them, and a year 180,000.
    """

    def __init__(self) -> None:
        self.due_at = math.inf
        self._held: dict[str, StepReport] = {}  # by attempt
        self._passed = 0

    def hold(self, attempt: str, report: StepReport, now: float) -> None:
        if not self._held:
            self.due_at = now + FIRST_WAIT_S * 2 ** (self._passed / _DOUBLING)
        self._held[attempt] = report

    def release(self) -> StepsReported:
        held, self._held, self.due_at = self._held, {}, math.inf
        self._passed += len(held)
        return StepsReported(held)
