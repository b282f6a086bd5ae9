"""Finding a Keras model's inputs, outputs and losses, to bind a table's columns to them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from cerebro.checks import listed
from cerebro.data.tensors.wiring import Port
from cerebro.errors import ConfigError
from cerebro.keras import backends, internals
from cerebro.keras.building import custom_scope
from cerebro.keras.estimator import Estimator
from cerebro.layout import Layout, Selection
from cerebro.models.signature import Output, Signature, Task, fill
from cerebro.training.binding import Binding, output_of

_TASKS: dict[str, Task] = {
    "binary_crossentropy": "binary",
    "binary_focal_crossentropy": "binary",
    "categorical_crossentropy": "categorical",
    "categorical_focal_crossentropy": "categorical",
    "sparse_categorical_crossentropy": "sparse",
}


def bind(estimator: Estimator, layout: Layout) -> Signature:
    """The signature of a compiled Estimator. It also builds a model that has not met its inputs."""
    model, function, backend = estimator.model, estimator.transformation_fn, backends.current()
    binding = Binding(estimator, layout, keras.config.floatx(), transformed=function is not None)
    with custom_scope(estimator):
        inputs, nesting = _input_ports(model, binding.features)
        draft = binding.inputs(inputs, nesting)
        backend.check_wires(draft.input_wires)
        symbols: Callable[[], Any] = partial(_symbols, draft)
        if function:
            transformation = backend.transformation(function, draft)
            symbols = transformation.symbolic_inputs
            if len(inputs) == 1:
                transformation.refuse_batches(inputs[0])
        if (predicted := _outputs(model, symbols)) is None:
            return draft
        ports = _output_ports(model, predicted)
        losses = list(map(_under_loss, ports, _losses(model, predicted)))
        return binding.outputs(ports, losses, partial(_shaped_like, predicted))


def _under_loss(port: Port, loss: Any) -> Output | None:
    """The output as its loss sees it; None if it has no loss."""
    if loss is None:
        return None
    logits, ignored = getattr(loss, "from_logits", False), getattr(loss, "ignore_class", None)
    return output_of(port, _task(loss), bool(logits), ignored is not None)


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
    """A model's symbolic "input" or "output"; None if it declares none, like a subclass."""
    if isinstance(model, keras.Sequential):
        return internals.sequential_ends(model, side)
    return getattr(model, side) if isinstance(model, keras.Function) else None


def _port(path: tuple[Any, ...], name: str, tensor: Any) -> Port:
    keys = [key for key in path if isinstance(key, str)]
    return Port(keys[-1] if keys else name, tuple(tensor.shape[1:]), tensor.dtype, (name,))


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
