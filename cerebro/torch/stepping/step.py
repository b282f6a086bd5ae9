"""One model's step on one batch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches, augment
from cerebro.torch.estimator import Estimator
from cerebro.torch.frozen.keeper import Keeper
from cerebro.torch.objective import Objective, Scored
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.tensors import device, on_device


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
        self._batches, self.optimization = batches, optimization

    def load(self, window: Window, rows: Array) -> Batch:
        """Makes a batch on the device of these rows of a window."""
        collates = self.estimator.collate_fn is not None
        before = Generators.current() if self.keeper and collates else None
        tensors = self._batches.on_host([array.take(rows, 0) for array in window.arrays])
        if collates or device().type != "cpu":
            tensors = on_device(tensors)
        return Batch(window, rows, *tensors, bool(before and not before.are_current()))

    def take(self, batch: Batch, training: bool) -> tuple[Scored, Any]:
        """Scores a batch, and in training learns from it. Also gives its `Objective.targets`."""
        with self.answering(batch, training) as inputs:
            scored, labels = self.score(inputs, batch, training)
        if training:
            self.optimization.learn(scored.loss, scored.count)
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
        targets = self.objective.targets(inputs, labels)
        return self.objective(inputs, labels, weights, training), targets
