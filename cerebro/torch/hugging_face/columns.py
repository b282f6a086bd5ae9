"""Choosing the columns of a table that a Trainer gets, and describing its model's output."""

from dataclasses import replace
from typing import Any

from cerebro.checks import listed
from cerebro.data.profiling.profiles import usable_columns
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.records import as_records
from cerebro.data.tensors.wiring import Wire, natural_dtype
from cerebro.errors import DataError
from cerebro.layout import Column, Layout, column_names
from cerebro.models.signature import Output, Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import evaluate
from cerebro.torch.hugging_face import internals
from cerebro.torch.hugging_face.collating import Collator
from cerebro.torch.tensors import named_outputs

_DEFAULTS = ("features", "label")
_MULTI_LABEL = "multi_label_classification"
_RAW_COLUMNS = (
    *("messages", "conversations", "prompt", "completion", "chosen", "rejected", "margin"),
    *("tools", "chat_template_kwargs", "input_ids", "completion_mask", "assistant_masks"),
)


def bind_columns(model: Any, collator: Collator, layout: Layout) -> Signature:
    """Makes a signature whose wires hold each row's own values."""
    present = [
        name for name in [*layout.columns, *layout.unusable] if name != layout.split_by.marker
    ]
    features, labels = (
        [name for name in column_names(selection) if name in present or name not in _DEFAULTS]
        for selection in (layout.features, layout.labels)
    )
    taken = features or _list_taken(collator, present)
    labels = list(dict.fromkeys(labels + [n for n in collator.label_names if n in present]))
    features = [name for name in taken if name not in labels]
    if not features:
        raise DataError(
            f"The table has {listed(present)}, of which the Trainer's model takes none. Tokenize "
            "it first. Or do that in the data_collator, and set remove_unused_columns=False."
        )
    names = features + labels
    columns = usable_columns(as_records(layout), names, filtered=False)
    wires = {name: Wire((name,), (), "string") for name in names}
    keys = {name: name for name in names}
    if len(labels) == 1:
        label = layout.columns[labels[0]]
        if collator.used is not None and not collator.preparer and label.name not in collator.used:
            keys[label.name] = "labels" if label.shape else "label"
        classes = _number_classes(model, collator, label)
        if classes or not (label.is_text or label.shape or label.time):
            usable_columns(layout, labels, filtered=False)
            dtype = "int64" if classes else natural_dtype([label])
            wires[label.name] = Wire((label.name,), (), dtype, classes=classes)
            columns[label.name] = replace(label, classes=None, example=None, as_time=None)
    numbers = [(keys[name], number) for number, name in enumerate(names)]
    inputs, rest = dict(numbers[: len(features)]), dict(numbers[len(features) :])
    return Signature(tuple(wires.values()), inputs, rest, (), columns, False)


def describe_output(estimator: Any, signature: Signature, rows: list[Array]) -> Signature:
    """Adds the output to a trained model's signature, from its logits and labels for some rows."""
    names = [name for name in signature.labels or () if name in estimator.collate_fn.label_names]
    if len(names) != 1:
        return signature
    try:
        inputs, labels, _ = Batches(signature, estimator.collate_fn)(rows)
        (logits,) = named_outputs(evaluate(estimator, inputs)).values()
        shape, is_real = tuple(logits.shape[1:]), labels.is_floating_point()
    except Exception:  # it has several outputs, or only the user's code can call it
        return signature
    wire = signature.wires[signature.labels[names[0]]]
    output = Output("output", shape, wire.columns, "elementwise", False, False)
    if getattr(getattr(estimator.model, "config", None), "problem_type", None) == _MULTI_LABEL:
        output = replace(output, task="binary", from_logits=True)
    elif not is_real and labels.ndim == len(shape):
        output = replace(output, task="sparse", from_logits=True, classes=wire.classes)
    if len(shape) > 1:
        if "input_ids" not in signature.inputs or shape[0] != inputs["input_ids"].shape[1]:
            return signature
        output = replace(output, shape=(None, *shape[1:]), padded_axes=1, steps_of="input_ids")
    return replace(signature, outputs=(output,))


def _list_taken(collator: Collator, present: list[str]) -> list[str]:
    preparer = collator.preparer
    if collator.used is None or (preparer and internals.get_formatting_function(preparer)):
        return present
    raw = (*_RAW_COLUMNS, getattr(preparer.args, "dataset_text_field", "")) if preparer else ()
    return [name for name in present if name in collator.used or name in raw]


def _number_classes(model: Any, collator: Collator, label: Column) -> tuple[Any, ...] | None:
    """The classes of a text label, which the library's own collators take only as numbers."""
    is_librarys = str(collator.data_collator.__module__).startswith("transformers.")
    if not (is_librarys and label.is_text and label.classes and not label.shape):
        return None
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    in_order = tuple(names[number] for number in sorted(names))
    return in_order if set(label.classes) <= set(in_order) else label.classes
