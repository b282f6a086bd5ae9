"""Binding a table's columns to a PyTorch model, which declares neither its inputs nor outputs."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from cerebro.checks import listed
from cerebro.data.loading import indexed
from cerebro.data.profiling.profiles import usable_columns
from cerebro.data.tensors import wiring
from cerebro.data.tensors.decoding import Array, flat_rows
from cerebro.data.tensors.view import View
from cerebro.data.tensors.wiring import Port, Wire
from cerebro.errors import DataError
from cerebro.layout import Column, Layout, column_names
from cerebro.models.signature import Output, Signature, Task
from cerebro.torch.batches import Batches, make_blanks
from cerebro.torch.columns.classifying import picks_one_class
from cerebro.torch.columns.ids import check_ids
from cerebro.torch.columns.images import image_form
from cerebro.torch.columns.padding import find_padding
from cerebro.torch.columns.text_labels import release_free_text
from cerebro.torch.estimator import Estimator
from cerebro.torch.items.signatures import draft_signature, refuse_column_options
from cerebro.torch.memory import is_overflow, raise_if_explained
from cerebro.torch.state.untouched import has_lazy_weights, leaving_no_trace
from cerebro.torch.tensors import autocasting, call, named_outputs, on_device
from cerebro.training.binding import Binding, describe_output, refuse_records

Sample = Callable[[View, int], list[Array]]
"""Gives up to so many real rows of a view, which are the same on every worker."""

_BATCH_ROWS, _SEARCHED_ROWS, _BOUND_ITEMS = 32, 1024, 4
_CLASS_LOSS = "nn.CrossEntropyLoss()"
_LOOKUPS = torch.nn.Embedding, torch.nn.EmbeddingBag
_TASKS: dict[str, tuple[Task, bool]] = {  # by the name of torch's loss, with `from_logits`
    **dict.fromkeys(("CrossEntropyLoss", "cross_entropy", "NLLLoss", "nll_loss"), ("sparse", True)),
    **dict.fromkeys(("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"), ("binary", True)),
    **dict.fromkeys(("BCELoss", "binary_cross_entropy"), ("binary", False)),
    **dict.fromkeys(("MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss"), ("elementwise", False)),
    **dict.fromkeys(
        ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"), ("elementwise", False)
    ),
}


def bind(estimator: Estimator, layout: Layout, sample: Sample) -> Signature:
    """Makes the signature, from the model's outputs for two real rows, which leave no trace.

    Under a `collate_fn` it may lack outputs, until `with_outputs` has seen some.
    """
    if layout.indexing:
        return _bind_items(estimator, layout, sample)
    features = estimator.feature_columns or layout.features
    labels = layout.labels if estimator.label_columns is None else estimator.label_columns
    names = column_names(features, labels)
    columns = usable_columns(layout, names, estimator.row_filter is not None)
    if estimator.collate_fn:
        layout = release_free_text(estimator, layout, column_names(labels))
        draft = _wire_by_column(
            estimator, layout, column_names(features), column_names(labels), columns
        )
        return _with_steps(estimator, draft, sample)
    refuse_records(columns.values())
    groups = features if isinstance(features, dict) else {"input": features}
    label = next(iter(column_names(labels)), "label")
    ports = [
        _make_input_port(estimator.model, key, [columns[name] for name in group], label)
        for key, group in groups.items()
    ]
    looks_up = any(isinstance(each, _LOOKUPS) for each in estimator.model.modules())
    binding = Binding(estimator, layout, class_loss=_CLASS_LOSS, looks_up=looks_up)
    nesting = {key: n for n, key in enumerate(groups)} if isinstance(features, dict) else 0
    draft = binding.inputs(ports, nesting)
    rows = pick_rows(estimator, draft, sample)
    outputs = _find_outputs(estimator, draft, rows)
    chosen = [columns[name] for name in column_names(labels)]
    if len(outputs) != 1 or isinstance(labels, dict):
        return _with_marked_padding(replace(draft, outputs=tuple(map(describe_output, outputs))))
    port, steps_last = outputs[0], False
    if len(chosen) == 1 and 0 in chosen[0].ragged:
        port, steps_last = _put_steps_first(estimator, draft, rows, port, chosen[0])
    images = (each.image for each in ports if each.image and each.image.shape == port.shape)
    port = replace(port, image=next(images, None))
    loss = replace(_describe_under_loss(estimator, port, chosen), steps_last=steps_last or None)
    signature = binding.outputs([port], [loss], lambda wires: wires[0])
    return replace(signature, outputs=(_settle_task(estimator, signature.outputs[0], chosen),))


def _bind_items(estimator: Estimator, layout: Layout, sample: Sample) -> Signature:
    refuse_column_options(estimator)
    rows = sample(View(indexed.WIRES, indexed.COLUMNS), _BOUND_ITEMS)
    with leaving_no_trace(estimator):
        draft = draft_signature(estimator, layout, rows)
    if estimator.collate_fn:
        return draft
    inputs = Batches(draft, None).inputs([array[[0, -1]] for array in rows])
    try:
        with _noting_passed_layers() as passed, leaving_no_trace(estimator):
            return with_outputs(draft, estimator, evaluate(estimator, inputs))
    except Exception as error:
        raise_if_explained(error)
        if not callable(estimator.loss):  # its step may call the model in a way of its own
            return draft
        if passed:
            raise
        raise DataError(
            f"The model cannot take the data set's items: {str(error).rstrip('.')}. It gets the "
            "first of (inputs, label), or as keywords those keys of a dict that are no label. "
            "Choose keys with feature_columns, or convert the items in a collate_fn."
        ) from error


def shape_lazy_weights(estimator: Estimator, layout: Layout) -> None:
    """Gives lazy modules their shapes, in a build whose first weights are read and never run."""
    if has_lazy_weights(estimator.model):
        bind(estimator, layout, lambda view, _: [make_blanks(wire, 1) for wire in view.wires])


def pick_rows(estimator: Estimator, signature: Signature, sample: Sample) -> list[Array]:
    """Picks a batch of real rows. With ragged labels, it opens with a short row and a long one."""
    view = View(signature.wires, signature.columns, estimator.row_filter)
    first = len(signature.input_wires)
    ragged = [n for n, w in enumerate(signature.wires) if n >= first and (w.lengths or w.masked)]
    rows = sample(view, _SEARCHED_ROWS if ragged else _BATCH_ROWS)
    chosen = np.arange(_BATCH_ROWS) % len(rows[0])
    if ragged:
        values, wire = rows[ragged[-1]], signature.wires[ragged[-1]]
        counted = flat_rows((values != wiring.PADDING) & (values == values)).sum(axis=1)
        lengths = values if wire.lengths else counted
        chosen[:2] = np.where(lengths > 0, lengths, np.inf).argmin(), lengths.argmax()
    return [array[chosen] for array in rows]


def with_outputs(signature: Signature, estimator: Estimator, outputs: Any) -> Signature:
    """Adds to a `collate_fn`'s signature what the model has returned for some rows."""
    ports, names = _list_ports(outputs), tuple(signature.labels or ())
    if len(ports) == 1 and signature.items and signature.items.label_name:
        label = signature.columns[signature.items.label_name]
        if hasattr(outputs, "logits"):  # they tell the highest class, which a few items may lack
            label = replace(label, high=outputs.logits.shape[-1] - 1)
        output = replace(_describe_under_loss(estimator, ports[0], [label]), labels=(label.name,))
        return replace(signature, outputs=(_settle_task(estimator, output, [label]),))
    if len(ports) != 1 or len(names) != 1 or not isinstance(signature.labels[names[0]], int):
        return replace(signature, outputs=tuple(map(describe_output, ports)))
    output = _describe_collated(estimator, signature, ports[0], signature.labels[names[0]])
    return replace(signature, outputs=(output,))


