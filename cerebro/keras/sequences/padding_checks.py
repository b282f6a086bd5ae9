"""Refusing a user's function, loss or metric under which the padding of labels would count."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import PADDING
from cerebro.errors import ConfigError
from cerebro.keras import internals
from cerebro.keras.backends.base import Transformation
from cerebro.keras.sequences.padding import LabelPadding
from cerebro.models.signature import Signature
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.evaluation.predicted import Predicted, mapped


def check_padding_kept(function: Transformation, signature: Signature, rows: list[Array]) -> None:
    """Refuses a function that turns padding into labels, as `labels - 1` does, or into inputs.

    It goes by the row that has the fewest labels.
    """
    padding = LabelPadding(None, signature)
    labels = signature.nest(rows)[1]
    for place, marks in enumerate(keras.tree.flatten(padding.counted(labels))):
        if marks is None or np.all(marks):
            continue
        lengths = np.asarray(marks).reshape(len(marks), -1).sum(axis=1)
        row = [array[[lengths.argmin()]] for array in rows]
        batch = function.first_batch(row, 1)
        if not isinstance(batch, tuple) or len(batch) < 2:
            continue
        after = keras.tree.flatten(padding.counted(batch[1]))[place : place + 1]
        if any(
            each is not None and np.all(each) and np.size(each) > min(lengths) for each in after
        ):
            raise ConfigError(
                "transformation_fn or augment_fn changes the padding of ragged labels, which would "
                "then count. Leave its -100 or NaN as it is: tf.where(y == -100, y, y - 1)."
            )
        features = row[: len(signature.input_wires)]
        if _holds_padding(batch[0]) and not _holds_padding(features):
            raise ConfigError(
                "transformation_fn or augment_fn gives the model the padding of ragged labels, "
                "-100 or NaN, among its inputs. Replace it there, as with tf.maximum(y, 0)."
            )


def has_own_measures(model: Any) -> bool:
    """Whether the user's own code computes one of the model's losses or metrics."""
    parts = [*internals.loss_objects(model), *internals.list_metrics(model)]
    is_plain = internals.has_own(model, "compute_loss")
    return not is_plain or not all(map(internals.runs_keras_own, parts))


def check_padding_ignored(
    model: Any, signature: Signature, evaluator: Evaluator, inputs: Any, batch: Predicted
) -> None:
    """Refuses a loss or a metric whose value for a batch changes when that is padded further."""
    padding, marks = LabelPadding(model, signature), keras.tree.flatten(batch.counted)

    def lengthen(nest: Any, make_tail: Callable[[Array], Array]) -> Any:
        leaves = [
            leaf if leaf is None or own is None else np.concatenate([leaf, make_tail(leaf)], 1)
            for leaf, own in zip(keras.tree.flatten(nest), marks, strict=True)
        ]
        return keras.tree.pack_sequence_as(nest, leaves)

    def measure(each: Predicted) -> dict[str, float]:
        values = evaluator.measure(each)
        if not internals.has_own(model, "compute_loss"):
            nests = mapped(keras.ops.convert_to_tensor, each.nests)
            labels = padding.clear(nests["labels"], nests["counted"])
            outputs = mapped(internals.attach_mask, nests["outputs"], nests["masks"])
            with padding.ignored(nests["counted"]), keras.StatelessScope():
                values["compute_loss"] = float(model.compute_loss(inputs, labels, outputs))
        return values

    batch = replace(batch, weights=None)
    longer = replace(
        batch,
        **{key: lengthen(batch.nests[key], np.copy) for key in ("labels", "outputs", "logits")},
        **{key: lengthen(batch.nests[key], np.zeros_like) for key in ("masks", "counted")},
    )
    try:
        first, padded = measure(batch), measure(longer)
    except Exception:  # code for one length, or that masks by the inputs, tells nothing
        return
    differing = _find_differing(first, padded)
    if differing:
        differing -= _find_differing(first, measure(batch))  # which are drawn at random
    if differing:
        raise ConfigError(
            f"The padding of the ragged labels would count in {listed(sorted(differing))}. Have a "
            "function return a value for each step, with no mean over the steps, and Cerebro masks "
            "those. Have a Metric apply its sample_weight, and compute_loss call the compiled loss."
        )


def _holds_padding(inputs: Any) -> bool:
    arrays = [np.asarray(each) for each in keras.tree.flatten(inputs) if hasattr(each, "__array__")]
    numbers = [array for array in arrays if array.dtype.kind in "if"]
    return any(((array == PADDING) | np.isnan(array)).any() for array in numbers)


def _find_differing(one: dict[str, float], other: dict[str, float]) -> set[str]:
    return {
        name
        for name, value in one.items()
        if not math.isnan(value) and not math.isclose(value, other[name], rel_tol=1e-4)
    }
