"""Trying a Keras model on its check rows."""

from typing import Any

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.keras import backends, internals
from cerebro.keras.sequences import stateful
from cerebro.models import arrays
from cerebro.models.check_rows import HALF_TOLERANCE, TOLERANCE, CheckRows
from cerebro.models.signature import fill


def make_check_rows(model: Any, inputs: Any) -> tuple[CheckRows, Any]:
    """Makes the check rows, and tells how their inputs nest. The model's seeds may move."""
    leaves = [_storable(np.asarray(leaf)) for leaf in keras.tree.flatten(inputs)]
    numbers = range(len(leaves))
    nesting = fill(keras.tree.pack_sequence_as(inputs, numbers), numbers)
    try:
        first, second = (respond(model, fill(nesting, leaves)) for _ in range(2))
    except Exception:  # as when its outputs are text; the inputs still serve to build it
        return CheckRows(leaves, []), nesting
    return CheckRows(leaves, first if arrays.same(first, second) else []), nesting


def _storable(leaf: Array) -> Array:
    return leaf.astype("float32") if leaf.dtype.name == "bfloat16" else leaf


def answers_otherwise(model: Any, rows: CheckRows, nesting: Any) -> bool:
    """Whether the rows show that this is not the model that was trained."""
    if not rows.outputs:
        return False
    return not rows.agree(respond(model, fill(nesting, rows.inputs)), find_tolerance(model))


def find_tolerance(model: Any) -> float:
    """How far the model's outputs may differ between devices, by the types that it computes in."""
    dtypes = {layer.compute_dtype for layer in internals.all_layers(model)}
    return HALF_TOLERANCE if dtypes & {"float16", "bfloat16"} else TOLERANCE


def respond(model: Any, inputs: Any) -> list[Array]:
    if size := stateful.fixed_batch_size(model):
        inputs = keras.tree.map_structure(
            lambda leaf: stateful.fill_up(np.asarray(leaf), size)[:size], inputs
        )
    with stateful.from_the_start(model):
        outputs = backends.current().respond(model, inputs)
    return [np.asarray(output).astype("float32") for output in keras.tree.flatten(outputs)]