def _describe_collated(
    estimator: Estimator, signature: Signature, port: Port, labels: int
) -> Output:
    """Describes the one output of a model under a `collate_fn`, for the wire of that number."""
    names, classes = signature.wires[labels].columns, signature.wires[labels].classes
    label = replace(signature.columns[names[0]], classes=classes)
    output = _describe_under_loss(estimator, port, [label])
    units = 2 if output.task == "binary" else (output.shape or (1,))[-1]
    if label.is_text and units != len(classes or ()):  # so its units do not stand for them
        output = replace(output, task="other")
    return _settle_task(estimator, replace(output, labels=names, classes=classes), [label])


def find_task(loss: Any) -> tuple[Task, bool]:
    """What the loss is for, and whether it takes logits."""
    kinds = type(loss).__mro__ if isinstance(loss, torch.nn.Module) else (loss,)
    own = (k.__name__ for k in kinds if str(getattr(k, "__module__", "")).startswith("torch."))
    return next((_TASKS[name] for name in own if name in _TASKS), ("other", False))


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


def _make_input_port(model: Any, name: str, columns: list[Column], label: str) -> Port:
    if wiring.holds_files(columns):
        form = image_form(model, columns[0].name, label)
        return Port(name, form.shape, "float32", image=form)
    columns = [column.as_time or column for column in columns]
    if text := [column.name for column in columns if column.is_text]:
        example = next(column.example for column in columns if column.is_text)
        raise DataError(
            f"A model takes tensors, so the text in {listed(text)} needs a collate_fn; or, if it "
            f"names categories, categorical={text[:5]!r}. One value is {example or 'a number'}."
        )
    return Port(name, None, wiring.natural_dtype(columns))


