"""Finding a Keras model's inputs, outputs and losses, to bind a table's columns to them."""

import warnings
from functools import partial
from typing import Any

import keras

from cerebro.checks import listed
from cerebro.data.tensors.wiring import Port
from cerebro.errors import ConfigError
from cerebro.keras import backends, internals
from cerebro.keras.backends.base import Transformation
from cerebro.keras.building import custom_scope
from cerebro.keras.estimator import Estimator
from cerebro.keras.inputs.feeds import bind_inputs, explaining_feed
from cerebro.keras.inputs.ports import (
    get_declared,
    has_call,
    input_ports,
    nest_like,
    output_ports,
    symbolic_inputs,
)
from cerebro.keras.sequences.stateful import check_stateful
from cerebro.layout import Layout
from cerebro.models.signature import Output, Signature, Task
from cerebro.training.binding import describe_output

_TASKS: dict[str, Task] = {
    "binary_crossentropy": "binary",
    "binary_focal_crossentropy": "binary",
    "categorical_crossentropy": "categorical",
    "categorical_focal_crossentropy": "categorical",
    "sparse_categorical_crossentropy": "sparse",
}


def bind(estimator: Estimator, layout: Layout) -> Signature:
    """Makes the signature of a compiled Estimator, and builds a model that has no `Input`."""
    model, function, backend = estimator.model, estimator.transformation_fn, backends.current()
    binding, draft = bind_inputs(estimator, layout)
    backend.check_wires(draft.input_wires)
    with custom_scope(estimator), explaining_feed(draft, model):
        transformation = backend.transformation(function, draft) if function else None
        inputs, _ = input_ports(model, binding.features)
        if transformation and len(inputs) == 1:
            transformation.refuse_batches(inputs[0])
        predicted = _outputs(estimator, draft, transformation)
        check_stateful(estimator)
        if predicted is None:
            return draft
        ports = output_ports(model, predicted)
        losses = list(map(_describe_output, ports, _losses(model, predicted)))
    signature = binding.outputs(ports, losses, partial(nest_like, predicted))
    _warn_of_unmasked_labels(signature, losses)
    return signature


def _describe_output(port: Port, loss: Any) -> Output | None:
    """The output as its loss sees it; None if it has no loss."""
    if loss is None:
        return None
    ignores = internals.get_option(loss, "ignore_class") is not None or _get_name(loss) == "ctc"
    return describe_output(
        port, _task(loss), bool(internals.get_option(loss, "from_logits")), ignores
    )


def _warn_of_unmasked_labels(signature: Signature, losses: list[Output | None]) -> None:
    for output, loss in zip(signature.outputs, losses, strict=True):
        if output.padded_axes and loss is None:
            warnings.warn(
                f"The model has no compiled loss for the ragged labels in {listed(output.labels)}, "
                "so their padding, which its own step gets as 0, counts unless that masks it.",
                stacklevel=1,
            )


def _outputs(estimator: Estimator, draft: Signature, transformation: Transformation | None) -> Any:
    """Symbolic outputs; None for a model that has only `train_step` and `test_step`."""
    model = estimator.model
    outputs = get_declared(model, "output")
    if outputs is not None or not has_call(model):
        return outputs
    if transformation:
        return model(transformation.symbolic_inputs())
    files = [name for name in draft.input_columns if draft.columns[name].dtype == "bytes"]
    outputs = model(symbolic_inputs(model, draft, estimator.batch_size))
    given = get_declared(model, "input")  # which a Sequential has now given itself
    if files and getattr(given, "dtype", "string") != "string":
        raise ConfigError(
            f"The model states no input, so it would get the bytes in {listed(files)} as they "
            "are. To have images decoded, state their size, as with keras.Input((224, 224, 3))."
        )
    return outputs


def _losses(model: Any, predicted: Any) -> list[Any]:
    paths = [path for path, _ in keras.tree.flatten_with_path(predicted)]
    try:
        found = dict(internals.compiled_losses(model, predicted, predicted))
    except (KeyError, TypeError, ValueError) as error:
        names = listed(port.name for port in output_ports(model, predicted))
        raise ConfigError(
            f"The loss {model.loss!r} cannot be used for the model's outputs {names}: {error}"
        ) from error
    return [found.get(path) for path in paths]


def _task(loss: Any) -> Task:
    name = _get_name(loss)
    return _TASKS.get(name, "other" if name in ("", "ctc", "circle") else "elementwise")


def _get_name(loss: Any) -> str:
    """The name of the function behind one of Keras's own losses; empty for any other."""
    function = getattr(loss, "fn", None)
    is_own = getattr(function, "__module__", "").startswith("keras.")
    return str(getattr(function, "__name__", "")) if is_own else ""
