"""One batch's loss."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from cerebro.checks import listed
from cerebro.data.tensors.wiring import PADDING
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature
from cerebro.torch.binding import find_task
from cerebro.torch.columns.label_counting import label_tensors
from cerebro.torch.columns.padding import Padding
from cerebro.torch.estimator import Estimator
from cerebro.torch.tensors import HALF, call, device, get_logits


class Scored(NamedTuple):
    """A batch's loss, and its outputs if there are any. `divisor` is None if it is the rows."""

    loss: Any
    outputs: Any
    divisor: Any


class LossTotal:
    """The sum of a hop's losses, and what to divide it by. No step waits for the device.

    Batches are added many at a time, since each operation costs a small model's step a percent.
    """

    def __init__(self, is_sum: bool) -> None:
        self._is_sum = is_sum
        self._sums = torch.zeros(2, dtype=torch.float64, device=device())
        self._pending: list[tuple[Any, Any, int]] = []

    def add(self, loss: Any, divisor: Any, rows: int) -> None:
        self._pending.append((loss.detach(), divisor, rows))
        if len(self._pending) == 256:
            self._add_pending()

    def add_many(self, losses: Any, divisors: Any, rows: int) -> None:
        """Adds batches of so many rows, whose losses and divisors are each in one tensor."""
        if divisors is None:
            self._add_by_rows(_widen(losses), torch.full([len(losses)], rows))
        else:
            self._add_by_divisors(_widen(losses), _widen(divisors))

    def sums(self) -> list[float]:
        self._add_pending()
        return list(self._sums.tolist())

    def _add_pending(self) -> None:
        if plain := [(loss, rows) for loss, divisor, rows in self._pending if divisor is None]:
            rows = torch.tensor([rows for _, rows in plain]).to(device(), non_blocking=True)
            self._add_by_rows(_stack([loss for loss, _ in plain]), rows)
        if divided := [each[:2] for each in self._pending if each[1] is not None]:
            self._add_by_divisors(*map(_stack, zip(*divided, strict=True)))
        self._pending.clear()

    def _add_by_rows(self, losses: Any, rows: Any) -> None:
        self._sums += torch.stack([(losses if self._is_sum else losses * rows), rows]).sum(1)

    def _add_by_divisors(self, losses: Any, divisors: Any) -> None:
        weighted = torch.where(divisors > 0, losses * divisors, 0)  # NaN with no counted target
        self._sums += torch.stack([weighted, divisors]).sum(1)


def _stack(numbers: Any) -> Any:
    return _widen(torch.stack([each.reshape(()) if each.ndim else each for each in numbers]))


def _widen(numbers: Any) -> Any:
    return numbers.flatten().to(device(), torch.float64)


