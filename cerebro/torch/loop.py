"""A step on one batch, and the loop that takes a model's steps."""

from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import Any, NamedTuple

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches, augment
from cerebro.torch.estimator import Estimator
from cerebro.torch.evaluator import convert_batch
from cerebro.torch.frozen.keeper import Keeper
from cerebro.torch.internals import flatten, unflatten
from cerebro.torch.metrics import Metrics
from cerebro.torch.objective import LossTotal, Objective, Scored
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.tensors import device, on_device
from cerebro.training.evaluation.predicted import Predicted
from cerebro.training.sidecar import Progress
from cerebro.training.trial_model import Pace
from cerebro.training.visit import Visit


class Batch(NamedTuple):
    """Some of a window's rows, as tensors. `drew` is whether collating them drew random numbers."""

    window: Window
    rows: Array
    inputs: Any
    labels: Any
    weights: Any
    drew: bool


class TrainingStep:
    """What one model does with one batch. It knows of no loop, and holds nothing of a visit."""

    def __init__(
        self,
        estimator: Estimator,
        signature: Signature,
        batches: Batches,
        keeper: Keeper | None,
        optimization: Optimization,
    ) -> None:
        self.estimator, self.keeper = estimator, keeper
        self.objective = Objective(estimator, signature)
        self._batches, self._optimization = batches, optimization

    def load(self, window: Window, rows: Array) -> Batch:
        """Makes a batch on the device of these rows of a window."""
        collates = self.estimator.collate_fn is not None
        before = Generators.current() if self.keeper and collates else None
        tensors = self._batches.on_host([array.take(rows, 0) for array in window.arrays])
        if collates or device().type != "cpu":
            tensors = on_device(tensors)
        return Batch(window, rows, *tensors, bool(before and not before.are_current()))

    def take(self, batch: Batch, training: bool) -> tuple[Scored, Any]:
        """Scores a batch, and in training learns from it. Also gives the labels that it had."""
        with self.answering(batch, training) as inputs:
            scored, labels = self.score(inputs, batch, training)
        if training:
            self._optimization.learn(scored.loss)
        return scored, labels

    def answering(self, batch: Batch, training: bool) -> AbstractContextManager[Any]:
        """Has kept outputs stand in for frozen parts, and gives the inputs to use."""
        if self.keeper is None:
            return nullcontext(batch.inputs)
        return self.keeper.answering(batch.window, batch.rows, batch.inputs, training, batch.drew)

    def score(self, inputs: Any, batch: Batch, training: bool) -> tuple[Scored, Any]:
        """Runs the forward pass, which is all of the user's code in a step."""
        labels, weights = batch.labels, batch.weights
        if training and self.estimator.augment_fn:
            inputs, labels = augment(self.estimator.augment_fn, inputs, labels, weights)
        return self.objective(inputs, labels, weights, training), labels


class PassTally(ExitStack):
    """Adds one visit's steps to a pass. The losses are added on the device, so no step waits.

    Attributes:
        predicted: If it is a list, each batch's predictions are appended to it.
    """

    def __init__(self, step: TrainingStep, metrics: Metrics, progress: Progress) -> None:
        super().__init__()
        self.predicted: list[Predicted] | None = None
        self._padding, self._metrics, self._progress = step.objective.padding, metrics, progress
        self._losses = LossTotal(getattr(step.estimator.loss, "reduction", None) == "sum")
        self._is_first = True
        self.callback(self._add_losses)
        if step.keeper:
            self.callback(step.keeper.end_visit)

    def add(self, batch: Batch, scored: Scored, labels: Any) -> None:
        self._losses.add(scored.loss, scored.divisor, len(batch.rows))
        self._add_outputs(len(batch.rows), scored.outputs, labels, batch.weights)
        self._progress.batches += 1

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
        self._metrics.update(*self._padding.removed(outputs, labels), batch_size)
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
            batch = step.load(window, rows)
            tally.add(batch, *step.take(batch, training))
            if pace:
                pace.passed(1)