def _wire_by_column(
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
        Port(
            c.name,
            (None, *c.shape[1:]) if 0 in c.ragged else c.shape,
            wiring.natural_dtype([c], exact=True),
        )
        for c in map(columns.__getitem__, features)
    ]
    draft = Binding(apart, layout, takes_records=True).inputs(ports, None)
    wires: list[Wire] = []

    def add(wire: Wire) -> Any:
        wires.append(wire)
        if 0 not in columns[wire.columns[0]].ragged:
            return len(wires) - 1
        wires.append(Wire(wire.columns, (), "int64", lengths=True))
        return len(wires) - 2, len(wires) - 1

    own = iter(draft.wires)
    inputs, targets = ({name: add(next(own)) for name in each} for each in (features, labels))
    weights = None if draft.weights is None else len(wires)
    return replace(draft, wires=(*wires, *own), inputs=inputs, labels=targets, weights=weights)


def _with_steps(estimator: Estimator, draft: Signature, sample: Sample) -> Signature:
    """Adds the output to a `collate_fn`'s signature, if that has a step for each ragged label.

    The function must only pad the labels at their ends, which is checked again in every batch. One
    that does more, as when it splits words into pieces or sorts the rows, marks its own padding.
    """
    numbers = list((draft.labels or {}).values())
    if len(numbers) != 1 or isinstance(numbers[0], int):
        return draft
    wire = draft.wires[numbers[0][0]]
    label = draft.columns[wire.columns[0]]
    paired = [name for name in draft.inputs if label.pairs_with(draft.columns[name])]
    found = None
    if paired and wire.dtype != "string":
        with leaving_no_trace(estimator):
            found = _find_steps(estimator, draft, pick_rows(estimator, draft, sample))
    if found is None:
        return draft
    shape, axis, padding = found
    port = Port("output", (None, *shape[:axis], *shape[axis + 1 :]))
    is_passed_on = find_task(estimator.loss)[0] == "other" and not math.isnan(padding)
    output = replace(
        _describe_collated(estimator, draft, port, numbers[0][0]),
        padded_axes=1,
        steps_of=paired[0],
        steps_last=bool(axis) or None,
        own_padding=padding if is_passed_on else None,
    )
    masked = replace(wire, masked=True, padded_to=wire.shape)
    wires = tuple(masked if each is wire else each for each in draft.wires)
    return replace(draft, wires=wires, outputs=(output,))


def _find_steps(
    estimator: Estimator, draft: Signature, rows: list[Array]
) -> tuple[tuple[int | None, ...], int, float] | None:
    """Finds the one output's shape, its axis of steps, and what the labels are padded with."""
    ((_, number),) = draft.labels.values()
    batches, lengths = Batches(draft, estimator.collate_fn), torch.tensor(rows[number])
    estimator.model.eval()
    try:
        labels = batches.collate([array.copy() for array in rows])[1]
        pairs = [batches.collate([array[two] for array in rows]) for two in ([0, 0], [0, 1])]
        (short,), (long,) = (_list_ports(evaluate(estimator, on_device(x))) for x, _ in pairs)
    except Exception as error:
        if is_overflow(error):
            raise
        return None  # it has several outputs, or a step_fn calls it, or training will say why
    values = find_padding(labels, lengths)
    if values is None or not len(values):
        return None
    padding, shape = float(values[0]), long.shape or ()
    if labels.shape[1] > lengths.max() and not padding >= 0:  # it marks words that it has split
        return None
    steps = tuple(each.shape[1] for _, each in pairs)
    sizes = enumerate(zip(short.shape or (), shape, strict=False))
    axes = [axis for axis, pair in sizes if pair == steps and axis in (0, len(shape) - 1)]
    if not axes:
        return None
    return shape, axes[-1 if find_task(estimator.loss)[0] == "sparse" else 0], padding


def _put_steps_first(
    estimator: Estimator, draft: Signature, rows: list[Array], port: Port, label: Column
) -> tuple[Port, bool]:
    """Gives the output of ragged labels with its steps first, and whether the model has them last.

    Torch's cross-entropy takes (rows, classes, steps), and most layers give (rows, steps, classes).
    Where both would fit, the rows less their last step tell which it is.
    """
    shape, length = port.shape or (), label.shape[0]
    steps_last = len(shape) == 2 and shape[1] == length
    if shape == (length, length):
        steps_last = find_task(estimator.loss)[0] == "sparse"
        pairs = zip(rows, draft.input_wires, strict=False)
        shorter = [array[:, :-1] if wire.padded_to else array for array, wire in pairs]
        with suppress(Exception):  # a model may take only one length
            steps_last = _run(estimator, draft, shorter)[0].shape != (length - 1, length)
    return replace(port, shape=shape[::-1]) if steps_last else port, steps_last


