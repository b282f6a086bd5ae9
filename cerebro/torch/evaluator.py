"""A PyTorch model, with its loss and metrics, as an `Evaluator`."""

import copy
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import find_task
from cerebro.torch.columns.padding import Padding
from cerebro.torch.estimator import Estimator, scores_itself
from cerebro.torch.metrics import Accuracy, Metrics
from cerebro.torch.objective import Objective
from cerebro.torch.state.generators import Generators
from cerebro.torch.stepping.loss_total import LossTotal
from cerebro.torch.tensors import autocasting, on_device, to_numbers
from cerebro.training.evaluation.evaluator import Evaluator, RowTerms
from cerebro.training.evaluation.predicted import Predicted, joined, mapped
from cerebro.training.spec import builders_settings


class TorchEvaluator(Evaluator):
    """The loss is all `other_loss` where the outputs and targets do not tell it, as a `step_fn`'s.

    A batch whose rows a `collate_fn` reorders is predicted row by row, to keep the table's order.
    """

    def __init__(self, estimator: Estimator, signature: Signature, metrics: Metrics) -> None:
        self._estimator = copy.copy(estimator)
        self._estimator.compile = False
        self._batches = Batches(signature, estimator.collate_fn)
        self._objective = Objective(self._estimator, signature)
        self._metrics = metrics
        may_shift = self._objective.is_causal and find_task(estimator.loss)[0] == "other"
        self.measures_loss = not (scores_itself(estimator) or may_shift)
        has_words = getattr(estimator.model, "get_output_embeddings", lambda: None)() is not None
        self.has_row_losses = has_words and isinstance(estimator.loss, str)

    def predict(self, arrays: list[Array]) -> Predicted:
        parts, size, padding = [], self._estimator.batch_size, self._objective.padding
        total = LossTotal(is_sum=False)
        self._estimator.model.eval()
        with builders_settings(self._estimator), Generators.seeded(0).in_use(), torch.no_grad():
            for start in range(0, len(arrays[0]), size):
                rows = [array[start : start + size].copy() for array in arrays]
                inputs, labels, weights = self._batches(rows)
                targets = self._objective.targets(inputs, labels)
                loss, outputs, divisor, _ = self._objective(inputs, labels, weights, training=False)
                total.add(loss, divisor, len(rows[0]))
                if self._reorders([array[start : start + size] for array in arrays], outputs):
                    numbers = range(start, start + len(rows[0]))
                    parts += [self.predict([a[n : n + 1] for a in arrays]) for n in numbers]
                else:
                    parts.append(convert_batch(len(rows[0]), targets, outputs, weights, padding))
        if self.measures_loss:
            return joined(parts)
        losses, count = total.sums()
        loss = losses / count if count else math.nan
        return replace(joined(parts), other_loss=loss, other_count=count)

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
        self._metrics.update(*self._objective.pair(outputs, labels))
        found = self._metrics.results().items()
        return {"loss": loss} | {k: float(v) for k, v in found if isinstance(v, int | float)}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def tally(self, predicted: Predicted) -> dict[str, Array]:
        arrays = predicted.labels, predicted.outputs, predicted.weights
        labels, outputs, weights = on_device(mapped(torch.from_numpy, arrays))
        count = predicted.rows if predicted.other_count is None else predicted.other_count
        sums = [predicted.other_loss * count if count else 0, count]
        if self.measures_loss:
            total = LossTotal(getattr(self._estimator.loss, "reduction", None) == "sum")
            scored = self._objective.of_outputs(outputs, labels, weights, training=False)
            total.add(scored.loss, scored.divisor, predicted.rows)
            sums = total.sums()
        self._metrics.reset()
        self._metrics.update(*self._objective.pair(outputs, labels))
        return {"loss": np.array(sums, "float64")} | self._metrics.read_sums()

    def measure_tally(self, tally: dict[str, Array]) -> dict[str, float]:
        (losses, count), found = tally["loss"], self._metrics.measure_sums(tally).items()
        loss = float(losses / count) if count else math.nan
        return {"loss": loss} | {k: float(v) for k, v in found if isinstance(v, int | float)}

    def lend_model(self) -> AbstractContextManager[Any]:
        return lend_model(self._estimator)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def split_by_row(self, predicted: Predicted) -> dict[str, RowTerms]:
        """Scores each row as a batch of its own, if the loss and the metrics are known ones."""
        loss, metrics = self._estimator.loss, self._metrics.objects
        is_torchs = str(getattr(loss, "__module__", "")).startswith("torch.nn.")
        if not (self.measures_loss and is_torchs) or find_task(loss)[0] == "other":
            return {}
        if self._objective.padding or any(type(each) is not Accuracy for each in metrics.values()):
            return {}
        arrays = predicted.outputs, predicted.labels, predicted.weights
        tensors = [each for each in on_device(mapped(torch.from_numpy, arrays)) if each is not None]
        if self._objective.is_by_token(*tensors[:2]):
            return {}

        def score(outputs: Any, labels: Any, weights: Any = None) -> dict[str, Any]:
            value, _, divisor, _ = self._objective.of_outputs(
                outputs, labels, weights, training=False
            )
            found: dict[str, Any] = {"loss": (value,)}
            if divisor is not None:
                found["loss"] = torch.where(divisor > 0, value * divisor, 0), divisor
            for name, metric in metrics.items():
                own = copy.copy(metric)
                own.metric_state = {"counts": 0}  # a tensor would have to be one for each row
                own.update(*self._metrics.check(outputs, labels))
                found[name] = own.metric_state["counts"].unbind()
            return found

        with warnings.catch_warnings(action="ignore"):  # that vmap loops over some losses
            found = torch.vmap(score)(*(tensor.unsqueeze(1) for tensor in tensors))
        return {name: RowTerms(*map(to_numbers, parts)) for name, parts in found.items()}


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


@contextmanager
def lend_model(estimator: Estimator) -> Iterator[Any]:
    """Gives the model in eval mode, under the trial's precision, and with the same draws."""
    with (
        builders_settings(estimator),
        Generators.seeded(0).in_use(),
        torch.no_grad(),
        autocasting(estimator.model, estimator.precision, ()),
    ):
        yield estimator.model.eval()
