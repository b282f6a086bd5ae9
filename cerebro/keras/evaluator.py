"""A compiled Keras model as an `Evaluator`. It predicts eagerly, which needs no trace."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.decoding import Array, flat_rows
from cerebro.keras import backends, internals
from cerebro.keras.backends.base import Transformation
from cerebro.keras.backends.loops import drop_totals
from cerebro.keras.building import contained, quiet_tracing
from cerebro.keras.scoring.binary_metrics import taking_second_class
from cerebro.keras.scoring.internals import watching_means
from cerebro.keras.scoring.metric_merging import is_known_sum
from cerebro.keras.scoring.validation_loss import ValidationLoss, loss_totals
from cerebro.keras.sequences import stateful
from cerebro.keras.sequences.padding import LabelPadding
from cerebro.keras.xla import is_dense
from cerebro.models.signature import Signature
from cerebro.training.evaluation.evaluator import Evaluator, RowTerms
from cerebro.training.evaluation.predicted import Predicted, joined, mapped

_LARGER_BATCHES = 8  # than in training, which keeps activations for gradients
_MOST_ROWS, _MOST_PRODUCTS = 4096, 1 << 27  # in a batch; the latter of rows and weights
_EAGER_MEASURES = 16  # after these, many more are to come, and a trace pays

Scope = Callable[[Any], AbstractContextManager[Any]]


class KerasEvaluator(Evaluator):
    """Measures by the loss and the metrics that the model was compiled with.

    The loss is that of `ValidationLoss`. A model that computes its loss in a method of its own
    reports only the metrics.
    """

    def __init__(
        self,
        model: Any,
        signature: Signature,
        batch_size: int,
        transformation: Transformation | None,
    ) -> None:
        self._model, self._signature, self._transformation = model, signature, transformation
        self._fixed_size, self._padding = (
            stateful.fixed_batch_size(model),
            LabelPadding(model, signature),
        )
        self._batch_size = self._fixed_size or _choose_batch_size(model, signature, batch_size)
        self._loss = ValidationLoss(model, signature)
        is_plain = internals.has_own(model, "test_step", "compute_loss")
        self.measures_loss = self._loss.is_compiled or not is_plain  # else all is from add_loss
        self._traced, self._measured = backends.current().traced(self._results), 0

    def predict(self, arrays: list[Array]) -> Predicted:
        if self._fixed_size is None:
            return self._predict(arrays)
        with stateful.from_the_start(self._model):
            predicted = self._predict([stateful.fill_up(a, self._fixed_size) for a in arrays])
        return predicted.take(np.arange(min(len(arrays[0]), predicted.rows)))

    def _predict(self, arrays: list[Array]) -> Predicted:
        window = Window(arrays, np.arange(len(arrays[0])))
        if self._transformation is None:
            return self.predict_window(window, self._signature)
        seeds = {id(internals.raw(variable)) for variable in self._model.variables}
        rows = iter([window])
        with self._transformation.batches(rows, True, self._batch_size, 0, seeds) as dataset:
            return joined(self.predict_batches(dataset))

    def predict_window(
        self, window: Window, signature: Signature, scope: Scope = nullcontext
    ) -> Predicted:
        """`scope` stands around the call on each batch, as in a `ModelStep`."""
        backend, size = backends.current(), self._batch_size
        rows = signature.nest(backend.tensors(window.arrays, signature.wires))
        starts = range(0, len(window.order), size)
        batches = (backend.take(rows, window.order[start : start + size]) for start in starts)
        return joined(self.predict_batches(batches, scope))

    def predict_batches(
        self, batches: Iterable[Any], scope: Scope = nullcontext
    ) -> list[Predicted]:
        parts = []
        for batch in batches:
            has_more = self._signature.labels is not None or self._signature.weights is not None
            whole = batch if has_more or self._transformation else (batch,)
            inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(whole)
            with (
                scope(batch),
                stateful.as_in_a_step(self._model),
                internals.zeroing_penalties(self._model),
            ):
                outputs = self._model(inputs, training=False)
                added = [] if self.measures_loss else self._model.losses
            nests = {"labels": labels, "outputs": outputs, "weights": weights}
            nests |= {"masks": mapped(internals.get_mask, outputs)}
            nests |= {"logits": mapped(internals.get_logits, outputs)}
            nests |= {"counted": self._padding.counted(labels) if self._padding else None}
            rows = len(keras.tree.flatten(outputs)[0])
            other_loss = sum(float(keras.ops.sum(loss)) for loss in added)
            parts.append(Predicted(rows, **mapped(_array, nests), other_loss=other_loss))
        return parts

    def measure(self, predicted: Predicted) -> dict[str, float]:
        self._measured += 1
        results = self._traced if self._measured > _EAGER_MEASURES else self._results
        with quiet_tracing():
            found = results(**mapped(keras.ops.convert_to_tensor, predicted.nests))
        values = {name: float(value) for name, value in found.items() if not len(np.shape(value))}
        losses = self._loss.means(values) if self.measures_loss else {"loss": predicted.other_loss}
        return losses | drop_totals(values)

    def split_by_row(self, predicted: Predicted) -> dict[str, RowTerms]:
        """Notes what Keras's own loss and metrics average, for one output that has no mask."""
        if len(self._signature.outputs) != 1 or self._padding:
            return {}
        with watching_means(self._model) as values:
            _, calls = self._call_compiled(**mapped(keras.ops.convert_to_tensor, predicted.nests))
        if len(calls) != 1 or any(mask is not None for mask in calls[0].masks):
            return {}
        loss = calls[0].loss
        if internals.runs_keras_own(loss) and loss.reduction in ("sum_over_batch_size", "mean"):
            values["loss"] = calls[0].values
        arrays = {name: _array(each) for name, each in values.items()}
        if any(array.shape[:1] != (predicted.rows,) for array in arrays.values()):
            return {}
        terms = {name: flat_rows(array).mean(axis=1) for name, array in arrays.items()}
        if "loss" in terms and calls[0].weights is not None:
            weights = _array(calls[0].weights).ravel()
            if len(weights) != predicted.rows:
                return {}
            terms["loss"] *= weights
        return {name: RowTerms(each) for name, each in terms.items()}

    def tally(self, predicted: Predicted) -> dict[str, Array]:
        """Has the loss's totals, and each metric's variables by that metric's place."""
        _, calls = self._call_compiled(**mapped(keras.ops.convert_to_tensor, predicted.nests))
        sums = {name: [total] for name, total in loss_totals(calls).items()}
        sums |= {place: metric.variables for place, metric in self._list_sums().items()}
        flat = {name: [np.ravel(_array(each)) for each in own] for name, own in sums.items()}
        return {name: np.concatenate(own, dtype="float64") for name, own in flat.items()}

    def measure_tally(self, tally: dict[str, Array]) -> dict[str, float]:
        totals = {name: sums[0] for name, sums in tally.items()}
        found, given = self._loss.means(totals) if self.measures_loss else {}, []
        for place, metric in self._list_sums().items():
            if place in tally:
                ends = np.cumsum([math.prod(each.shape) for each in metric.variables])
                for each, sums in zip(metric.variables, np.split(tally[place], ends), strict=False):
                    each.assign(sums.reshape(each.shape).astype(each.dtype))
                given.append(metric)
        for name, metric in internals.name_metrics(self._model).items():
            if any(metric is each for each in given):
                value = internals.flat_logs({name: metric.result()})[name]
                found |= {} if len(np.shape(value)) else {name: float(value)}
        return found

    def _list_sums(self) -> dict[str, Any]:
        """Lists the compiled metrics whose variables are sums."""
        lists = (internals.list_compiled_metrics(self._model, each) for each in (False, True))
        numbered = enumerate(metric for each in lists for metric in each)
        return {f"metric {n}": m for n, m in numbered if m.variables and is_known_sum(m)}

    @contextmanager
    def lend_model(self) -> Iterator[Any]:
        with contained(), stateful.from_the_start(self._model):
            keras.utils.set_random_seed(0)
            yield self._model

    def _results(
        self, labels: Any, outputs: Any, weights: Any, masks: Any, logits: Any, counted: Any
    ) -> dict[str, Any]:
        found, calls = self._call_compiled(labels, outputs, weights, masks, logits, counted)
        return found | loss_totals(calls)

    def _call_compiled(
        self, labels: Any, outputs: Any, weights: Any, masks: Any, logits: Any, counted: Any
    ) -> tuple[dict[str, Any], list[internals.LossCall]]:
        if masks is not None:
            outputs = mapped(internals.attach_mask, outputs, masks)
        if logits is not None:
            outputs = mapped(internals.attach_logits, outputs, logits)
        with (
            self._loss.watching() as calls,
            self._padding.ignored(counted),
            taking_second_class(self._model, self._signature),
        ):
            found = internals.compiled_results(
                self._model, labels, outputs, weights, self._loss.is_compiled
            )
        return found, calls


def _choose_batch_size(model: Any, signature: Signature, in_training: int) -> int:
    """Chooses many rows for a small model of flat inputs, whose eager call is mostly overhead."""
    size = in_training * _LARGER_BATCHES
    is_flat = all(len(wire.shape) <= 1 for wire in signature.input_wires)
    if signature.transformed or not (is_flat and model.built and is_dense(model)):
        return size
    return max(size, min(_MOST_ROWS, _MOST_PRODUCTS // (1 + int(model.count_params()))))


def _array(tensor: Any) -> Array:
    array = np.asarray(tensor)
    return array.astype("float32") if array.dtype.name in ("float16", "bfloat16") else array
