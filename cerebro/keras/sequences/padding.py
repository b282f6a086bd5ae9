"""Keeping the padding of ragged labels out of a Keras model's losses and metrics.

The padding marks itself, with a value that no label has, so it passes through a user's function
with the labels. A step finds it, puts 0 in its place, and masks those steps.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
from keras import ops

from cerebro.data.tensors.wiring import PADDING
from cerebro.keras import internals
from cerebro.models.signature import Output, Signature


class LabelPadding:
    """The padding in one model's labels; false if they have none."""

    def __init__(self, model: Any, signature: Signature) -> None:
        self._model = model
        self._outputs, self._columns = signature.outputs, signature.columns

    def __bool__(self) -> bool:
        return any(output.padded_axes for output in self._outputs)

    def counted(self, labels: Any) -> Any:
        """Marks the steps that count, in the structure of `labels`; None where all do."""
        leaves = keras.tree.flatten(labels)
        outputs = [
            each for each in self._outputs if each.labels or len(leaves) == len(self._outputs)
        ]
        return keras.tree.pack_sequence_as(labels, list(map(self._mark, leaves, outputs)))

    def clear(self, labels: Any, counted: Any) -> Any:
        """Puts zeros, which any loss can take, in the steps that are not `counted`."""
        return keras.tree.map_structure(_clear, labels, counted)

    @contextmanager
    def ignored(self, counted: Any = None) -> Iterator[None]:
        """Within this, the compiled losses and metrics take only the `counted` steps.

        Without those, they find the padding in the labels that they are given.
        """
        loss, metrics = internals.compiled_parts(self._model)
        with ExitStack() as stack:
            if self and loss is not None:
                call = partial(self._loss, loss.call, counted)
                stack.enter_context(internals.replacing(loss, call=call))
            if self and metrics is not None:
                update = partial(self._update, counted)
                stack.enter_context(internals.replacing(metrics, update_state=update))
            yield

    def _loss(self, call: Any, counted: Any, labels: Any, outputs: Any, weights: Any = None) -> Any:
        counted = self.counted(labels) if counted is None else counted
        labels = keras.tree.pack_sequence_as(
            outputs, keras.tree.flatten(self.clear(labels, counted))
        )
        losses = internals.losses_by_path(self._model, labels, outputs)
        paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
        parts = zip(paths, *map(keras.tree.flatten, (labels, outputs, counted)), strict=True)
        masked = [_mask_for_loss(losses.get(at), y, p, marks, weights) for at, y, p, marks in parts]
        nests = [keras.tree.pack_sequence_as(outputs, each) for each in zip(*masked, strict=True)]
        return call(nests[0], nests[1], None if weights is None else nests[2])

    def _update(self, counted: Any, labels: Any, outputs: Any, sample_weight: Any = None) -> None:
        counted = self.counted(labels) if counted is None else counted
        labels = self.clear(labels, counted)
        found = internals.metrics_by_output(self._model, labels, outputs, counted)
        for metric, is_weighted, (label, output, marks) in found:
            _update(metric, label, output, marks, sample_weight if is_weighted else None)

    def _mark(self, labels: Any, output: Output) -> Any:
        if labels is None or not output.padded_axes or len(labels.shape) <= output.padded_axes:
            return None
        within = tuple(range(output.padded_axes + 1, len(labels.shape)))
        is_float = "float" in keras.backend.standardize_dtype(labels.dtype)
        marks = ops.isnan(labels) if is_float else ops.equal(labels, PADDING)
        takes_classes = output.classifies or self._has_classes(output)
        if is_float and takes_classes:  # a function may have cast them
            marks = ops.logical_or(marks, ops.equal(labels, PADDING))
        counted = ops.logical_not(ops.any(marks, within) if within else marks)
        has_units = self._has_classes(output) and labels.shape[-1] == output.shape[-1] != 1
        if within and (output.task == "categorical" or has_units):  # one-hot padding is all zeros
            return ops.logical_and(counted, ops.any(ops.not_equal(labels, 0), within))
        return counted

    def _has_classes(self, output: Output) -> bool:
        """Whether a loss of the user's own has one label for each step that may be a class."""
        column = self._columns[output.labels[0]]
        is_class = column.is_text or (column.whole and column.low >= 0)
        return output.task == "other" and is_class and len(column.shape) == output.padded_axes


def _clear(labels: Any, counted: Any) -> Any:
    if counted is None:
        return labels
    return ops.where(raise_rank(counted, len(labels.shape)), labels, ops.zeros_like(labels))


def _mask_for_loss(
    loss: Any, labels: Any, output: Any, counted: Any, weights: Any
) -> tuple[Any, Any, Any]:
    """Masks one output, so that its loss is a mean over its steps. Returns the loss's arguments."""
    if counted is None or loss is None:
        return labels, output, weights
    rank = len(counted.shape)
    if internals.runs_keras_own(loss):
        if len(output.shape) == rank:  # it would average over the steps
            labels, output = raise_rank(labels, rank + 1), raise_rank(output, rank + 1)
        rank = len(output.shape) - 1
    else:
        rank = len(loss.call(ops.cast(labels, loss.dtype), ops.cast(output, loss.dtype)).shape)
        if rank < len(counted.shape):  # it masks by itself; `ValidationLoss` weighs its mean
            return internals.attach_mask(labels, None if rank else counted), output, weights
    mask = _add_own_mask(counted, output)
    if rank > len(mask.shape):
        mask = ops.broadcast_to(raise_rank(mask, rank), ops.shape(output)[:rank])
    weights = None if weights is None else raise_rank(weights, rank)
    return labels, internals.attach_mask(output, mask), weights


def _update(metric: Any, labels: Any, output: Any, counted: Any, weights: Any) -> None:
    """Updates a metric with the steps that count."""
    if counted is None:
        metric.update_state(labels, output, sample_weight=weights)
        return
    rank, mask = len(counted.shape), ops.cast(_add_own_mask(counted, output), metric.dtype)
    masked = mask if weights is None else mask * ops.cast(raise_rank(weights, rank), metric.dtype)
    function = internals.get_function(metric)
    if function and not internals.is_keras_own(function.func):
        if len(function(labels, output).shape) < rank:  # it masks by itself
            output, masked = ops.copy(output), weights  # Keras would apply the output's mask
    elif internals.is_keras_own(type(metric)):  # some, such as F1Score, take only rows
        labels, output, masked = (_unroll_steps(t, rank) for t in (labels, output, masked))
        output = output if len(output.shape) > 1 else output[:, None]
    metric.update_state(labels, output, sample_weight=masked)


def _add_own_mask(counted: Any, output: Any) -> Any:
    own = internals.get_mask(output)
    if own is None or len(own.shape) != len(counted.shape):
        return counted
    return ops.logical_and(counted, own)


def raise_rank(tensor: Any, rank: int) -> Any:
    for _ in range(rank - len(tensor.shape)):
        tensor = ops.expand_dims(tensor, -1)
    return tensor


def _unroll_steps(tensor: Any, rank: int) -> Any:
    return ops.reshape(tensor, (-1, *tensor.shape[rank:]))
