"""Matching a table's columns with a model's inputs, outputs and losses, or saying why not."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import keras

from cerebro.checks import listed
from cerebro.data import wiring
from cerebro.data.survey import column_in, usable_columns
from cerebro.data.wiring import Port, Wire
from cerebro.errors import ConfigError, DataError
from cerebro.keras import engines, internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.labels import narrowed, plain_labels, wire_labels
from cerebro.keras.signature import Output, Signature, Task, fill
from cerebro.layout import Column, Layout, Selection, column_names

_TASKS: dict[str, Task] = {
    "binary_crossentropy": "binary",
    "binary_focal_crossentropy": "binary",
    "categorical_crossentropy": "categorical",
    "categorical_focal_crossentropy": "categorical",
    "sparse_categorical_crossentropy": "sparse",
}


def bind(estimator: Estimator, layout: Layout) -> Signature:
    """Also builds a model that has not met its inputs yet."""
    model, function = estimator.model, estimator.transformation_fn
    features = estimator.feature_columns or layout.features
    labels = layout.labels if estimator.label_columns is None else estimator.label_columns
    strict, filtered = function is None, estimator.row_filter is not None
    weights = _weights(estimator, layout)
    names = column_names(features, labels, *(wire.columns for wire in weights))
    columns = usable_columns(layout, names, filtered)
    ports, inputs = _input_ports(model, features)
    wires = [
        wiring.wire_input(group, port, columns, strict, filtered)
        for group, port in zip(wiring.route(features, ports, columns, "input"), ports, strict=True)
    ]

    def signature(label_wires: list[Wire], nesting: Any, outputs: tuple[Output, ...]) -> Signature:
        everything = (*wires, *label_wires, *weights)
        place = len(everything) - 1 if weights else None
        return Signature(everything, inputs, nesting, outputs, _lean(columns), not strict, place)

    guessed, nesting = _unrouted(labels, len(wires))
    draft = signature([plain_labels(group, columns) for group in guessed], nesting, ())
    engine = engines.current()
    engine.check_wires(draft.input_wires)
    transformation = engine.transformation(function, draft) if function else None
    if transformation and len(ports) == 1:
        transformation.refuse_batches(ports[0])
    predicted = _outputs(
        model, transformation.symbolic_inputs if transformation else lambda: _symbols(draft)
    )
    if predicted is None:
        return draft

    ports = _output_ports(model, predicted)
    losses = _losses(model, predicted)
    # An output that has no loss needs no label, unless the labels are enough for all.
    scored = [number for number in range(len(ports)) if losses[number] is not None]
    if not scored or len(labels) >= len(ports):
        scored = list(range(len(ports)))
    routed: dict[int, tuple[str, ...]] = {}
    if labels:
        groups = wiring.route(labels, [ports[n] for n in scored], columns, "output")
        routed = dict(zip(scored, groups, strict=True))
    outputs, label_wires, places = [], list[Wire](), []
    for number, (port, loss) in enumerate(zip(ports, losses, strict=True)):
        logits = bool(getattr(loss, "from_logits", False))
        ignores = getattr(loss, "ignore_class", None) is not None
        output = Output(
            port.name, port.shape or (), routed.get(number, ()), _task(loss), logits, ignores
        )
        places.append(len(wires) + len(label_wires) if output.labels else None)
        if output.labels:
            kept = narrowed(output, columns, estimator.row_filter)
            label_wires.append(wire_labels(output, kept, strict, filtered))
            output = replace(output, classes=label_wires[-1].classes)
        outputs.append(output)
    return signature(
        label_wires, _shaped_like(predicted, places) if routed else None, tuple(outputs)
    )


def _weights(estimator: Estimator, layout: Layout) -> list[Wire]:
    if estimator.sample_weight_column is None:
        return []
    column = column_in(layout, estimator.sample_weight_column)
    if column.is_text or column.ragged or (column.low < 0 and estimator.row_filter is None):
        found = "text" if column.is_text else "ragged rows" if column.ragged else f"{column.low:g}"
        raise DataError(
            f'sample_weight_column "{column.name}" holds {found}, but a weight is a number from 0.'
        )
    shape = () if column.shape == (1,) else column.shape
    return [Wire((column.name,), shape, keras.config.floatx(), bounds=(0, math.inf))]


def _lean(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Without what only binding needs, which may be large, or private."""
    return {name: replace(column, classes=None, example=None) for name, column in columns.items()}


def _symbols(draft: Signature) -> Any:
    wires = draft.input_wires
    return fill(draft.inputs, [keras.KerasTensor((None, *w.shape), w.dtype) for w in wires])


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
    return model(inputs())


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
