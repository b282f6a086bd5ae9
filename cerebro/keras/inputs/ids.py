"""Refusing ids that a floating-point input would merge on their way to a lookup."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import is_rounded, largest_exact
from cerebro.errors import DataError
from cerebro.keras import internals
from cerebro.keras.inputs.ports import get_declared
from cerebro.models.signature import Signature

LOOKUPS = (
    keras.layers.Embedding,
    keras.layers.IntegerLookup,
    keras.layers.Hashing,
    keras.layers.HashedCrossing,
    keras.layers.CategoryEncoding,
)


def check_ids(model: Any, signature: Signature, first_inputs: Callable[[], Any]) -> None:
    """Refuses large integers that reach the model as floats, if it looks them up.

    It does if a lookup gets other ids when the first batch's large values are rounded the other
    way, whatever comes between. Amounts that are scaled, or put in buckets, give the same.
    """
    lookups = [layer for layer in internals.all_layers(model) if isinstance(layer, LOOKUPS)]
    rounded = [
        signature.columns[name]
        for wire in signature.input_wires
        for name in wire.columns
        if is_rounded(signature.columns[name], "float32" if signature.transformed else wire.dtype)
    ]
    inputs = first_inputs() if lookups and rounded else None
    if inputs is None:
        return
    leaves, ports = keras.tree.flatten(inputs), keras.tree.flatten(get_declared(model, "input"))
    for place, leaf in enumerate(map(np.asarray, leaves)):
        dtype = getattr(ports[place], "dtype", None) if len(ports) == len(leaves) else None
        dtype = dtype or leaf.dtype.name
        if "float" not in dtype:
            continue
        values = leaf.astype(dtype)
        large = np.abs(values) > largest_exact(dtype)
        rows = large.reshape(len(large), -1).any(axis=1).sum()
        if not rows:
            continue
        found = []
        for each in (values, np.where(large, np.nextafter(values, 0 * values), values)):
            batch = keras.tree.pack_sequence_as(
                inputs, [*leaves[:place], each, *leaves[place + 1 :]]
            )
            found.append(_collect_ids(model, lookups, batch))
        if any((one != other).sum() > rows / 2 for one, other in zip(*found, strict=True)):
            column = rounded[0]
            raise DataError(
                f'Column "{column.name}" holds ids from {column.low:.0f} to {column.high:.0f}, '
                f"but they reach the model as {dtype}, which would give neighbouring ids one "
                'number. Give the column an input of its own: keras.Input((1,), dtype="int64").'
            )


def _collect_ids(model: Any, lookups: list[Any], inputs: Any) -> list[Array]:
    """Calls the model, and returns the numbers that its lookups get. It changes no variable."""
    found: list[Array] = []

    def note(call: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes the ids, and looks up zeros, which every table has."""
        tensors = [each for each in keras.tree.flatten(ids) if hasattr(each, "__array__")]
        arrays = [array for array in map(np.asarray, tensors) if array.dtype.kind in "iuf"]
        found.extend(arrays)
        if len(arrays) == len(keras.tree.flatten(ids)):
            ids = keras.tree.map_structure(keras.ops.zeros_like, ids)
        return call(ids, *args, **kwargs)

    with ExitStack() as stack, keras.StatelessScope():
        for layer in lookups:
            stack.enter_context(internals.replacing(layer, call=partial(note, layer.call)))
        model(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs), training=False)
    return found
