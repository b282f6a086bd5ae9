"""Matching a table's columns with a model's inputs, outputs and losses, or saying why not."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from cerebro.checks import listed
from cerebro.data import wiring
from cerebro.data.wiring import Port, Wire
from cerebro.errors import ConfigError, DataError
from cerebro.keras import internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.signature import Output, Signature, Task, fill
from cerebro.keras.transformation import transformed
from cerebro.layout import Column, Layout, Selection

_TASKS: dict[str, Task] = {
    "binary_crossentropy": "binary",
    "binary_focal_crossentropy": "binary",
    "categorical_crossentropy": "categorical",
    "categorical_focal_crossentropy": "categorical",
    "sparse_categorical_crossentropy": "sparse",
}


def bind(estimator: Estimator, layout: Layout) -> Signature:
    """Also builds a model that has not met its inputs yet."""
    model, columns, function = estimator.model, layout.columns, estimator.transformation_fn
    strict = function is None
    ports, inputs = _input_ports(model, layout.features)
    groups = wiring.route(layout.features, ports, columns, "input")
    wires = [wiring.wire_input(g, p, columns, strict) for g, p in zip(groups, ports, strict=True)]

    def model_inputs(label_wires: list[Wire], labels: Any) -> Any:
        everything = (*wires, *label_wires)
        specs = [tf.TensorSpec(wire.shape, wire.dtype) for wire in everything]
        if function is None:
            return fill(inputs, specs)
        draft = Signature(everything, inputs, labels, (), columns, True)
        rows = draft.nest([tf.zeros((1, *spec.shape), spec.dtype) for spec in specs])
        return keras.utils.unpack_x_y_sample_weight(transformed(function, rows, 0).element_spec)[0]

    def plain_labels(names: Any) -> Wire:
        chosen = [columns[name] for name in names]
        return Wire(names, wiring.natural_shape(names, columns), wiring.natural_dtype(chosen))

    guessed, guessed_labels = _unrouted(layout.labels, len(wires))
    predicted = _outputs(model, lambda: model_inputs([*map(plain_labels, guessed)], guessed_labels))
    if predicted is None:
        wires += map(plain_labels, guessed)
        return Signature(tuple(wires), inputs, guessed_labels, (), columns, not strict)

    ports = _output_ports(model, predicted)
    losses = _losses(model, predicted)
    # An output that has no loss needs no label, unless the labels are enough for all.
    scored = [number for number in range(len(ports)) if losses[number] is not None]
    if not scored or len(layout.labels) >= len(ports):
        scored = list(range(len(ports)))
    routed: dict[int, tuple[str, ...]] = {}
    if layout.labels:
        groups = wiring.route(layout.labels, [ports[n] for n in scored], columns, "output")
        routed = dict(zip(scored, groups, strict=True))
    outputs, places = [], []
    for number, (port, loss) in enumerate(zip(ports, losses, strict=True)):
        names = routed.get(number, ())
        logits = bool(getattr(loss, "from_logits", False))
        ignores = getattr(loss, "ignore_class", None) is not None
        output = Output(port.name, port.shape or (), names, _task(loss), logits, ignores)
        outputs.append(output)
        places.append(len(wires) if names else None)
        if names:
            wires.append(_label_wire(output, columns) if strict else plain_labels(names))
    labels = _shaped_like(predicted, places) if routed else None
    return Signature(tuple(wires), inputs, labels, tuple(outputs), columns, not strict)


def _shaped_like(structure: Any, leaves: list[Any]) -> Any:
    numbered = keras.tree.pack_sequence_as(structure, list(range(len(leaves))))
    return fill(numbered, leaves)


def _input_ports(model: Any, features: Selection) -> tuple[list[Port], Any]:
    """The model's inputs, and how they nest. A model with no `Input` takes what it is given."""
    declared = _declared(model, "input")
    if declared is None:
        if not isinstance(features, dict):
            return [Port("input")], 0
        return [Port(name) for name in features], {name: n for n, name in enumerate(features)}
    ports = [
        _port(path, tensor.name, tensor) for path, tensor in keras.tree.flatten_with_path(declared)
    ]
    if isinstance(declared, dict) and not any(map(keras.tree.is_nested, declared.values())):
        # Position means the order in which the user wrote the dict, not Keras's sorted order.
        ports = [_port((key,), tensor.name, tensor) for key, tensor in declared.items()]
        return ports, {key: number for number, key in enumerate(declared)}
    return ports, _shaped_like(declared, list(range(len(ports))))


