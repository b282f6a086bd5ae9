"""One batch's loss."""

import copy
import math
import numbers
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from cerebro.checks import listed
from cerebro.data.tensors.wiring import PADDING
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature
from cerebro.torch.binding import find_task
from cerebro.torch.columns import tokens
from cerebro.torch.columns.classifying import has_only_accuracy
from cerebro.torch.columns.label_counting import label_tensors
from cerebro.torch.columns.padding import Padding
from cerebro.torch.estimator import Estimator
from cerebro.torch.tensors import HALF, derive, device, get_host_copy, get_logits, pick


class Scored(NamedTuple):
    """A batch's loss, and its outputs if there are any.

    Attributes:
        divisor: What the loss is a mean over, or None if that is the rows.
        count: The divisor again, if it counts tokens or the like, of which a row may have any
            number. The batches of an optimizer step are then weighted by it.
    """

    loss: Any
    outputs: Any
    divisor: Any
    count: Any = None


class Objective:
    """Runs the model and the loss, or the `step_fn`, in the trial's precision."""

    def __init__(self, estimator: Estimator, signature: Signature) -> None:
        self._model = torch.compile(estimator.model) if estimator.compile else estimator.model
        self._estimator = estimator  # whose functions are replaced as the trial's state is restored
        self._half = HALF.get(estimator.precision)
        self._task, from_logits = find_task(estimator.loss)
        self._takes_probabilities = self._task == "binary" and not from_logits
        self.padding = Padding(signature)
        self.class_weights = _class_weights(estimator, signature)
        wire = signature.wires[signature.labels] if isinstance(signature.labels, int) else None
        lows = [signature.columns[name].low for name in wire.columns] if wire else [-math.inf]
        self._lowest = min(0, *lows)  # of the labels
        is_own_mean = self._task == "other" and getattr(estimator.loss, "reduction", None) != "sum"
        self._has_gaps = bool(self.padding) or self._lowest == PADDING
        may_ignore = self._has_gaps or self._lowest == -math.inf or bool(estimator.augment_fn)
        self._weighs_by_labels = is_own_mean and may_ignore
        self._ignored = getattr(estimator.loss, "ignore_index", PADDING)
        self._may_ignore = may_ignore or self._ignored >= self._lowest
        self.is_causal = tokens.find_causal(estimator.model) is not None
        self._has_classes_last = _has_classes_last(estimator, self._task)

    def __call__(self, inputs: Any, labels: Any, weights: Any, training: bool) -> Scored:
        if self._half is None:
            return self._run(inputs, labels, weights, training)
        with torch.autocast(device().type, self._half):
            return self._run(inputs, labels, weights, training)

    @property
    def scores_each_row(self) -> bool:
        """Whether the loss is a library's that never compares a batch's rows."""
        is_models = isinstance(self._estimator.loss, str)
        return self._task != "other" or (
            is_models and tokens.scores_each_row(self._estimator.model)
        )

    def targets(self, inputs: Any, labels: Any) -> Any:
        """The labels that the outputs are judged against, step for step.

        They may travel in the inputs, and a causal model's own loss, or the user's, shifts them.
        """
        labels = _find_labels(inputs, labels)
        if isinstance(labels, Mapping) and isinstance(self._estimator.loss, str):  # of keywords
            labels = labels.get("labels", labels)
        if not (self.is_causal and self._task == "other" and tokens.are_tokens(labels)):
            return labels
        if isinstance(inputs, Mapping) and "shift_labels" in inputs:
            return inputs["shift_labels"]
        if isinstance(self._estimator.loss, str):
            return derive(tokens.shift, labels)
        return tokens.shift_if_repeated(inputs, labels)

    def pair(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """A batch's outputs and targets as metrics get them: a row for each step that counts."""
        if self.is_causal and _are_logits(outputs, targets) and self._has_classes_last:
            outputs, targets = tokens.fit_steps(outputs, targets)
        if self.padding or not self.is_by_token(outputs, targets):
            return self.padding.removed(outputs, targets)
        counted = get_host_copy(targets) != self._ignored
        return pick(outputs.detach(), counted), pick(targets, counted)

    def is_by_token(self, outputs: Any, labels: Any) -> bool:
        """Whether the outputs are known to have the shape (rows, steps, classes)."""
        fits = _are_logits(outputs, labels) and outputs.shape[:2] == labels.shape
        return fits and self._has_classes_last

    def _run(self, inputs: Any, labels: Any, weights: Any, training: bool) -> Scored:
        """A user's own loss is taken for a mean over the labels that are not padding or -100."""
        targets = self.targets(inputs, labels)  # first, since a step may take them from the inputs
        scored = self._score(inputs, labels, weights, training)
        if scored.count is not None:
            return scored
        tensors, divisor = label_tensors(None, targets), scored.divisor
        if len(tensors) != 1:
            return scored
        only = get_host_copy(tensors[0])
        if self._weighs_by_labels and self.padding:
            divisor = self.padding.counted(only).sum()
        elif self._weighs_by_labels and (self._has_gaps or not only.is_floating_point()):
            divisor = (only != self._ignored).sum()
        varies = self._has_gaps or (self._may_ignore and only.ndim > 1)
        return scored._replace(divisor=divisor, count=divisor if varies else None)

    def _score(self, inputs: Any, labels: Any, weights: Any, training: bool) -> Scored:
        if step_fn := self._estimator.step_fn:
            return _read_step(step_fn(self._model, inputs, self.padding.as_collated(labels)))
        if isinstance(self._estimator.loss, str):
            keywords = labels if isinstance(labels, Mapping) else {"labels": labels}
            return _read_models_loss(self._forward(inputs, **({} if labels is None else keywords)))
        outputs = get_logits(self._forward(inputs))
        return self.of_outputs(outputs, _find_labels(inputs, labels), weights, training)

    def _forward(self, inputs: Any, **keywords: Any) -> Any:
        if isinstance(inputs, Mapping):
            return self._model(**{**inputs, **keywords})
        return self._model(inputs, **keywords)

    def of_outputs(self, outputs: Any, labels: Any, weights: Any, training: bool) -> Scored:
        if not self.padding and self._task == "sparse" and self.is_by_token(outputs, labels):
            weights = None if weights is None else weights.repeat_interleave(labels.shape[1])
            labels = derive(torch.flatten, labels)
            scored = self._score_rows(outputs.flatten(0, 1), labels, weights, training)
            return scored._replace(outputs=outputs)
        if not self.padding:
            return self._score_rows(outputs, labels, weights, training)
        counted = self.padding.counted(get_host_copy(labels))
        weights = None if weights is None else self.padding.by_step(weights, labels)
        is_own_loss_of_classes = self._task == "other" and not labels.is_floating_point()
        if is_own_loss_of_classes or self.padding.own is not None:  # it may need whole sequences
            labels = self.padding.as_collated(labels)
            scored = self._score_rows(outputs, labels, weights, training, counted.sum())
        else:
            weights = None if weights is None else pick(weights, counted)
            scored = self._score_rows(*self.padding.removed(outputs, labels), weights, training)
        is_sum = getattr(self._estimator.loss, "reduction", None) == "sum"
        divisor = counted.sum() if scored.divisor is None else scored.divisor
        return Scored(scored.loss, outputs, None if is_sum else divisor)

    def _score_rows(
        self, outputs: Any, labels: Any, weights: Any, training: bool, steps: Any = None
    ) -> Scored:
        """Applies the loss and the weights. `steps` counts the labels that are not padding."""
        if self._half and self._takes_probabilities:  # CUDA's autocast refuses such a loss
            with torch.autocast(outputs.device.type, enabled=False):
                scored = self._apply_loss(outputs.float(), labels, weights, training, steps)
            return scored._replace(outputs=outputs)
        return self._apply_loss(outputs, labels, weights, training, steps)

    def _apply_loss(
        self, outputs: Any, labels: Any, weights: Any, training: bool, steps: Any
    ) -> Scored:
        loss_fn, labels = self._estimator.loss, self._fit_labels(labels, outputs)
        if training and self.class_weights is not None:
            classes = labels.argmax(1) if labels[0].numel() > 1 else labels.flatten().long()
            of_class = self.class_weights[classes.clamp(0, len(self.class_weights) - 1)]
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
        if loss_fn.weight is None:
            return (get_host_copy(labels) != loss_fn.ignore_index).sum()
        counted = labels != loss_fn.ignore_index
        return (loss_fn.weight[labels * counted] * counted).sum()

    def _fit_labels(self, labels: Any, outputs: Any) -> Any:
        """Labels as a known loss takes them. Otherwise (n,) against (n, 1) would broadcast."""
        if not (isinstance(labels, torch.Tensor) and isinstance(outputs, torch.Tensor)):
            return labels
        if self._task == "sparse" and labels.ndim < outputs.ndim:
            return derive(torch.Tensor.long, labels)
        if self._task in ("binary", "elementwise") and labels.numel() == outputs.numel():
            if self._takes_probabilities or not labels.is_floating_point():
                labels = labels.to(outputs.dtype if self._takes_probabilities else torch.float32)
            squeezed = labels.squeeze().shape == outputs.squeeze().shape
            return labels.reshape(outputs.shape) if squeezed else labels
        return labels


def _find_labels(inputs: Any, labels: Any) -> Any:
    """With no labels of its own, a batch has them where Hugging Face's models take them."""
    return inputs.get("labels") if labels is None and isinstance(inputs, Mapping) else labels


def _are_logits(outputs: Any, labels: Any) -> bool:
    return isinstance(outputs, torch.Tensor) and outputs.ndim == 3 and tokens.are_tokens(labels)


def _has_classes_last(estimator: Estimator, task: str) -> bool:
    """Whether outputs for sequences have their classes last. Torch's own have them second."""
    if task != "other":
        return tokens.is_transformers(estimator.model)
    has_transformers = any(map(tokens.is_transformers, estimator.model.modules()))
    return has_transformers or has_only_accuracy(estimator.metrics)


def _read_step(returned: Any) -> Scored:
    parts = returned if type(returned) in (tuple, list) else [returned]
    if not 1 <= len(parts) <= 3:
        raise ConfigError(
            "step_fn must return loss, (loss, outputs) or (loss, outputs, count); got "
            f"{len(parts)} values."
        )
    loss, (outputs, count) = parts[0], [*parts[1:], None, None][:2]
    if not _is_one_number(loss):
        raise ConfigError(f"step_fn must return a loss of one number; got {loss!r:.200}.")
    if isinstance(count, numbers.Real):
        count = torch.tensor(count, device="cpu")
    if count is not None and not _is_one_number(count):
        raise ConfigError(
            "The third value that step_fn returns must be one number: how many items its loss is "
            f"a mean over. Got {count!r:.200}."
        )
    count = None if count is None else count.detach()
    return Scored(loss, get_logits(outputs), count, count)


def _read_models_loss(returned: Any) -> Scored:
    if isinstance(returned, Mapping):
        loss, outputs = returned.get("loss"), returned.get("logits")
    elif type(returned) in (tuple, list):
        loss, outputs = [*returned, None][:2]
    else:
        loss, outputs = getattr(returned, "loss", returned), getattr(returned, "logits", None)
    if not _is_one_number(loss):
        raise ConfigError(
            'With loss="model", model(**inputs, labels=labels) must return an object whose .loss '
            "is one number, but it gave none. Use a model with a head, such as "
            "AutoModelForCausalLM's, and give it labels. Or pass a loss of your own."
        )
    return Scored(loss, outputs, None)


def _is_one_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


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
    labels = signature.labels.values() if isinstance(signature.labels, dict) else [signature.labels]
    wires = [signature.wires[number] for number in labels if isinstance(number, int)]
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
