"""The rule by which columns reach a model, or its `transformation_fn`.

They go as the model's inputs declare. Where those declare no type, integers stay integers. A
function gets image files undecoded, and a dict of the columns that the inputs could not take.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from cerebro.checks import listed
from cerebro.data.profiling.profiles import column_in
from cerebro.data.tensors import wiring
from cerebro.data.tensors.wiring import Port
from cerebro.errors import CerebroError, DataError
from cerebro.keras import internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.inputs.ids import LOOKUPS
from cerebro.keras.inputs.ports import get_declared, input_ports
from cerebro.layout import Column, Layout, Selection, column_names
from cerebro.models.signature import Signature
from cerebro.training.binding import Binding


def bind_inputs(estimator: Estimator, layout: Layout) -> tuple[Binding, Signature]:
    """Takes a binding's first step. A Sequential that starts with a lookup may get an `Input`."""
    model, features = estimator.model, estimator.feature_columns or layout.features
    has_function = estimator.transformation_fn is not None
    columns = {name: column_in(layout, name) for name in column_names(features)}
    ports, nesting = input_ports(model, features)
    if has_function and not _can_take(ports, features, columns):
        if not isinstance(features, dict):
            estimator = copy.copy(estimator)
            estimator.feature_columns = features = {name: (name,) for name in features}
        ports = [_make_natural_port(key, names, columns) for key, names in features.items()]
        nesting = {key: number for number, key in enumerate(features)}
    else:
        groups = wiring.route(features, ports, columns, "input")
        ports = [
            _complete_port(port, [columns[name] for name in group], model, has_function)
            for port, group in zip(ports, groups, strict=True)
        ]
    looks_up = any(isinstance(layer, LOOKUPS) for layer in internals.all_layers(model))
    binding = Binding(estimator, layout, keras.config.floatx(), has_function, looks_up=looks_up)
    draft = binding.inputs(ports, nesting)
    first, *others = draft.input_wires
    if _lacks_input(model) and first.dtype == "int64" and not (others or has_function):
        internals.declare_input(model, first.shape, "int64")
    return binding, draft


@contextmanager
def explaining_feed(signature: Signature, model: Any) -> Iterator[None]:
    """Adds to an error of the user's code what that gets, where no `Input` declares it."""
    is_declared = get_declared(model, "input") is not None and not signature.transformed
    try:
        yield
    except Exception as error:
        if not is_declared and not isinstance(error, CerebroError):
            error.add_note(_describe_feed(signature))
        raise


def _describe_feed(signature: Signature) -> str:
    wires = signature.input_wires
    given = "; ".join(f"{listed(w.columns, 3)} as {w.dtype} of shape {w.shape}" for w in wires[:5])
    text = f"{'transformation_fn' if signature.transformed else 'The model'} gets rows of {given}."
    if any(wire.dtype == "int64" for wire in wires):
        text += ' Integers stay integers; for floats, use keras.ops.cast(x, "float32").'
    if signature.transformed and not isinstance(signature.inputs, dict) and wires[0].columns[1:]:
        example = ", ".join(f'"{name}": ["{name}"]' for name in wires[0].columns[:2])
        text += f" For a dict of the columns, pass feature_columns={{{example}, ...}}."
    if any(signature.columns[name].dtype == "bytes" for name in signature.input_columns):
        text += " Image files are decoded only for a keras.Input of their size, with no function."
    return text


def _can_take(ports: list[Port], features: Selection, columns: dict[str, Column]) -> bool:
    """Whether the columns can be matched with the inputs, with no text beside another column."""
    try:
        groups = wiring.route(features, ports, columns, "input")
    except DataError:
        return False
    joined = [columns[name] for group in groups if len(group) > 1 for name in group]
    return not any(column.is_text and not column.as_time for column in joined)


def _make_natural_port(key: str, names: tuple[str, ...], columns: dict[str, Column]) -> Port:
    """Makes a port in the columns' own shape and type, as a `FeatureSpace` takes them."""
    chosen, shape = [columns[name] for name in names], wiring.natural_shape(names, columns)
    dtype = "float64" if any(column.time for column in chosen) else wiring.natural_dtype(chosen)
    is_open = len(chosen) == 1 and 0 in chosen[0].ragged
    return Port(key, (None, *shape[1:]) if is_open else shape, dtype)


def _complete_port(port: Port, chosen: list[Column], model: Any, has_function: bool) -> Port:
    """Settles whether the port takes these columns as integers, and decodes their files."""
    if has_function:
        port = replace(port, image=None)
    if not _are_integers(chosen):
        return port
    is_rounded = any(wiring.is_rounded(column, port.dtype or "float32") for column in chosen)
    if has_function and is_rounded:
        return replace(port, dtype="int64")
    if _lacks_input(model):  # Keras would give it an Input of floats
        keeps_ids = is_rounded and isinstance(model.layers[0], LOOKUPS)
        return replace(port, dtype="int64" if keeps_ids else "float32")
    return replace(port, dtype=port.dtype or "int64")


def _are_integers(chosen: list[Column]) -> bool:
    """Whether the columns hold integers that are no booleans, also where their gaps are filled."""
    if wiring.natural_dtype(chosen) != "int64" or all(c.dtype == "bool" for c in chosen):
        return False
    return not any(np.any(np.mod(column.fill or 0, 1)) for column in chosen)


def _lacks_input(model: Any) -> bool:
    return isinstance(model, keras.Sequential) and get_declared(model, "input") is None
