"""Binding a table's columns to a PyTorch model, which declares neither its inputs nor outputs."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from cerebro.checks import listed
from cerebro.data.profiling.profiles import usable_columns
from cerebro.data.tensors import wiring
from cerebro.data.tensors.wiring import Port, Wire
from cerebro.errors import DataError
from cerebro.layout import Column, Layout, column_names
from cerebro.models.signature import Output, Signature, Task
from cerebro.torch.batches import Batches, zeros
from cerebro.torch.estimator import Estimator
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import call, named_outputs
from cerebro.training.binding import Binding, output_of

_TASKS: dict[str, tuple[Task, bool]] = {  # by the name of torch's loss, with `from_logits`
    **dict.fromkeys(("CrossEntropyLoss", "cross_entropy", "NLLLoss", "nll_loss"), ("sparse", True)),
    **dict.fromkeys(("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"), ("binary", True)),
    **dict.fromkeys(("BCELoss", "binary_cross_entropy"), ("binary", False)),
    **dict.fromkeys(("MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss"), ("elementwise", False)),
    **dict.fromkeys(
        ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"), ("elementwise", False)
    ),
}
_TERMS = {  # in the errors that both frameworks share: Keras's words, and PyTorch's
    '"sparse_categorical_crossentropy"': "nn.CrossEntropyLoss()",
    'For one-hot labels, use "categorical_crossentropy"': "One-hot labels need the output's shape",
    "a sparse cross-entropy": "a cross-entropy",
    "a categorical cross-entropy": "a cross-entropy",
    "Give keras.Input another dtype, or convert": "Rescale",
}


def bind(estimator: Estimator, layout: Layout) -> Signature:
    """The signature. Under a `collate_fn` it lacks outputs, until `with_outputs` has seen some."""
    try:
        return _bound(estimator, layout)
    except DataError as error:
        message = str(error)
        for theirs, ours in _TERMS.items():
            message = message.replace(theirs, ours)
        error.args = (message,)
        raise


def _bound(estimator: Estimator, layout: Layout) -> Signature:
    features = estimator.feature_columns or layout.features
    labels = layout.labels if estimator.label_columns is None else estimator.label_columns
    names = column_names(features, labels)
    columns = usable_columns(layout, names, estimator.row_filter is not None)
    if estimator.collate_fn:
        return _by_column(estimator, layout, column_names(features), column_names(labels), columns)
    if text := [name for name in column_names(features) if columns[name].is_text]:
        raise DataError(f"A model takes tensors, so the text in {listed(text)} needs a collate_fn.")
    groups = features if isinstance(features, dict) else {"input": features}
    ports = [
        Port(key, None, wiring.natural_dtype([columns[name] for name in group]))
        for key, group in groups.items()
    ]
    binding = Binding(estimator, layout)
    nesting = {key: n for n, key in enumerate(groups)} if isinstance(features, dict) else 0
    draft = binding.inputs(ports, nesting)
    outputs = _probed(estimator, draft)
    if len(outputs) != 1 or isinstance(labels, dict):
        return replace(draft, outputs=tuple(map(output_of, outputs)))
    loss = _under_loss(estimator, outputs[0], [columns[name] for name in labels])
    return binding.outputs(outputs, [loss], lambda wires: wires[0])


def with_outputs(signature: Signature, estimator: Estimator, outputs: Any) -> Signature:
    """A `collate_fn`'s signature, with what the model has returned for some rows."""
    ports, names = _ports(outputs), tuple(signature.labels or ())
    if len(ports) != 1 or len(names) != 1:
        return replace(signature, outputs=tuple(map(output_of, ports)))
    classes = signature.wires[signature.labels[names[0]]].classes
    label = replace(signature.columns[names[0]], classes=classes)
    output = _under_loss(estimator, ports[0], [label])
    units = 2 if output.task == "binary" else (output.shape or (1,))[-1]
    if label.is_text and units != len(classes or ()):  # so its units do not stand for them
        output = replace(output, task="other")
    return replace(signature, outputs=(replace(output, labels=names, classes=classes),))


