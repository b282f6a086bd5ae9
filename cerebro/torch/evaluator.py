"""A PyTorch model, with its loss and metrics, as an `Evaluator`."""

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.columns.padding import Padding
from cerebro.torch.estimator import Estimator
from cerebro.torch.metrics import Metrics
from cerebro.torch.objective import LossTotal, Objective
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import on_device, to_numbers
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.evaluation.predicted import Predicted, joined, mapped
from cerebro.training.spec import builders_settings


class TorchEvaluator(Evaluator):
    """Only a `step_fn` can tell its own loss, so under one the loss is all `other_loss`.

    A batch whose rows a `collate_fn` reorders is predicted row by row, to keep the table's order.
    """

    def __init__(self, estimator: Estimator, signature: Signature, metrics: Metrics) -> None:
        self._estimator = copy.copy(estimator)
        self._estimator.compile = False
        self._batches = Batches(signature, estimator.collate_fn)
        self._objective = Objective(self._estimator, signature)
        self._metrics = metrics
        self.measures_loss = estimator.step_fn is None

    def predict(self, arrays: list[Array]) -> Predicted:
        parts, size, padding = [], self._estimator.batch_size, self._objective.padding
        total = LossTotal(is_sum=False)
        self._estimator.model.eval()
        with builders_settings(self._estimator), Generators.seeded(0).in_use(), torch.no_grad():
            for start in range(0, len(arrays[0]), size):
                rows = [array[start : start + size].copy() for array in arrays]
                inputs, labels, weights = self._batches(rows)
                loss, outputs, divisor = self._objective(inputs, labels, weights, training=False)
                total.add(loss, divisor, len(rows[0]))
                if self._reorders([array[start : start + size] for array in arrays], outputs):
                    numbers = range(start, start + len(rows[0]))
                    parts += [self.predict([a[n : n + 1] for a in arrays]) for n in numbers]
                else:
                    parts.append(convert_batch(len(rows[0]), labels, outputs, weights, padding))
        if self.measures_loss:
            return joined(parts)
        losses, count = total.sums()
        return replace(joined(parts), other_loss=losses / count if count else math.nan)

    def _reorders(self, rows: list[Array], outputs: Any) -> bool:
        if not self._estimator.collate_fn or outputs is None or len(rows[0]) == 1:
            return False
        return not self._batches.keeps_order(rows, self._batches.inputs(rows))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def measure(self, predicted: Predicted) -> dict[str, float]:
        arrays = predicted.labels, predicted.outputs, predicted.weights
        labels, outputs, weights = on_device(mapped(torch.from_numpy, arrays))
        loss = predicted.other_loss
        if self.measures_loss:
            loss = float(self._objective.of_outputs(outputs, labels, weights, training=False).loss)
            if getattr(self._estimator.loss, "reduction", None) == "sum":
                loss /= predicted.rows
        self._metrics.reset()
        self._metrics.update(*self._objective.padding.removed(outputs, labels))
        found = self._metrics.results().items()
        return {"loss": loss} | {k: float(v) for k, v in found if isinstance(v, int | float)}


def convert_batch(
    rows: int, labels: Any, outputs: Any, weights: Any, padding: Padding
) -> Predicted:
    """One batch's tensors as arrays. With no outputs to compare them with, labels are left out."""
    if outputs is None:
        return Predicted(rows, None, None)
    outputs, labels = padding.widened(outputs, labels)
    nests = {"labels": labels, "outputs": outputs, "weights": weights}
    nests |= {"counted": padding.counted(labels) if padding else None}
    return Predicted(rows, **mapped(_copy_to_array, nests))


def _copy_to_array(leaf: Any) -> Array:
    """Wraps what is no numbers, such as a label that only the user's loss reads, as an object."""
    try:
        return to_numbers(torch.atleast_1d(torch.as_tensor(leaf)))
    except (TypeError, ValueError, RuntimeError):
        return np.fromiter([leaf], object)
