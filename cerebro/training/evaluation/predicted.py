"""A model's outputs for some rows, beside those rows' labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import PADDING
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature


@dataclass(frozen=True)
class Predicted:
    """Arrays with a row for each row. Each field nests them as the model and its loss do.

    Attributes:
        masks: Of the outputs, where only some steps of a sequence count.
        logits: Those behind the outputs, where the loss would rather use them.
        counted: Marks the steps of ragged labels that are not padding.
        other_loss: The mean of a loss that the outputs do not tell, such as a `step_fn`'s.
        other_count: What that is a mean over, such as tokens; None if it is the rows.
    """

    rows: int
    labels: Any
    outputs: Any
    weights: Any = None
    masks: Any = None
    logits: Any = None
    counted: Any = None
    other_loss: float = 0.0
    other_count: float | None = None

    @property
    def nests(self) -> dict[str, Any]:
        return {
            k: v for k, v in vars(self).items() if k not in ("rows", "other_loss", "other_count")
        }

    def take(self, rows: Array) -> "Predicted":
        return replace(
            self, rows=len(rows), **mapped(lambda array: array.take(rows, 0), self.nests)
        )


def mapped(function: Callable[..., Any], *nests: Any) -> Any:
    """`function` of the leaves that stand at each place in these dicts, lists and tuples."""
    first = nests[0]
    if isinstance(first, Mapping):
        return {key: mapped(function, *(nest[key] for nest in nests)) for key in first}
    if isinstance(first, list | tuple):
        parts = [mapped(function, *each) for each in zip(*nests, strict=True)]
        return parts if isinstance(first, list) else tuple(parts)
    return None if first is None else function(*nests)


def concatenate_leaves(nests: Sequence[Any]) -> Any:
    try:
        return mapped(lambda *parts: np.concatenate(parts), *nests)
    except ValueError as error:
        raise ConfigError(
            "To be scored over all rows, outputs and labels must have a row for each row, and one "
            f"shape in every batch: {error}. Pad every batch to one length."
        ) from None


def joined(parts: Sequence[Predicted]) -> Predicted:
    rows = sum(part.rows for part in parts)
    counts = [part.rows if part.other_count is None else part.other_count for part in parts]
    losses = [part.other_loss * count for part, count in zip(parts, counts, strict=True) if count]
    other_loss = sum(losses) / sum(counts) if losses else math.nan
    parts = _pad_tokens(parts) if parts[0].counted is None else _pad_steps(parts)
    nests = concatenate_leaves([part.nests for part in parts])
    return Predicted(rows, **nests, other_loss=other_loss, other_count=sum(counts))


def _pad_steps(parts: Sequence[Predicted]) -> Sequence[Predicted]:
    """Gives parts with ragged labels the steps of the longest. The added ones do not count."""

    def pad(name: str, own: Array, *every: Array) -> Array:
        shape = np.max([each.shape[1:] for each in every], axis=0)
        more = [
            (0, 0),
            *((0, most - size) for most, size in zip(shape, own.shape[1:], strict=True)),
        ]
        if name in ("outputs", "logits"):  # which stay values that a loss can take
            return np.pad(own, more, "edge")
        mark = PADDING if own.dtype.kind == "i" else math.nan
        return np.pad(own, more, constant_values=mark if name == "labels" else 0)

    shapes = [mapped(lambda leaf: leaf.shape[1:], part.counted) for part in parts]
    if all(shape == shapes[0] for shape in shapes):
        return parts
    every = {name: [part.nests[name] for part in parts] for name in parts[0].nests}
    return [
        replace(part, **{n: mapped(partial(pad, n), part.nests[n], *every[n]) for n in every})
        for part in parts
    ]


def _pad_tokens(parts: Sequence[Predicted]) -> Sequence[Predicted]:
    """Pads batches to one length, if they have a label for each step and pad those with -100."""
    for part in parts:
        labels, outputs = part.labels, part.outputs
        if not (isinstance(labels, np.ndarray) and isinstance(outputs, np.ndarray)):
            return parts
        if labels.dtype.kind != "i" or outputs.shape[:-1] != labels.shape or labels.ndim != 2:
            return parts
    lengths = {part.labels.shape[1] for part in parts}
    if len(lengths) < 2 or not any((part.labels == PADDING).any() for part in parts):
        return parts
    padded = []
    for part in parts:
        more = (0, 0), (0, max(lengths) - part.labels.shape[1])
        labels = np.pad(part.labels, more, constant_values=PADDING)
        padded.append(replace(part, labels=labels, outputs=np.pad(part.outputs, (*more, (0, 0)))))
    return padded


def prepare_for_scorer(predicted: Predicted, signature: Signature) -> tuple[Any, Any]:
    """`y_true` and `y_pred` as scikit-learn's functions take them.

    Ragged labels give a row for each step, and none for their padding.
    """
    if predicted.outputs is None:
        raise ConfigError(
            "A Scorer needs the model's outputs: have step_fn return (loss, outputs)."
        )
    labels, outputs = predicted.labels, predicted.outputs
    if predicted.counted is not None:
        if signature.outputs[0].steps_last:
            outputs = np.moveaxis(outputs, -1, 1)
        labels, outputs = (mapped(_steps, each, predicted.counted) for each in (labels, outputs))
    labels, outputs = mapped(_without_lone_unit, (labels, outputs))
    if isinstance(labels, np.ndarray) and len(signature.outputs) == 1:
        output = signature.outputs[0]
        is_numbered = output.classes or all(signature.columns[n].whole for n in output.labels)
        shapes = [signature.columns[name].shape[output.padded_axes :] for name in output.labels]
        is_scalar = shapes in ([()], [(1,)])
        if output.task == "categorical" and is_scalar and labels.ndim == 2:
            labels = labels.argmax(axis=1)
        elif output.classifies and is_numbered and not signature.transformed:
            labels = labels.astype("int64")
    return labels, outputs


def _steps(array: Array, counted: Array | None) -> Array:
    return array if counted is None else np.asarray(array[counted])


def _without_lone_unit(array: Array) -> Array:
    return array[:, 0] if array.shape[1:] == (1,) else array
