"""Giving torchmetrics' classification metrics probabilities, in the shape that each takes.

Left to itself, such a metric guesses for each batch whether it has logits.
"""

import copy
from itertools import product
from typing import Any

import torch

from cerebro.errors import ConfigError
from cerebro.torch.tensors import device

_PACKAGE = "torchmetrics.classification"
_KINDS = ("Binary", "Multiclass", "Multilabel")
_PAIR = "Multiclass of two"


def kind_of(metric: Any) -> str | None:
    """One of `_KINDS`, or `_PAIR`, if the metric or what it wraps classifies."""
    for module in metric.modules() if isinstance(metric, torch.nn.Module) else ():
        for base, kind in product(type(module).__mro__, _KINDS):
            if base.__module__.startswith(_PACKAGE) and base.__name__.startswith(kind):
                return _PAIR if kind == "Multiclass" and module.num_classes == 2 else kind
    return None


def picks_one_class(metrics: Any) -> bool:
    """Whether any of an Estimator's `metrics` takes the highest output for the predicted class."""
    for metric in _list_metrics(metrics):
        is_accuracy = isinstance(metric, str) and metric == "accuracy"
        if is_accuracy or kind_of(metric) not in (None, "Multilabel"):
            return True
    return False


def has_only_accuracy(metrics: Any) -> bool:
    """Whether an Estimator's `metrics` hold no torchmetrics object."""
    return all(isinstance(metric, str | None) for metric in _list_metrics(metrics))


def _list_metrics(metrics: Any) -> list[Any]:
    if hasattr(metrics, "items"):
        return [metric for _, metric in metrics.items()]
    return list(metrics) if isinstance(metrics, list | tuple) else [metrics]


def reshape_for(kind: str | None, chances: Any, labels: Any) -> Any:
    """Probabilities of two classes as the kind takes them: of the second alone, or of both."""
    if not (_is_real(chances) and isinstance(labels, torch.Tensor)):
        return chances
    if kind == "Binary" and _has_class_axis(chances, labels):
        if chances.shape[1] > 2:
            raise ConfigError(
                f"A binary metric cannot judge {chances.shape[1]} classes. Use a multiclass one."
            )
        return chances[:, -1]
    if kind == _PAIR and chances.shape == labels.shape:
        return torch.stack([1 - chances, chances], 1)
    return chances


class EitherScale(torch.nn.Module):  # type: ignore[misc]
    """A classification metric under a loss that does not tell logits from probabilities.

    The outputs are logits if any in the whole pass lies outside 0 to 1, as torchmetrics would
    judge them in one batch. Until one does, it keeps the metric both ways.
    """

    def __init__(self, metric: Any) -> None:
        super().__init__()
        self.of_logits, self.of_chances = metric, copy.deepcopy(metric)
        self.higher_is_better = getattr(metric, "higher_is_better", None)
        self._kind = kind_of(metric)
        self.reset()

    def reset(self) -> None:
        self.metric_state = {"logits": torch.zeros((), dtype=torch.int64, device=device())}
        self.of_logits.reset()
        self.of_chances.reset()

    def update(self, outputs: Any, labels: Any) -> None:
        if not (isinstance(outputs, torch.Tensor) and isinstance(labels, torch.Tensor)):
            self.of_chances.update(outputs, labels)
            return
        labels = self._as_classes(labels, outputs)
        if not _is_real(outputs) or (self._kind == "Multiclass" and outputs.shape == labels.shape):
            self.of_chances.update(outputs, labels)  # they are class numbers
            return
        is_softmax = _has_class_axis(outputs, labels) and outputs.shape[1] > 1
        chances = outputs.softmax(1) if is_softmax else outputs.sigmoid()
        self.of_logits.update(reshape_for(self._kind, chances, labels), labels)
        self.metric_state["logits"] += ((outputs < 0) | (outputs > 1)).any()
        if not self.metric_state["logits"]:
            self.of_chances.update(reshape_for(self._kind, outputs, labels), labels)

    def compute(self) -> Any:
        return (self.of_logits if self.metric_state["logits"] else self.of_chances).compute()

    def _as_classes(self, labels: Any, outputs: Any) -> Any:
        """Integers, though the loss may have wanted one-hot rows, real numbers or a column."""
        is_like_outputs = labels.ndim == 2 and labels.shape == outputs.shape and _is_real(outputs)
        if self._kind in ("Multiclass", _PAIR) and is_like_outputs:
            labels = labels.argmax(1)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        return labels.round().long() if labels.is_floating_point() else labels


def _is_real(outputs: Any) -> bool:
    return isinstance(outputs, torch.Tensor) and outputs.is_floating_point()


def _has_class_axis(outputs: Any, labels: Any) -> bool:
    return bool(outputs.ndim == labels.ndim + 1)
