"""The loop that takes a model's steps, and adds them to a pass."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from cerebro.torch.evaluator import convert_batch
from cerebro.torch.internals import flatten, unflatten
from cerebro.torch.metrics import Metrics
from cerebro.torch.objective import Scored
from cerebro.torch.stepping.loss_total import LossTotal
from cerebro.torch.stepping.step import Batch, TrainingStep
from cerebro.training.evaluation.predicted import Predicted
from cerebro.training.meter import Gauges, Meter
from cerebro.training.sidecar import Progress
from cerebro.training.trial_model import Pace
from cerebro.training.visit import Visit


class PassTally(ExitStack):
    """Adds one visit's steps to a pass. The losses are added on the device, so no step waits.

    Attributes:
        predicted: If it is a list, each batch's predictions are appended to it.
    """

    def __init__(
        self, step: TrainingStep, metrics: Metrics, progress: Progress, meter: Meter | None = None
    ) -> None:
        super().__init__()
        self._optimization, self._meter = step.optimization, meter
        self.predicted: list[Predicted] | None = None
        self._padding, self._metrics, self._progress = step.objective.padding, metrics, progress
        self._pair = step.objective.pair
        self._losses = LossTotal(getattr(step.estimator.loss, "reduction", None) == "sum")
        self._is_first = True
        self.callback(self._add_losses)
        if step.keeper:
            self.callback(step.keeper.end_visit)

    def add(self, batch: Batch, scored: Scored, labels: Any) -> None:
        self._losses.add(scored.loss, scored.divisor, len(batch.rows))
        self._add_outputs(len(batch.rows), scored.outputs, labels, batch.weights)
        self._progress.batches += 1
        if not self._optimization.pending:
            self.report(self._optimization.steps, lambda: self._optimization.rate)

    def report(self, steps: int, read_rate: Callable[[], float]) -> None:
        """Gives the meter its gauges, if they are due. Only then does it wait for the device."""
        if self._meter and self._meter.is_due():
            losses, weight = (self._progress.tally[1:] + self._losses.sums()).tolist()
            self._meter.note(Gauges(steps, losses, weight, read_rate))

    def add_many(self, rows: int, scored: Scored, labels: Any, weights: Any) -> None:
        """Adds batches of so many rows. Each tensor has a first axis of batches."""
        self._losses.add_many(scored.loss, scored.divisor, rows)
        count, (leaves, nesting) = len(scored.loss), flatten((scored.outputs, labels, weights))
        self._progress.batches += count
        tensors = [leaf for leaf in leaves if leaf is not None]
        has_rows = not self._padding and all(each.shape[1:2] == (rows,) for each in tensors)
        if has_rows and self._metrics.ignore_batches:
            joined = [None if leaf is None else leaf.flatten(0, 1) for leaf in leaves]
            outputs, labels, weights = unflatten(joined, nesting)
            self._add_outputs(count * rows, outputs, labels, weights, rows)
            return
        for number in range(count):
            own = [None if leaf is None else leaf[number] for leaf in leaves]
            self._add_outputs(rows, *unflatten(own, nesting))

    def _add_outputs(
        self, rows: int, outputs: Any, labels: Any, weights: Any, batch_size: int | None = None
    ) -> None:
        self._metrics.update(*self._pair(outputs, labels), batch_size)
        if self.predicted is not None:
            self.predicted.append(convert_batch(rows, labels, outputs, weights, self._padding))
        self._progress.tally[0] += rows
        if self._is_first:  # the metrics check only its values
            self.enter_context(self._metrics.without_validation())
            self._is_first = False

    def _add_losses(self) -> None:
        self._progress.tally[1:] += self._losses.sums()


def run_visit(visit: Visit, step: TrainingStep, tally: PassTally, pace: Pace | None) -> None:
    """Takes one model through a visit's batches."""
    training = visit.training
    with tally, closing(visit.cut_batches(in_blocks=bool(step.keeper))) as cuts:
        for window, rows in cuts:
            if training and step.optimization.halted:
                break
            batch = step.load(window, rows)
            tally.add(batch, *step.take(batch, training, tally.predicted is not None))
            if pace:
                pace.passed(1)
