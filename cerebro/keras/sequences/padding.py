"""Keeping the padding of ragged labels out of a Keras model's losses and metrics.

The padding marks itself, with a value that no label has, so it passes through a user's function
with the labels. A step finds it, puts 0 in its place, and masks those steps.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
from keras import ops

from cerebro.checks import listed
from cerebro.data.tensors.wiring import PADDING
from cerebro.keras import backends, internals
from cerebro.keras.backends.base import Transformation
from cerebro.keras.building import contained
from cerebro.keras.estimator import Estimator
from cerebro.models.signature import Output, Signature


class Padding:
    """The padding in one model's labels. It is false if they have none."""

    def __init__(self, model: Any, signature: Signature) -> None:
        self._model = model
        self._outputs = signature.outputs

    def __bool__(self) -> bool:
        return any(output.padded_axes for output in self._outputs)

    def counted(self, labels: Any) -> Any:
        """In the structure of `labels`: marks of the steps that count, or None where all do."""
        leaves = keras.tree.flatten(labels)
        outputs = [
            each for each in self._outputs if each.labels or len(leaves) == len(self._outputs)
        ]
        return keras.tree.pack_sequence_as(labels, list(map(_counted, leaves, outputs)))

    def cleared(self, batch: Any) -> Any:
        """A batch with zeros for its labels' padding, which any loss can take."""
        inputs, labels, *weights = batch
        return inputs, keras.tree.map_structure(_cleared, labels, self.counted(labels)), *weights

    @contextmanager
    def ignored(self, counted: Any = None) -> Iterator[None]:
        """Within this, the compiled losses and metrics take only the `counted` steps.

        Without those, they find the padding in the labels that they are given.
        """
        loss, metrics = internals.compiled_parts(self._model)
        with ExitStack() as stack:
            if self and loss is not None:
                call = partial(self._loss, loss.call, counted)
                stack.enter_context(internals.replaced(loss, call=call))
            if self and metrics is not None:
                update = partial(self._update, counted)
                stack.enter_context(internals.replaced(metrics, update_state=update))
            yield

    def _loss(self, call: Any, counted: Any, labels: Any, outputs: Any, weights: Any = None) -> Any:
        counted = self.counted(labels) if counted is None else counted
        labels = keras.tree.map_structure(_cleared, labels, counted)
        labels = keras.tree.pack_sequence_as(outputs, keras.tree.flatten(labels))
        losses = internals.losses_by_path(self._model, labels, outputs)
        paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
        parts = zip(paths, *map(keras.tree.flatten, (labels, outputs, counted)), strict=True)
        masked = [_for_loss(losses.get(path), y, p, marks, weights) for path, y, p, marks in parts]
        nests = [keras.tree.pack_sequence_as(outputs, each) for each in zip(*masked, strict=True)]
        return call(nests[0], nests[1], None if weights is None else nests[2])

    def _update(self, counted: Any, labels: Any, outputs: Any, sample_weight: Any = None) -> None:
        counted = self.counted(labels) if counted is None else counted
        labels = keras.tree.map_structure(_cleared, labels, counted)
        found = internals.metrics_by_output(self._model, labels, outputs, counted)
        for metric, is_weighted, (label, output, marks) in found:
            _update(metric, label, output, marks, sample_weight if is_weighted else None)


def padded_for(estimator: Estimator, signature: Signature) -> Signature:
    """The signature, with zeros for padding if the user's functions would spoil the marks."""
    functions = [each for each in (estimator.transformation_fn, estimator.augment_fn) if each]
    names = [wire.columns[0] for wire in signature.wires if wire.masked]
    if not (functions and names):
        return signature
    first, fault = backends.current().transformation(functions[0], signature), None
    with contained(), suppress(Exception):  # a function that fails on zeros shows nothing
        if _makes_inputs_of_padding(first, signature):
            fault = "makes inputs from"
        elif _loses_padding(reduce(lambda t, f: t.then(f), functions[1:], first), signature):
            fault = "changes the padding (-100 or NaN) of"
    if fault is None:
        return signature
    warnings.warn(
        f"transformation_fn or augment_fn {fault} the ragged labels in {listed(names)}, so they "
        "are padded with 0, which counts unless the model masks it.",
        stacklevel=1,
    )
    wires = tuple(replace(wire, masked=None) for wire in signature.wires)
    outputs = tuple(replace(each, padded_axes=None) for each in signature.outputs)
    return replace(signature, wires=wires, outputs=outputs)


def _makes_inputs_of_padding(transformation: Transformation, signature: Signature) -> bool:
    """A decoder that is fed the labels could not take their own padding."""

    def inputs(padded: bool) -> list[bytes]:
        found = keras.tree.flatten(transformation.first_inputs(_row(signature, padded), 1))
        return [np.asarray(each).tobytes() for each in found if _is_number(each)]

    return inputs(False) == inputs(False) != inputs(True)


