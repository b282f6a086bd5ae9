"""Binding a table's columns to a PyTorch model, which declares neither its inputs nor outputs."""

import copy
import math
import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from cerebro.checks import listed
from cerebro.data.profiling.profiles import usable_columns
from cerebro.data.tensors import wiring
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Port, Wire
from cerebro.errors import DataError
from cerebro.layout import Column, Layout, column_names
from cerebro.models.signature import Output, Signature, Task
from cerebro.torch.batches import Batches, zeros
from cerebro.torch.columns.ids import check_ids
from cerebro.torch.columns.images import image_form
from cerebro.torch.estimator import Estimator
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import autocasting, call, named_outputs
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
        draft = _by_column(estimator, layout, column_names(features), column_names(labels), columns)
        return _with_steps(estimator, draft, columns)
    groups = features if isinstance(features, dict) else {"input": features}
    label = next(iter(column_names(labels)), "label")
    ports = [
        _input_port(estimator.model, key, [columns[name] for name in group], label)
        for key, group in groups.items()
    ]
    binding = Binding(estimator, layout)
    nesting = {key: n for n, key in enumerate(groups)} if isinstance(features, dict) else 0
    draft = binding.inputs(ports, nesting)
    outputs, chosen = _probed(estimator, draft), [columns[name] for name in column_names(labels)]
    check_ids(draft, partial(_tried, estimator, draft))
    if len(outputs) != 1 or isinstance(labels, dict):
        return _with_marked_padding(replace(draft, outputs=tuple(map(output_of, outputs))))
    port, steps_last = outputs[0], False
    if len(chosen) == 1 and 0 in chosen[0].ragged:
        port, steps_last = _by_step(estimator, draft, port, chosen[0])
    images = (each.image for each in ports if each.image and each.image.shape == port.shape)
    port = replace(port, image=next(images, None))
    loss = replace(_under_loss(estimator, port, chosen), steps_last=steps_last or None)
    return binding.outputs([port], [loss], lambda wires: wires[0])


def with_outputs(signature: Signature, estimator: Estimator, outputs: Any) -> Signature:
    """A `collate_fn`'s signature, with what the model has returned for some rows."""
    ports, names = _ports(outputs), tuple(signature.labels or ())
    if len(ports) != 1 or len(names) != 1 or not isinstance(signature.labels[names[0]], int):
        return replace(signature, outputs=tuple(map(output_of, ports)))
    output = _of_collated(estimator, signature, ports[0], signature.labels[names[0]])
    return replace(signature, outputs=(output,))


def _of_collated(estimator: Estimator, signature: Signature, port: Port, labels: int) -> Output:
    """The one output, for the wire of that number."""
    names, classes = signature.wires[labels].columns, signature.wires[labels].classes
    label = replace(signature.columns[names[0]], classes=classes)
    output = _under_loss(estimator, port, [label])
    units = 2 if output.task == "binary" else (output.shape or (1,))[-1]
    if label.is_text and units != len(classes or ()):  # so its units do not stand for them
        output = replace(output, task="other")
    return replace(output, labels=names, classes=classes)


def task_of(loss: Any) -> tuple[Task, bool]:
    """What the loss is for, and whether it takes logits."""
    kinds = type(loss).__mro__ if isinstance(loss, torch.nn.Module) else (loss,)
    own = (k.__name__ for k in kinds if str(getattr(k, "__module__", "")).startswith("torch."))
    return next((_TASKS[name] for name in own if name in _TASKS), ("other", False))


