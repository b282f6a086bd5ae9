"""Class weights, applied in the graph to each training batch."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import keras
from keras import ops

from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.keras.backends.numbers import Number
from cerebro.models.signature import Signature


def class_weighting(given: Mapping[Any, float], signature: Signature) -> "partial[Any]":
    """A function that adds each row's class weight to a batch. Its `args` hold the weights.

    As in Keras, a class that is not named has weight 1. Sample weights are multiplied in.
    """
    labelled = [output for output in signature.outputs if output.labels]
    units = labelled[0].shape[-1] if len(labelled) == 1 and len(labelled[0].shape) == 1 else None
    if units is None or (units > 1 and labelled[0].task in ("binary", "elementwise")):
        raise ConfigError(
            "class_weight needs a model with one output, which gives each row one class. Use "
            "sample_weight_column instead."
        )
    classes = labelled[0].classes or tuple(range(max(units, 2)))
    if unknown := [label for label in given if label not in classes]:
        raise ConfigError(
            f"class_weight names {listed(unknown)}, but the classes are {listed(classes)}."
        )
    return partial(_weigh, [float(given.get(label, 1)) for label in classes])


def _weigh(table: list[Any], batch: Any) -> Any:
    inputs, labels, own = keras.utils.unpack_x_y_sample_weight(batch)
    (label,) = (leaf for leaf in keras.tree.flatten(labels) if leaf is not None)
    if len(label.shape) == 2 and label.shape[1] != 1:
        numbers = ops.argmax(label, axis=1)
    else:
        numbers = ops.cast(ops.round(ops.cast(ops.reshape(label, [-1]), "float32")), "int32")
    # A class that the loss ignores may lie outside the table.
    numbers, dtype = ops.clip(numbers, 0, len(table) - 1), keras.config.floatx()
    if isinstance(table[0], Number):  # then there are few, and a gather would keep it from XLA
        each = ops.stack([ops.convert_to_tensor(weight, dtype) for weight in table])
        weights = ops.sum(ops.one_hot(numbers, len(table), dtype=dtype) * each, axis=1)
    else:
        weights = ops.take(ops.convert_to_tensor(table, dtype), numbers, axis=0)
    return inputs, labels, weights if own is None else weights * ops.cast(own, weights.dtype)