def _loses_padding(transformation: Transformation, signature: Signature) -> bool:
    """Whether padding comes out looking like labels, as it does from `labels - 1`."""
    labels = transformation.first_batch(_row(signature, padded=True), 1)[1]
    counted = Padding(None, signature).counted(labels)

    def is_marked(values: Any, marks: Any) -> bool:
        is_empty_one_hot = np.ndim(values) > np.ndim(marks) and not np.any(values)
        return marks is not None and (is_empty_one_hot or not np.all(marks))

    marked = map(is_marked, keras.tree.flatten(labels), keras.tree.flatten(counted))
    return sum(marked) < sum(bool(wire.masked) for wire in signature.wires)


def _row(signature: Signature, padded: bool) -> list[Any]:
    """One row of zeros and empty texts. If `padded`, its ragged labels are all padding."""
    return [
        np.full((1, *wire.shape), "", object)
        if wire.dtype == "string"
        else np.full((1, *wire.shape), wire.padding if padded and wire.masked else 0, wire.dtype)
        for wire in signature.wires
    ]


def _is_number(tensor: Any) -> bool:
    return tensor is not None and np.asarray(tensor).dtype != object


def _counted(labels: Any, output: Output) -> Any:
    if labels is None or not output.padded_axes or len(labels.shape) <= output.padded_axes:
        return None
    within = tuple(range(output.padded_axes + 1, len(labels.shape)))
    is_float = "float" in keras.backend.standardize_dtype(labels.dtype)
    marks = ops.isnan(labels) if is_float else ops.equal(labels, PADDING)
    if is_float and output.classifies:  # a function may have cast it
        marks = ops.logical_or(marks, ops.equal(labels, PADDING))
    counted = ops.logical_not(ops.any(marks, within) if within else marks)
    if output.task == "categorical" and within:  # or made it one-hot, which leaves only zeros
        return ops.logical_and(counted, ops.any(ops.not_equal(labels, 0), within))
    return counted


def _cleared(labels: Any, counted: Any) -> Any:
    if counted is None:
        return labels
    return ops.where(with_rank(counted, len(labels.shape)), labels, ops.zeros_like(labels))


def _for_loss(
    loss: Any, labels: Any, output: Any, counted: Any, weights: Any
) -> tuple[Any, Any, Any]:
    """One output's labels, masked values and weights, so that its loss is a mean over its steps."""
    if counted is None or loss is None:
        return labels, output, weights
    rank = len(counted.shape)
    if len(output.shape) == rank and _is_keras_own(loss):  # it would average over the steps
        labels, output = with_rank(labels, rank + 1), with_rank(output, rank + 1)
    if not _is_keras_own(loss):
        values = loss.call(ops.cast(labels, loss.dtype), ops.cast(output, loss.dtype))
        if not _is_stepwise(loss.name, values, counted):
            return labels, output, weights
        rank = len(values.shape)
    else:
        rank = len(output.shape) - 1
    mask = _with_own_mask(counted, output)
    if rank > len(mask.shape):
        mask = ops.broadcast_to(with_rank(mask, rank), ops.shape(output)[:rank])
    weights = None if weights is None else with_rank(weights, rank)
    return labels, internals.with_mask(output, mask), weights


def _update(metric: Any, labels: Any, output: Any, counted: Any, weights: Any) -> None:
    """Updates a metric with the steps that count."""
    if counted is None:
        metric.update_state(labels, output, sample_weight=weights)
        return
    rank, mask = len(counted.shape), ops.cast(_with_own_mask(counted, output), metric.dtype)
    masked = mask if weights is None else mask * ops.cast(with_rank(weights, rank), metric.dtype)
    function = internals.function_of(metric)
    if function and not internals.is_keras_own(function.func):
        if not _is_stepwise(metric.name, function(labels, output), counted):
            masked = weights
    elif internals.is_keras_own(type(metric)):  # some, such as F1Score, take only rows
        labels, output, masked = (_steps_as_rows(t, rank) for t in (labels, output, masked))
        output = output if len(output.shape) > 1 else output[:, None]
    metric.update_state(labels, output, sample_weight=masked)


def _is_keras_own(loss: Any) -> bool:
    return internals.is_keras_own(getattr(loss, "fn", type(loss)))


def _is_stepwise(name: str, values: Any, counted: Any) -> bool:
    """Whether a user's loss or metric gives a value for each step. It warns if not."""
    if len(values.shape) < len(counted.shape):
        warnings.warn(
            f'"{name}" averages over the steps of ragged labels itself, so their padding, which it '
            "gets as 0, counts unless it masks that. Have it return a value for each step.",
            stacklevel=1,
        )
    return len(values.shape) >= len(counted.shape)


def _with_own_mask(counted: Any, output: Any) -> Any:
    own = internals.mask_of(output)
    if own is None or len(own.shape) != len(counted.shape):
        return counted
    return ops.logical_and(counted, own)


def with_rank(tensor: Any, rank: int) -> Any:
    for _ in range(rank - len(tensor.shape)):
        tensor = ops.expand_dims(tensor, -1)
    return tensor


def _steps_as_rows(tensor: Any, rank: int) -> Any:
    return ops.reshape(tensor, (-1, *tensor.shape[rank:]))