def _with_marked_padding(draft: Signature) -> Signature:
    """Marks the padding of ragged labels that only the user's code can match with outputs."""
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


def _run(estimator: Estimator, draft: Signature, rows: list[Array]) -> list[Port]:
    """Runs the model on the first two rows, and describes its outputs."""
    inputs = Batches(draft, None).inputs([array[:2] for array in rows])
    with leaving_no_trace(estimator):
        return _list_ports(evaluate(estimator, inputs))


def _find_outputs(estimator: Estimator, draft: Signature, rows: list[Array]) -> list[Port]:
    """Finds the model's outputs, which also makes a lazy module's weights."""
    lazy = has_lazy_weights(estimator.model)
    try:
        with _noting_passed_layers() as passed:
            check_ids(draft, rows, partial(_run, estimator, draft))
            return _run(estimator, draft, rows)
    except Exception as error:
        raise_if_explained(error)
        if estimator.step_fn and not lazy:  # it may call the model in a way of its own
            return []
        fed = "; ".join(f"{listed(w.columns)} as {w.dtype} {w.shape}" for w in draft.input_wires)
        if passed:
            error.add_note(f"The model gets rows of {fed}. Its {passed[-1]} was the last to work.")
            raise
        raise DataError(
            f"The model cannot take rows of {fed}: {error}. Change the model or feature_columns, "
            "or convert the columns in a collate_fn."
        ) from error


@contextmanager
def _noting_passed_layers() -> Iterator[list[str]]:
    """Lists the layers with weights that have run. Once one has, the rows are not at fault."""
    passed: list[str] = []

    def note(module: torch.nn.Module, *_: Any) -> None:
        if not list(module.children()) and next(module.parameters(), None) is not None:
            passed.append(repr(module))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield passed


def _list_ports(outputs: Any) -> list[Port]:
    return [Port(name, tuple(each.shape[1:])) for name, each in named_outputs(outputs).items()]


def _describe_under_loss(estimator: Estimator, port: Port, labels: list[Column]) -> Output:
    """Describes the output as its loss sees it. Labels that could be its classes are wired so."""
    (task, from_logits), shape = find_task(estimator.loss), port.shape or ()
    if len(labels) == 1 and labels[0].ragged == (0,) and len(shape) > 1:  # so go by one step
        step = replace(labels[0], shape=labels[0].shape[1:], ragged=())
        return replace(
            _describe_under_loss(estimator, Port(port.name, shape[1:]), [step]), shape=shape
        )
    label_shape = wiring.natural_shape([c.name for c in labels], {c.name: c for c in labels})
    ignored = getattr(estimator.loss, "ignore_index", wiring.PADDING if task == "other" else None)
    if task == "other" and len(labels) == len(shape) == 1 and _fit_units(labels[0], shape[0]):
        task, from_logits = "sparse", True
    if task == "sparse" and len(shape) != 1:  # torch has the classes first, and Cerebro last
        task = "other"
    if task == "sparse" and label_shape == shape and shape != (1,):
        task = "categorical"
    ignores = ignored is not None and any(ignored in (c.low, c.high) for c in labels)
    ignores &= task != "other" or hasattr(estimator.loss, "ignore_index")
    is_class = ignores and 0 <= ignored < (shape or (1,))[0]  # type: ignore[operator]
    return describe_output(port, task, from_logits, ignores and not is_class)


def _fit_units(label: Column, units: int | None) -> bool:
    if label.shape or not units or units < 2:
        return False
    if label.is_text:
        return len(label.classes or ()) == units
    is_numbered = label.low >= 0 or label.low == wiring.PADDING
    return "float" not in label.dtype and is_numbered and label.high < units


def _settle_task(estimator: Estimator, output: Output, labels: list[Column]) -> Output:
    """Decides whether the outputs under a user's own loss score classes, or are embeddings.

    They score classes if a metric judges them so, or if there is exactly one for each class; but
    never if the loss has a matrix of its own, as one with a direction for each class does.
    """
    if find_task(estimator.loss)[0] != "other" or not output.classifies:
        return output
    weights = estimator.loss.parameters() if isinstance(estimator.loss, torch.nn.Module) else ()
    one_each = labels[0].is_text or labels[0].high + 1 == output.shape[-1]
    if (one_each or picks_one_class(estimator.metrics)) and all(w.ndim < 2 for w in weights):
        return output
    return replace(output, task="other", from_logits=False)
