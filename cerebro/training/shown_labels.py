"""Refusing a trial whose model is shown what it is to predict, or which rows it is validated on."""

import math

from cerebro.checks import listed
from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError
from cerebro.layout import Column, Layout, column_names
from cerebro.models.signature import Output, Signature


def check_roles(signature: Signature, layout: Layout) -> None:
    """Refuses a label among the features, unless the model is one that reconstructs its input."""
    marker = layout.split_by.marker
    if marker in column_names(*(wire.columns for wire in signature.wires)):
        raise ConfigError(
            f'"{marker}" marks the validation rows, so it is 0 in every training row and cannot be '
            "a feature, a label or a weight. Leave it out of those."
        )
    features = signature.input_columns
    for wire in _label_wires(signature):
        shown = [name for name in wire.columns if name in features]
        if shown and not _reconstructs(wire, signature, layout):
            raise ConfigError(
                f"{listed(shown[:1])} is in both feature_columns and label_columns, so the model "
                "would be shown the answer. Leave it out of feature_columns. If it is meant to "
                "reconstruct it, copy the column under another name, and make the copy the label."
            )


def _reconstructs(wire: Wire, signature: Signature, layout: Layout) -> bool:
    """Whether a wire of labels that are features too is an autoencoder's or a language model's."""
    labels = column_names(*(each.columns for each in _label_wires(signature)))
    label, features = layout.columns[wire.columns[0]], signature.input_columns
    others = [layout.columns[name] for name in features if name not in labels]
    output = next((each for each in signature.outputs if each.labels == wire.columns), None)
    if not others:
        return len(features) > 1 or not _is_one_class(label, output)
    if not any(set(each.columns) == set(wire.columns) for each in signature.input_wires):
        return False
    if label.is_text:
        is_free = not label.classes or len(label.classes) > layout.rows / 2  # or it holds images
        return is_free or wire.dtype == "string"
    size = sum(_count_values(layout.columns[name]) for name in wire.columns)
    if size == 1 or _is_one_class(label, output):
        return False
    if _holds_tokens(label) and not (output and output.task == "elementwise"):
        return not any(_tags(label, column) for column in others)
    if output and output.classifies and label.whole:
        return False
    predicts_more = not set(labels) <= set(features)
    return predicts_more or size > sum(map(_count_values, others))


def _label_wires(signature: Signature) -> list[Wire]:
    return list(signature.wires[len(signature.input_wires) : signature.weights])


def _is_one_class(label: Column, output: Output | None) -> bool:
    if not (output and output.classifies and (label.whole or label.is_text)):
        return False
    return _count_values(label) == 1 or (output.task == "categorical" and len(output.shape) == 1)


def _holds_tokens(column: Column) -> bool:
    return len(column.shape) == 1 and column.whole and column.high > 1


def _tags(label: Column, feature: Column) -> bool:
    """Whether the label has a step for each of the feature's, and far fewer values, as tags do."""
    is_richer = not feature.whole or feature.high > 2 * label.high
    return is_richer and feature.shape[:1] == label.shape


def _count_values(column: Column) -> int:
    return math.prod(column.shape)
