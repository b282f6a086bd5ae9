"""Letting a binary metric, such as AUC, judge an output that has a unit for each of two classes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import keras

from cerebro.keras import internals
from cerebro.models.signature import Output, Signature


def taking_second_class(model: Any, signature: Signature) -> AbstractContextManager[None]:
    """Gives a binary metric the second class's chance. Enter `LabelPadding.ignored` first."""
    compiled = internals.compiled_parts(model)[1]
    if compiled is None or not any(map(_has_two_units, signature.outputs)):
        return nullcontext()
    update_all = compiled.update_state

    def update(labels: Any, outputs: Any, sample_weight: Any = None) -> None:
        places = keras.tree.pack_sequence_as(outputs, list(range(len(signature.outputs))))
        with ExitStack() as stack:
            for metric, _, (*_, place) in internals.metrics_by_output(
                model, labels, outputs, places
            ):
                output = signature.outputs[place]
                if _has_two_units(output) and _is_binary(metric):
                    own = partial(_update, metric, metric.update_state, output.from_logits)
                    stack.enter_context(internals.replacing(metric, update_state=own))
            update_all(labels, outputs, sample_weight)

    return internals.replacing(compiled, update_state=update)


def _has_two_units(output: Output) -> bool:
    """Whether its labels are 0 or 1. Keras can pair one-hot labels with both units itself."""
    return output.task == "sparse" and output.shape[-1:] == (2,)


def _is_binary(metric: Any) -> bool:
    """Whether it is one of Keras's that apply a threshold to each output."""
    has_threshold = hasattr(metric, "thresholds") or hasattr(metric, "threshold")
    picks_a_unit = any(getattr(metric, name, None) is not None for name in ("class_id", "top_k"))
    return internals.is_keras_own(type(metric)) and has_threshold and not picks_a_unit


def _update(
    metric: Any,
    update: Callable[..., None],
    from_logits: bool,
    labels: Any,
    outputs: Any,
    sample_weight: Any = None,
) -> None:
    second = outputs[..., 1:]
    if from_logits:
        second -= outputs[..., :1]
    if from_logits and not metric.get_config().get("from_logits"):
        second = keras.ops.sigmoid(second)
    second = internals.attach_mask(second, internals.get_mask(outputs))
    update(keras.ops.reshape(labels, keras.ops.shape(second)), second, sample_weight=sample_weight)