def _declared(model: Any, side: str) -> Any:
    if isinstance(model, keras.Sequential):
        return internals.sequential_ends(model, side)
    return getattr(model, side) if isinstance(model, keras.Function) else None


def _port(path: tuple[Any, ...], name: str, tensor: Any) -> Port:
    keys = [key for key in path if isinstance(key, str)]
    return Port(keys[-1] if keys else name, tuple(tensor.shape[1:]), tensor.dtype, (name,))


def _unrouted(labels: Selection, first: int) -> tuple[list[tuple[str, ...]], Any]:
    """Labels for a model whose outputs are not known: one tensor, or a dict as spelled out."""
    if isinstance(labels, dict):
        return list(labels.values()), {key: first + n for n, key in enumerate(labels)}
    return ([labels], first) if labels else ([], None)


def _outputs(model: Any, inputs: Callable[[], Any]) -> Any:
    """Symbolic outputs; None for a model that has only `train_step` and `test_step`."""
    declared = _declared(model, "output")
    if declared is not None:
        return declared
    if type(model).call is keras.Model.call:
        return None
    symbols = keras.tree.map_structure(
        lambda spec: keras.KerasTensor((None, *spec.shape), spec.dtype.name), inputs()
    )
    return model(symbols)


def _output_ports(model: Any, predicted: Any) -> list[Port]:
    leaves = keras.tree.flatten_with_path(predicted)
    names = getattr(model, "output_names", None) or [f"output_{n}" for n in range(len(leaves))]
    return [_port(path, name, tensor) for (path, tensor), name in zip(leaves, names, strict=True)]


def _losses(model: Any, predicted: Any) -> list[Any]:
    paths = [path for path, _ in keras.tree.flatten_with_path(predicted)]
    try:
        found = dict(internals.compiled_losses(model, predicted, predicted))
    except (KeyError, TypeError, ValueError) as error:
        names = listed(port.name for port in _output_ports(model, predicted))
        raise ConfigError(
            f"The loss {model.loss!r} cannot be used for the model's outputs {names}: {error}"
        ) from error
    return [found.get(path) for path in paths]


def _task(loss: Any) -> Task:
    function = getattr(loss, "fn", None)
    if not getattr(function, "__module__", "").startswith("keras."):
        return "other"
    name = getattr(function, "__name__", "")
    return _TASKS.get(name, "other" if name in ("ctc", "circle") else "elementwise")


def _label_wire(output: Output, columns: Mapping[str, Column]) -> Wire:
    names, chosen = output.labels, [columns[name] for name in output.labels]
    natural = wiring.natural_shape(names, columns)
    low, high = min(c.low for c in chosen), max(c.high for c in chosen)
    labels = f"The labels in {listed(names)}"
    if output.task == "sparse":
        shape = wiring.fitted_shape(natural, output.shape[:-1])
        classes = output.shape[-1] or math.inf
        if shape is None:
            raise DataError(
                f"{labels} have shape {natural}, but a sparse cross-entropy over the output "
                f'"{output.name}" {output.shape} takes class numbers. For one-hot labels, use '
                '"categorical_crossentropy".'
            )
        outside = (low < 0 or high >= classes) and not output.ignores
        if outside or not all(column.whole for column in chosen):
            raise DataError(
                f'{labels} run from {low:g} to {high:g}, but the output "{output.name}" has '
                f"{classes} classes, so they must be whole numbers from 0 to {classes - 1}. "
                "Renumber the labels, or resize the last layer."
            )
        return Wire(names, shape, "int64")
    # A (n,) label against a (n, 1) output would broadcast to (n, n) in a user's own loss.
    shape = wiring.fitted_shape(natural, output.shape)
    if shape is None and output.task == "other":
        return Wire(names, natural, wiring.natural_dtype(chosen))
    if shape is None:
        hint = ' For class numbers, use "sparse_categorical_crossentropy".' if not natural else ""
        raise DataError(
            f'{labels} have shape {natural or (1,)}, but the output "{output.name}" has shape '
            f"{output.shape}. Resize the last layer, or change label_columns.{hint}"
        )
    if output.task in ("binary", "categorical") and (low < 0 or high > 1):
        raise DataError(
            f"{labels} run from {low:g} to {high:g}, but a {output.task} cross-entropy takes "
            'labels from 0 to 1. Recode them, or use "sparse_categorical_crossentropy".'
        )
    return Wire(names, shape, keras.config.floatx())
