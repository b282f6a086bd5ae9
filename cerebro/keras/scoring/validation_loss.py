"""The loss that ranks Keras trials: a mean over all counted labels, with no penalty.

Keras's own adds the regularizers, and weights each batch by its rows, however few labels count.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any

import keras
from keras import ops

from cerebro.data.loading.loader import Window
from cerebro.data.tensors.wiring import PADDING
from cerebro.keras import internals
from cerebro.keras.backends.loops import TOTAL
from cerebro.keras.sequences.padding import LabelPadding, raise_rank
from cerebro.models.signature import Signature, fill
from cerebro.training.evaluation.label_digests import (
    add_counts,
    count_array,
    digest_terms,
)

_COUNTS = (f"{TOTAL}weighty", f"{TOTAL}labels", f"{TOTAL}weights")  # as in a LabelCount
_MEANS = ("sum_over_batch_size", "mean")

Totals = dict[str, Any]


class ValidationLoss:
    """Takes totals from the steps of one model, and works out its losses from their sums.

    Attributes:
        is_compiled: Whether Keras's own step computes the loss, from compiled losses. If not, the
            step's own report is all there is, so the penalties are turned off in it.
        key: What decides a step's totals, beside the model and its outputs' tasks.
    """

    def __init__(self, model: Any, signature: Signature) -> None:
        self._model, self._signature = model, signature
        self._padding = LabelPadding(model, signature)
        has_losses = internals.compiled_parts(model)[0] is not None
        self.is_compiled = has_losses and internals.has_own(model, "test_step", "compute_loss")
        labels = [signature.columns[name] for each in signature.outputs for name in each.labels]
        self._may_ignore = any(column.low == PADDING for column in labels)
        self.key = signature.transformed, self._may_ignore

    @contextmanager
    def step_totals(self, batch: Any) -> Iterator[Totals]:
        """Stands around a step on the batch. The totals are there when it ends.

        Each costs a small model's step some percent, so there are none that can be had otherwise.
        """
        totals: Totals = {}
        if not self.is_compiled:
            with internals.zeroing_penalties(self._model):
                yield totals
            if self._signature.transformed or self._padding:
                self._count_batch(totals, *keras.utils.unpack_x_y_sample_weight(batch)[1:])
            return
        with self.watching() as calls, internals.watching_penalties(self._model) as penalties:
            yield totals
        is_masked = any(_counted(call) is not None for call in calls)
        may_differ = is_masked or self._may_ignore or self._signature.transformed
        if may_differ or penalties or any(call.loss.reduction not in _MEANS for call in calls):
            totals |= loss_totals(calls)
        for call in calls if may_differ else ():
            for labels in keras.tree.flatten(call.labels):
                _count(totals, labels, _counted(call), call.weights, self._is_one_hot(call.place))

    def watching(self) -> AbstractContextManager[list[internals.LossCall]]:
        """Lists the calls of the compiled losses. Enter it before `LabelPadding.ignored`."""
        return internals.watching_losses(self._model) if self.is_compiled else nullcontext([])

    def count_window(self, window: Window) -> tuple[int, ...]:
        """The `LabelCount` of rows whose step has no totals for that."""
        signature, counts = self._signature, []
        weights = None if signature.weights is None else window.arrays[signature.weights]
        for place, labels in enumerate(keras.tree.flatten(fill(signature.labels, window.arrays))):
            if labels is not None and labels.dtype != object:
                labels = labels.argmax(-1) if self._is_one_hot(place) else labels
                counts.append(count_array(labels, weights))
        return add_counts(counts)

    def means(self, totals: Mapping[str, Any]) -> dict[str, float]:
        """The loss, and of several outputs each one's, under Keras's names."""
        if f"{TOTAL}loss 0" not in totals:
            return {}
        means, loss, divisors = [], 0.0, 0.0
        for number, weight in enumerate(internals.loss_weights(self._model)):
            divisor = float(totals[f"{TOTAL}divisor {number}"])
            means.append(float(totals[f"{TOTAL}loss {number}"]) / divisor if divisor else 0.0)
            loss, divisors = loss + means[-1] * weight, divisors + divisor
        names = [tracker.name for tracker in internals.loss_trackers(self._model)]
        return {"loss": loss if divisors else math.nan, **dict(zip(names, means, strict=False))}

    def correct(self, reported: Mapping[str, Any], totals: Mapping[str, Any]) -> dict[str, float]:
        """Returns the means that differ from what Keras has reported by more than rounding."""
        return {
            name: mean
            for name, mean in self.means(totals).items()
            if name in reported and not math.isclose(reported[name], mean, rel_tol=1e-6)
        }

    def _count_batch(self, totals: Totals, labels: Any, weights: Any) -> None:
        """Counts all labels but the padding, for a step that tells nothing of its masks."""
        leaves = keras.tree.flatten(labels)
        marks = keras.tree.flatten(self._padding.counted(labels)) if self._padding else []
        for place, leaf in enumerate(leaves):
            counted = marks[place] if marks else None
            own = keras.tree.flatten(weights)
            _count(totals, leaf, counted, own[min(place, len(own) - 1)], self._is_one_hot(place))

    def _is_one_hot(self, place: int) -> bool:
        outputs = self._signature.outputs
        return place < len(outputs) and outputs[place].task == "categorical"


def loss_totals(calls: list[internals.LossCall]) -> Totals:
    """Totals each compiled loss over the batch, with what that sum is to be divided by."""
    totals = {}
    for number, call in enumerate(calls):
        rows = ops.cast(ops.shape(keras.tree.flatten(call.outputs)[0])[0], "float32")
        value, counted = ops.mean(ops.cast(call.value, "float32")), _counted(call)
        if call.loss.reduction == "sum":
            divisor, value = rows, value / rows
        elif call.loss.reduction == "mean_with_sample_weight" and call.weights is not None:
            divisor = ops.sum(_spread_weights(call.values, counted, call.weights))
        elif counted is not None:
            divisor = ops.sum(ops.cast(counted, "float32"))
        elif _is_numeric(call.labels) and not len(call.values.shape):  # a user's own mean
            kept = ops.not_equal(ops.cast(call.labels, "float32"), PADDING)
            divisor = ops.sum(ops.cast(kept, "float32"))
        else:
            divisor = rows
        totals[f"{TOTAL}loss {number}"] = ops.where(divisor > 0, value * divisor, 0)
        totals[f"{TOTAL}divisor {number}"] = divisor
    return totals


def label_count(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[int, ...]:
    """The `LabelCount` of the steps between two sums of totals; empty if they have none."""
    return tuple(int(after[name] - before[name]) for name in _COUNTS if name in after)


def _counted(call: internals.LossCall) -> Any:
    """The mask that a loss applies: for padding, for masked outputs and for an ignored class."""
    masks = [mask for mask in call.masks if mask is not None]
    return reduce(ops.logical_and, masks) if masks else None


def _count(totals: Totals, labels: Any, counted: Any, weights: Any, is_one_hot: bool) -> None:
    """Adds to the totals of a `LabelCount`. It is `count_array`, within a step."""
    if not _is_numeric(labels):
        return
    labels = ops.cast(ops.argmax(labels, axis=-1) if is_one_hot else labels, "float32")
    present = _spread_weights(labels, counted, ops.not_equal(labels, PADDING))
    weights = _spread_weights(labels, present, weights)
    # Keras can view a tensor as another type only if the length of its last axis is static.
    bits = [ops.view(each[..., None], "int32")[..., 0] for each in (labels, weights)]
    terms = digest_terms(*bits)
    sums = [ops.sum(ops.cast(ops.not_equal(weights, 0), "int32"))]
    sums += [ops.sum(each * ops.cast(present, "int32")) for each in terms]
    for name, value in zip(_COUNTS, sums, strict=True):
        totals[name] = totals.get(name, 0) + value


def _is_numeric(labels: Any) -> bool:
    return bool(ops.is_tensor(labels) and keras.backend.standardize_dtype(labels.dtype) != "string")


def _spread_weights(values: Any, counted: Any, weights: Any) -> Any:
    """A weight for each value. Masks and weights span the values' first axes."""
    product, rank = ops.ones_like(values, dtype="float32"), len(values.shape)
    for factor in (counted, weights):
        if factor is not None:
            factor = ops.cast(factor, "float32")
            if len(factor.shape) > rank:
                factor = ops.max(factor, axis=tuple(range(rank, len(factor.shape))))
            product *= raise_rank(factor, rank)
    return product