def has_lazy_weights(model: Any) -> bool:
    return any(map(torch.nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


@torch.no_grad()  # type: ignore[untyped-decorator]
def evaluate(estimator: Estimator, inputs: Any) -> Any:
    """The model's outputs in eval mode. Each module is left in the mode that it had."""
    model = estimator.model
    modes = {module: module.training for module in model.modules()}
    try:
        with autocasting(model, estimator.precision, inputs):
            return call(model.eval(), inputs)
    finally:
        for module, training in modes.items():
            module.training = training


def _input_port(model: Any, name: str, columns: list[Column], label: str) -> Port:
    if wiring.holds_files(columns):
        form = image_form(model, columns[0].name, label)
        return Port(name, form.shape, "float32", image=form)
    columns = [column.as_time or column for column in columns]
    if text := [column.name for column in columns if column.is_text]:
        raise DataError(f"A model takes tensors, so the text in {listed(text)} needs a collate_fn.")
    return Port(name, None, wiring.natural_dtype(columns))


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


def _with_steps(estimator: Estimator, draft: Signature, columns: dict[str, Column]) -> Signature:
    """A `collate_fn`'s signature, with its output if that has a step for each ragged label.

    A few short rows show that. A function that does more than pad at the end, as when it splits
    words into pieces or sorts the rows, must mark its own padding.
    """
    numbers = list((draft.labels or {}).values())
    if len(numbers) != 1 or isinstance(numbers[0], int):
        return draft
    wire = draft.wires[numbers[0][0]]
    label = draft.columns[wire.columns[0]]
    paired = [name for name in draft.inputs if label.pairs_with(draft.columns[name])]
    with suppress(Exception), Generators.current().in_use():  # made-up rows may not suit it
        batches = [_collated(estimator, draft, columns, length) for length in (2, 3)]
        ports = [_ports(evaluate(estimator, inputs)) for inputs, _ in batches]
        shapes = [port.shape or () for (port,) in ports]
        axes = [n for n, sizes in enumerate(zip(*shapes, strict=True)) if sizes == (2, 3)]
        if paired and axes in ([0], [len(shapes[0]) - 1]):
            shape = (None, *(size for n, size in enumerate(shapes[0]) if n != axes[0]))
            output = replace(
                _of_collated(estimator, draft, Port("output", shape), numbers[0][0]),
                padded_axes=1,
                steps_of=paired[0],
                steps_last=bool(axes[0]) or None,
                own_padding=_own_padding(estimator, label, batches[0][1]),
            )
            masked = replace(wire, masked=True, padded_to=wire.shape)
            wires = tuple(masked if each is wire else each for each in draft.wires)
            return replace(draft, wires=wires, outputs=(output,))
    return draft


def _collated(
    estimator: Estimator, draft: Signature, columns: dict[str, Column], length: int
) -> tuple[Any, Any]:
    """The inputs and labels for a row of this length between two rows of 1.

    It raises unless the `collate_fn` has left the labels in their places.
    """
    rows = []
    for wire, following in zip(draft.wires, [*draft.wires[1:], None], strict=True):
        shape = (length, *wire.shape[1:]) if following and following.lengths else wire.shape
        rows.append(np.array([1, length, 1]) if wire.lengths else zeros(shape, wire.dtype, 3))
        if wire.dtype == "string" and (words := columns[wire.columns[0]].classes):
            rows[-1].fill(words[0])  # which the user's vocabulary is likely to have
    ((number, _),) = draft.labels.values()
    rows[number] += 1
    inputs, labels, _ = Batches(draft, estimator.collate_fn)(rows)
    first, longer, last = labels.nan_to_num()
    if len(longer) != length or not (torch.equal(first, last) and torch.equal(first[0], longer[0])):
        raise ValueError("the labels have moved")
    return inputs, labels


def _own_padding(estimator: Estimator, label: Column, collated: Any) -> float | None:
    """What a `collate_fn` has padded these labels with, if the user's own code is to get that."""
    padding = float(collated[0, -1].flatten()[0])
    if task_of(estimator.loss)[0] != "other" or math.isnan(padding):
        return None
    if padding >= 0:
        warnings.warn(
            f'collate_fn pads the labels in "{label.name}" with {padding:g}, which counts in your '
            f"own loss unless that ignores it. Torch's cross-entropy ignores {wiring.PADDING}.",
            stacklevel=1,
        )
    return padding


def _by_step(
    estimator: Estimator, draft: Signature, port: Port, label: Column
) -> tuple[Port, bool]:
    """The output of ragged labels with its steps first, and whether the model has them last.

    Torch's cross-entropy takes (rows, classes, steps), and most layers give (rows, steps, classes).
    Where both would fit, shorter rows tell which it is.
    """
    shape, length = port.shape or (), label.shape[0]
    steps_last = len(shape) == 2 and shape[1] == length
    if shape == (length, length):
        steps_last = task_of(estimator.loss)[0] == "sparse"
        with suppress(Exception):  # a model may take only one length
            rows = [zeros(wire.shape, wire.dtype, 2) for wire in draft.input_wires]
            pairs = zip(rows, draft.input_wires, strict=True)
            shorter = [array[:, 1:] if wire.padded_to else array for array, wire in pairs]
            steps_last = _ports(_tried(estimator, draft, shorter))[0].shape != (length - 1, length)
    return replace(port, shape=shape[::-1]) if steps_last else port, steps_last


def _with_marked_padding(draft: Signature) -> Signature:
    """For labels that only the user's code can match with outputs."""
    wires = list(draft.wires)
    for number in range(len(draft.input_wires), len(wires)):
        wire = wires[number]
        if number != draft.weights and draft.columns[wire.columns[0]].ragged:
            wires[number] = replace(wire, masked=True, padded_to=wire.shape)
            warnings.warn(
                f"The labels in {listed(wire.columns)} have rows of different lengths. They are "
                f"padded with {wire.padding}, which your own code must ignore.",
                stacklevel=1,
            )
    return replace(draft, wires=tuple(wires))


def _tried(estimator: Estimator, draft: Signature, rows: list[Array]) -> Any:
    """The model's outputs for these rows. It leaves the generators as they were."""
    with Generators.current().in_use():
        return evaluate(estimator, Batches(draft, None).inputs(rows))


def _probed(estimator: Estimator, draft: Signature) -> list[Port]:
    """The model's outputs for two rows of zeros. That also makes a lazy module's weights."""
    rows = [zeros(wire.shape, wire.dtype, 2) for wire in draft.input_wires]
    lazy = has_lazy_weights(estimator.model)
    try:
        with nullcontext() if lazy else Generators.current().in_use():
            return _ports(evaluate(estimator, Batches(draft, None).inputs(rows)))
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
    if len(labels) == 1 and labels[0].ragged == (0,) and len(shape) > 1:  # so go by one step
        step = replace(labels[0], shape=labels[0].shape[1:], ragged=())
        return replace(_under_loss(estimator, Port(port.name, shape[1:]), [step]), shape=shape)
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