class Objective:
    """Runs the model and the loss, or the `step_fn`, in the trial's precision."""

    def __init__(self, estimator: Estimator, signature: Signature) -> None:
        self._model = torch.compile(estimator.model) if estimator.compile else estimator.model
        self._estimator = estimator  # whose functions are replaced as the trial's state is restored
        self._half = HALF.get(estimator.precision)
        self._task = find_task(estimator.loss)[0]
        self.padding = Padding(signature)
        self.class_weights = _class_weights(estimator, signature)
        wire = signature.wires[signature.labels] if isinstance(signature.labels, int) else None
        lows = [signature.columns[name].low for name in wire.columns] if wire else [-math.inf]
        self._lowest = min(0, *lows)  # of the labels
        is_own_mean = self._task == "other" and getattr(estimator.loss, "reduction", None) != "sum"
        may_ignore = bool(self.padding) or self._lowest in (PADDING, -math.inf)
        self._weighs_by_labels = is_own_mean and may_ignore

    def __call__(self, inputs: Any, labels: Any, weights: Any, training: bool) -> Scored:
        if self._half is None:
            return self._run(inputs, labels, weights, training)
        with torch.autocast(device().type, self._half):
            return self._run(inputs, labels, weights, training)

    def _run(self, inputs: Any, labels: Any, weights: Any, training: bool) -> Scored:
        """A user's own loss is taken for a mean over the labels that are not padding or -100."""
        scored = self._score(inputs, labels, weights, training)
        tensors = label_tensors(inputs, labels) if self._weighs_by_labels else []
        if scored.divisor is not None or len(tensors) != 1:
            return scored
        if self.padding:
            return scored._replace(divisor=self.padding.counted(labels).sum())
        if tensors[0].is_floating_point() and self._lowest != PADDING:
            return scored
        return scored._replace(divisor=(tensors[0] != PADDING).sum())

    def _score(self, inputs: Any, labels: Any, weights: Any, training: bool) -> Scored:
        if step_fn := self._estimator.step_fn:
            found = step_fn(self._model, inputs, self.padding.as_collated(labels))
            loss, outputs = found if type(found) in (tuple, list) else (found, None)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise ConfigError(f"step_fn must return a loss of one number; got {loss!r:.200}.")
            return Scored(loss, get_logits(outputs), None)
        return self.of_outputs(get_logits(call(self._model, inputs)), labels, weights, training)

    def of_outputs(self, outputs: Any, labels: Any, weights: Any, training: bool) -> Scored:
        if not self.padding:
            return self._score_rows(outputs, labels, weights, training)
        counted = self.padding.counted(labels)
        weights = None if weights is None else self.padding.by_step(weights, labels)
        is_own_loss_of_classes = self._task == "other" and not labels.is_floating_point()
        if is_own_loss_of_classes or self.padding.own is not None:  # it may need whole sequences
            labels = self.padding.as_collated(labels)
            scored = self._score_rows(outputs, labels, weights, training, counted.sum())
        else:
            weights = None if weights is None else weights[counted]
            scored = self._score_rows(*self.padding.removed(outputs, labels), weights, training)
        is_sum = getattr(self._estimator.loss, "reduction", None) == "sum"
        divisor = counted.sum() if scored.divisor is None else scored.divisor
        return Scored(scored.loss, outputs, None if is_sum else divisor)

    def _score_rows(
        self, outputs: Any, labels: Any, weights: Any, training: bool, steps: Any = None
    ) -> Scored:
        """Applies the loss and the weights. `steps` counts the labels that are not padding."""
        loss_fn, labels = self._estimator.loss, self._fit_labels(labels, outputs)
        if training and self.class_weights is not None:
            numbers = labels.argmax(1) if labels[0].numel() > 1 else labels.flatten().long()
            of_class = self.class_weights[numbers.clamp(0, len(self.class_weights) - 1)]
            weights = of_class if weights is None else weights * of_class
        if weights is None and self._counts_every_row(labels):
            return Scored(loss_fn(outputs, labels), outputs, None)
        divisor = self._count_targets(labels, outputs) if steps is None else steps
        if weights is None:
            return Scored(loss_fn(outputs, labels), outputs, divisor)
        unreduced = copy.copy(loss_fn)
        unreduced.reduction = "none"
        losses = unreduced(outputs, labels)
        if losses.shape[:1] != weights.shape[:1]:
            raise ConfigError(
                'To be weighted, the loss must heed reduction="none", with a loss a row.'
            )
        losses = losses * weights.reshape(weights.shape + (1,) * (losses.ndim - weights.ndim))
        if loss_fn.reduction == "mean":
            if divisor is None:
                return Scored(losses.mean(), outputs, None)
            return Scored(losses.sum() / torch.where(divisor > 0, divisor, 1), outputs, divisor)
        return Scored(
            losses.sum() / (1 if loss_fn.reduction == "sum" else len(losses)), outputs, None
        )

    def _counts_every_row(self, labels: Any) -> bool:
        """Whether the column's range shows that a cross-entropy divides by the rows."""
        estimator = self._estimator
        if self._task != "sparse" or estimator.collate_fn or estimator.augment_fn:
            return False
        ignored = getattr(estimator.loss, "ignore_index", 0)
        return bool(ignored < self._lowest and labels.ndim == 1 and estimator.loss.weight is None)

    def _count_targets(self, labels: Any, outputs: Any) -> Any:
        """What a mean cross-entropy divides by: its counted targets, by their classes' weights."""
        loss_fn = self._estimator.loss
        is_mean = self._task == "sparse" and getattr(loss_fn, "reduction", None) == "mean"
        if not is_mean or labels.ndim >= outputs.ndim:
            return None
        counted = labels != loss_fn.ignore_index
        if loss_fn.weight is None:
            return counted.sum()
        return (loss_fn.weight[labels * counted] * counted).sum()

    def _fit_labels(self, labels: Any, outputs: Any) -> Any:
        """Labels as a known loss takes them. Otherwise (n,) against (n, 1) would broadcast."""
        if not (isinstance(labels, torch.Tensor) and isinstance(outputs, torch.Tensor)):
            return labels
        if self._task == "sparse" and labels.ndim < outputs.ndim:
            return labels.long()
        if self._task in ("binary", "elementwise") and labels.numel() == outputs.numel():
            labels = labels if labels.is_floating_point() else labels.float()
            squeezed = labels.squeeze().shape == outputs.squeeze().shape
            return labels.reshape(outputs.shape) if squeezed else labels
        return labels


@contextmanager
def no_broadcasting() -> Iterator[None]:
    """Torch only warns when a loss pairs every output with every label, and learns nonsense."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Using a target size", UserWarning)
        try:
            yield
        except UserWarning as warning:
            raise ConfigError(f"{warning} Give the labels the output's shape.") from warning


def _class_weights(estimator: Estimator, signature: Signature) -> Any:
    """A weight for each class number. A class that is not named has weight 1."""
    if not estimator.class_weight:
        return None
    numbers = (
        signature.labels.values() if isinstance(signature.labels, dict) else [signature.labels]
    )
    wires = [signature.wires[number] for number in numbers if isinstance(number, int)]
    task = find_task(estimator.loss)[0]
    single = len(wires) == 1 and (wires[0].shape in ((), (1,)) or task == "sparse")
    if not single or wires[0].masked or len(wires[0].shape) > 1 or task not in ("sparse", "binary"):
        raise ConfigError(
            "class_weight needs a cross-entropy loss, and one class for each row. Use "
            "sample_weight_column instead."
        )
    wire = wires[0]
    highest = int((wire.bounds or (0, signature.columns[wire.columns[0]].high))[1])
    count = wire.shape[0] if wire.shape not in ((), (1,)) else max(highest, 1) + 1
    classes = wire.classes or tuple(range(count))
    if unknown := [label for label in estimator.class_weight if label not in classes]:
        raise ConfigError(
            f"class_weight names {listed(unknown)}, but the classes are {listed(classes)}."
        )
    weights = [float(estimator.class_weight.get(label, 1)) for label in classes]
    return torch.tensor(weights, device=device())
