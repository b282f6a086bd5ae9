"""A Keras model's inputs and outputs, as `Port`s."""

from typing import Any

import keras

from cerebro.data.tensors.images import find_image_form
from cerebro.data.tensors.wiring import Port
from cerebro.keras import internals
from cerebro.keras.sequences.stateful import stateful_layers
from cerebro.layout import Selection
from cerebro.models.signature import Signature, fill


def input_ports(model: Any, features: Selection) -> tuple[list[Port], Any]:
    """The model's inputs, and how they nest. A model with no `Input` takes what it is given."""
    found = get_declared(model, "input")
    if found is None:
        if not isinstance(features, dict):
            return [Port("input")], 0
        return [Port(name) for name in features], {name: n for n, name in enumerate(features)}
    if isinstance(found, dict) and not any(map(keras.tree.is_nested, found.values())):
        # Position means the order in which the user wrote the dict, not Keras's sorted order.
        ports = [_port((key,), tensor.name, tensor) for key, tensor in found.items()]
        return ports, {key: number for number, key in enumerate(found)}
    ports = [_port(path, each.name, each) for path, each in keras.tree.flatten_with_path(found)]
    return ports, nest_like(found, list(range(len(ports))))


def output_ports(model: Any, predicted: Any) -> list[Port]:
    leaves = keras.tree.flatten_with_path(predicted)
    names = getattr(model, "output_names", None) or [f"output_{n}" for n in range(len(leaves))]
    return [_port(path, name, tensor) for (path, tensor), name in zip(leaves, names, strict=True)]


def get_declared(model: Any, side: str) -> Any:
    """A model's symbolic "input" or "output"; None if it declares none, like a subclass."""
    return getattr(internals.get_graph(model), side, None)


def has_call(model: Any) -> bool:
    """Whether the model has a `call`, and not only a `train_step` and a `test_step`."""
    return type(model).call is not keras.Model.call


def symbolic_inputs(model: Any, draft: Signature, batch_size: int) -> Any:
    """The batch's size is left open, unless a stateful layer has to know it."""
    size = batch_size if stateful_layers(model) else None
    symbols = [keras.KerasTensor((size, *wire.shape), wire.dtype) for wire in draft.input_wires]
    return fill(draft.inputs, symbols)


def nest_like(structure: Any, leaves: list[Any]) -> Any:
    numbered = keras.tree.pack_sequence_as(structure, list(range(len(leaves))))
    return fill(numbered, leaves)


def _port(path: tuple[Any, ...], name: str, tensor: Any) -> Port:
    keys, shape = [key for key in path if isinstance(key, str)], tuple(tensor.shape[1:])
    image = None if tensor.dtype == "string" else find_image_form(shape)
    return Port(keys[-1] if keys else name, shape, tensor.dtype, (name,), image)
