"""One model's step on one batch."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches, augment
from cerebro.torch.estimator import Estimator
from cerebro.torch.frozen.keeper import Keeper
from cerebro.torch.objective import Objective, Scored
from cerebro.torch.packing.cutting import Cutter
from cerebro.torch.packing.skipper import Skipper, fill_uncounted, is_packed
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.optimization import Optimization
from cerebro.torch.tensors import device, note_host_copy, on_device
from cerebro.training.frozen.sharing import Sharing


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
        sharing: Sharing,
    ) -> None:
        self.cutter = Cutter(estimator, signature, sharing, bool(keeper))
        self.skipper = Skipper(estimator, sharing, bool(keeper))
        self.estimator, self.keeper = estimator, keeper
        self.objective = Objective(estimator, signature)
        self._batches, self.optimization = batches, optimization

    def load(self, window: Window, rows: Array, may_trim: bool = True) -> Batch:
        """Makes a batch on the device of these rows of a window."""
        collates = self.estimator.collate_fn is not None
        before = Generators.current() if self.keeper and collates else None
        arrays = [array.take(rows, 0) for array in window.arrays]
        tensors = self._batches.on_host(self.cutter.trim(arrays) if may_trim else arrays)
        if collates or device().type != "cpu":
            labels, tensors = tensors[1], on_device(tensors)
            note_host_copy(tensors[1], labels)
        return Batch(window, rows, *tensors, bool(before and not before.are_current()))

    def take(self, batch: Batch, training: bool, wants_outputs: bool) -> tuple[Scored, Any]:
        """Scores a batch, and in training learns from it. Also gives its `Objective.targets`."""
        with self.answering(batch, training) as inputs:
            score = partial(self._score_for_tally, batch, training, wants_outputs)
            scored, labels = self.skipper.run(
                score, {"inputs": inputs, "labels": batch.labels}, training
            )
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

    def _score_for_tally(
        self, batch: Batch, training: bool, wants_outputs: bool, given: dict[str, Any]
    ) -> tuple[Scored, Any]:
        """Scores a batch. Of packed outputs, it computes only those that the tally will read."""
        scored, labels = self.score(
            given["inputs"], batch._replace(labels=given["labels"]), training
        )
        outputs, padding = scored.outputs, self.objective.padding
        if not (self.skipper.is_packing and is_packed(outputs)):
            return scored, labels
        if not (wants_outputs or self.estimator.metrics):
            outputs = None
        elif padding:
            outputs = fill_uncounted(outputs, padding.counted(labels))
        elif not wants_outputs:
            outputs, labels = self.objective.pair(outputs, labels)
        return scored._replace(outputs=outputs), labels
