"""The loss that ranks Keras trials: a mean over all counted labels, with no penalty.

Keras's own adds the regularizers, and weights each batch by its rows, however few labels count.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
from keras import ops

from cerebro.data.tensors.wiring import PADDING
from cerebro.keras import internals
from cerebro.keras.backends.loops import TOTAL
from cerebro.keras.sequences.padding import Padding, with_rank
from cerebro.models.signature import Signature
from cerebro.training.label_digests import LabelCount, digest_terms

Totals = dict[str, Any]


class ValidationLoss:
    """Takes totals from the steps of one model, and works out its losses from their sums.

    Attributes:
        is_compiled: Whether Keras's own step computes the loss, from compiled losses. If not, the
            step's own report is all there is, so the penalties are turned off in it.
    """

    def __init__(self, model: Any, signature: Signature) -> None:
        self._model, self._signature = model, signature
        self._padding = Padding(model, signature)
        has_losses = internals.compiled_parts(model)[0] is not None
        self.is_compiled = has_losses and internals.has_own(model, "test_step", "compute_loss")

    @contextmanager
    def step_totals(self, batch: Any) -> Iterator[Totals]:
        """Stands around a step on the batch. The totals are there when it ends."""
        if self.is_compiled:
            with self.loss_totals() as totals:
                yield totals
            return
        totals = {}
        if isinstance(batch, tuple) and len(batch) in (2, 3):
            self._count_batch(totals, *batch[1:])
        with internals.penalties_zeroed(self._model):
            yield totals

    @contextmanager
    def loss_totals(self) -> Iterator[Totals]:
        """Stands around a call of the compiled losses, and outside `Padding.ignored`."""
        totals: Totals = {}
        with ExitStack() as stack:
            if self.is_compiled:
                stack.enter_context(
                    internals.losses_watched(self._model, partial(self._add, totals))
                )
            yield totals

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

    def _add(self, totals: Totals, number: int, call: internals.LossCall) -> None:
        """Notes what one output's loss came to."""
        divisor = rows = ops.cast(ops.shape(keras.tree.flatten(call.outputs)[0])[0], "float32")
        counted = _counted(call.outputs, call.values)
        if counted is not None:
            divisor = ops.sum(ops.cast(counted, "float32"))
        if call.loss.reduction == "mean_with_sample_weight" and call.weights is not None:
            divisor = ops.sum(_weights_of(call.values, counted, call.weights))
        total = ops.mean(ops.cast(call.value, "float32"))
        if call.loss.reduction == "sum":
            divisor = rows
        else:
            total = ops.where(divisor > 0, total * divisor, 0)
        totals |= {f"{TOTAL}loss {number}": total, f"{TOTAL}divisor {number}": divisor}
        is_one_hot = self._is_one_hot(call.place)
        for labels in keras.tree.flatten(call.labels):
            _count(totals, labels, counted, call.weights, is_one_hot)

    def _count_batch(self, totals: Totals, labels: Any, weights: Any = None) -> None:
        """For a step that tells nothing of its masks: all counts but the padding."""
        leaves = keras.tree.flatten(labels)
        marks = keras.tree.flatten(self._padding.counted(labels)) if self._padding else []
        for place, leaf in enumerate(leaves):
            counted = marks[place] if marks else None
            own = keras.tree.flatten(weights)
            _count(totals, leaf, counted, own[min(place, len(own) - 1)], self._is_one_hot(place))

    def _is_one_hot(self, place: int) -> bool:
        outputs = self._signature.outputs
        return place < len(outputs) and outputs[place].task == "categorical"


def label_count(before: Mapping[str, Any], after: Mapping[str, Any]) -> LabelCount | None:
    """That of the steps between two sums of totals; None if they had no labels."""
    names = [TOTAL + field for field in LabelCount._fields]
    if names[0] not in after:
        return None
    return LabelCount(*(int(after[name] - before[name]) for name in names))


def corrections(reported: Mapping[str, Any], means: Mapping[str, float]) -> dict[str, float]:
    """The means that differ from what Keras reported by more than rounding."""
    return {
        name: mean
        for name, mean in means.items()
        if name in reported and not math.isclose(reported[name], mean, rel_tol=1e-6)
    }


def _counted(outputs: Any, values: Any) -> Any:
    """The mask that a loss applies: that of its outputs, and that of an ignored class."""
    masks = [mask for mask in map(internals.mask_of, (outputs, values)) if mask is not None]
    if len(masks) == 2:
        return ops.logical_and(*masks)
    return masks[0] if masks else None


def _count(totals: Totals, labels: Any, counted: Any, weights: Any, is_one_hot: bool) -> None:
    """Adds to the totals of a `LabelCount`. One-hot labels are class numbers, and -100 is none."""
    if labels is None or keras.backend.standardize_dtype(labels.dtype) == "string":
        return
    labels = ops.cast(ops.argmax(labels, axis=-1) if is_one_hot else labels, "float32")
    present = _weights_of(labels, counted, ops.not_equal(labels, PADDING))
    weights = _weights_of(labels, present, weights)
    # Keras can view a tensor as another type only if the length of its last axis is static.
    bits = [ops.view(each[..., None], "int32")[..., 0] for each in (labels, weights)]
    terms = digest_terms(*bits)
    sums = [ops.sum(ops.cast(ops.not_equal(weights, 0), "int32"))]
    sums += [ops.sum(each * ops.cast(present, "int32")) for each in terms]
    for field, value in zip(LabelCount._fields, sums, strict=True):
        totals[TOTAL + field] = totals.get(TOTAL + field, 0) + value


def _weights_of(values: Any, counted: Any, weights: Any) -> Any:
    """A weight for each value. Masks and weights span the values' first axes."""
    product, rank = ops.ones_like(values, dtype="float32"), len(values.shape)
    for factor in (counted, weights):
        if factor is not None:
            factor = ops.cast(factor, "float32")
            if len(factor.shape) > rank:
                factor = ops.max(factor, axis=tuple(range(rank, len(factor.shape))))
            product *= with_rank(factor, rank)
    return product