def task_of(loss: Any) -> tuple[Task, bool]:
    """What the loss is for, and whether it takes logits."""
    kinds = type(loss).__mro__ if isinstance(loss, torch.nn.Module) else (loss,)
    own = (k.__name__ for k in kinds if str(getattr(k, "__module__", "")).startswith("torch."))
    return next((_TASKS[name] for name in own if name in _TASKS), ("other", False))


def has_lazy_weights(model: Any) -> bool:
    return any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


@torch.no_grad()  # type: ignore[untyped-decorator]
def evaluate(model: Any, inputs: Any) -> Any:
    """The model's outputs in eval mode. Each module is left in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        return call(model.eval(), inputs)
    finally:
        for module, training in modes.items():
            module.training = training


def _by_column(
    estimator: Estimator,
    layout: Layout,
    features: list[str],
    labels: list[str],
    columns: dict[str, Column],
) -> Signature:
    """A wire for each column, and for a ragged one a second, with its rows' lengths."""
    if has_lazy_weights(estimator.model):
        raise DataError("With a collate_fn, call a model with lazy modules once in the builder.")
    apart = copy.copy(estimator)
    apart.feature_columns = {name: (name,) for name in features}
    apart.label_columns = {name: (name,) for name in labels}
    ports = [
        Port(c.name, (None, *c.shape[1:]) if 0 in c.ragged else c.shape, wiring.natural_dtype([c]))
        for c in map(columns.__getitem__, features)
    ]
    draft = Binding(apart, layout).inputs(ports, None)
    wires: list[Wire] = []

    def added(wire: Wire) -> Any:
        wires.append(wire)
        if 0 not in columns[wire.columns[0]].ragged:
            return len(wires) - 1
        wires.append(Wire(wire.columns, (), "int64", lengths=True))
        return len(wires) - 2, len(wires) - 1

    own = iter(draft.wires)
    inputs, targets = ({name: added(next(own)) for name in each} for each in (features, labels))
    weights = None if draft.weights is None else len(wires)
    return replace(draft, wires=(*wires, *own), inputs=inputs, labels=targets, weights=weights)


def _probed(estimator: Estimator, draft: Signature) -> list[Port]:
    """The model's outputs for two rows of zeros. That also makes a lazy module's weights."""
    rows = [zeros(wire.shape, wire.dtype, 2) for wire in draft.input_wires]
    lazy = has_lazy_weights(estimator.model)
    try:
        with nullcontext() if lazy else Generators.current().in_use():
            return _ports(evaluate(estimator.model, Batches(draft, None).inputs(rows)))
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:
        if estimator.step_fn and not lazy:  # it may call the model in a way of its own
            return []
        fed = "; ".join(f"{listed(w.columns)} as {w.dtype} {w.shape}" for w in draft.input_wires)
        raise DataError(
            f"The model cannot take rows of {fed}: {error}. Change the model or feature_columns, "
            "or convert the columns in a collate_fn."
        ) from error


def _ports(outputs: Any) -> list[Port]:
    return [Port(name, tuple(each.shape[1:])) for name, each in named_outputs(outputs).items()]


def _under_loss(estimator: Estimator, port: Port, labels: list[Column]) -> Output:
    (task, from_logits), shape = task_of(estimator.loss), port.shape or ()
    label_shape = wiring.natural_shape([c.name for c in labels], {c.name: c for c in labels})
    if task == "other" and len(labels) == len(shape) == 1 and _are_classes(labels[0], shape[0]):
        task, from_logits = "sparse", True
    if task == "sparse" and len(shape) != 1:  # torch has the classes first, and Cerebro last
        task = "other"
    if task == "sparse" and label_shape == shape and shape != (1,):
        task = "categorical"
    ignored = getattr(estimator.loss, "ignore_index", None)
    ignores = ignored is not None and any(ignored in (c.low, c.high) for c in labels)
    return output_of(port, task, from_logits, ignores and not 0 <= ignored < (shape or (1,))[0])  # type: ignore[operator]


def _are_classes(label: Column, units: int | None) -> bool:
    if label.shape or not units or units < 2:
        return False
    if label.is_text:
        return len(label.classes or ()) == units
    return "float" not in label.dtype and label.low >= 0 and label.high < units
