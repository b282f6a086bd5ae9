"""Keeping the padding of ragged labels out of a PyTorch model's loss, metrics and predictions.

The padding marks itself, with -100 or NaN, so it passes through an `augment_fn` with the labels.
"""

from typing import Any

import torch

from cerebro.data.tensors.wiring import PADDING, Wire
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature
from cerebro.torch.tensors import derive, get_host_copy, pick


class Padding:
    """The padding in the labels of a model with one output. It is false if they have none.

    Attributes:
        own: What the user's `collate_fn` pads with, if the user's loss or step is to get that.
    """

    def __init__(self, signature: Signature) -> None:
        self._wire = find_masked_wire(signature)
        self._output = signature.outputs[0] if self._wire else None
        self.own = self._output.own_padding if self._output else None

    def __bool__(self) -> bool:
        return self._wire is not None

    def counted(self, labels: Any) -> Any:
        """Marks the steps that are not padding."""
        assert self._output
        marks = _find_marks(labels)
        if labels.is_floating_point() and self._output.classifies:  # a function may have cast it
            marks |= labels == PADDING
        axes = (self._output.padded_axes or 1) + 1
        return ~(marks.flatten(axes).any(-1) if marks.ndim > axes else marks)

    def as_collated(self, labels: Any) -> Any:
        """The labels with their `own` padding, if they have one."""
        return labels if self.own is None else _fill(labels, ~self.counted(labels), self.own)

    def removed(self, outputs: Any, labels: Any) -> tuple[Any, Any]:
        """A batch's outputs and labels, with a row for each step that counts."""
        if not self._output or outputs is None:
            return outputs, labels
        counted = self.counted(get_host_copy(labels))
        kept = derive(lambda each: pick(each, counted), labels)
        return pick(self._steps_first(outputs), counted), kept

    def beyond_rows(self, outputs: Any, labels: Any) -> Any:
        """Picks the outputs for the steps that follow each row's last label."""
        counted = self.counted(labels)
        counted = counted.flatten(2).any(-1) if counted.ndim > 2 else counted
        return self._steps_first(outputs)[counted.flip(1).cumsum(1).flip(1) == 0]

    def by_step(self, weights: Any, labels: Any) -> Any:
        """A weight for each step of the labels, from one for each row or for each step."""
        counted = self.counted(labels)
        weights = weights[:, None] if weights.ndim == 1 else weights[:, : labels.shape[1]]
        return weights.reshape(weights.shape + (1,) * (counted.ndim - weights.ndim)) * counted

    def widened(self, outputs: Any, labels: Any) -> tuple[Any, Any]:
        """Padded to the longest row's length, since a `collate_fn` pads only to its batch's."""
        if not (self._wire and self._output) or outputs is None:
            return outputs, labels
        length, axis = self._wire.shape[0], -1 if self._output.steps_last else 1
        padding = torch.nan if labels.is_floating_point() else PADDING
        return padded(outputs, axis, length, 0), padded(labels, 1, length, padding)

    def _steps_first(self, outputs: Any) -> Any:
        return outputs.movedim(-1, 1) if self._output and self._output.steps_last else outputs


def find_masked_wire(signature: Signature) -> Wire | None:
    """The wire of labels, if the model has one output, and their padding must not count."""
    if len(signature.outputs) != 1 or not signature.outputs[0].padded_axes:
        return None
    return next((wire for wire in signature.wires if wire.masked), None)


def find_padding(labels: Any, lengths: Any) -> Any:
    """Picks the values beyond rows of these lengths, if they are all one; else returns None."""
    if not isinstance(labels, torch.Tensor) or labels.ndim < 2 or len(labels) != len(lengths):
        return None
    values = labels.cpu()[torch.arange(labels.shape[1]) >= lengths[:, None]].flatten()
    is_uniform = values.isnan().all() or (values == values[:1]).all()
    return values if is_uniform and labels.shape[1] >= lengths.max() else None


def mark_padding(labels: Any, given: Any, lengths: Any) -> Any:
    """Replaces the padding of a `collate_fn`'s labels with -100, or among floats with NaN.

    A batch that is not simply padded at its rows' ends must have those marks already.
    `given` are the labels of the rows as they were read, which have these `lengths`.
    """
    labels = labels if labels.is_floating_point() else labels.long()
    ends = labels[:, -1:], given[:, : lengths.max()][:, -1:]
    marked, due = (int(_find_marks(end).flatten(1).any(1).sum()) for end in ends)
    if marked >= max(1, due):
        return labels
    if find_padding(labels, lengths) is None:
        raise ConfigError(
            "collate_fn does more to some ragged labels than pad them at their ends, so Cerebro "
            "cannot tell which are padding. Pad them with -100, or floats with NaN."
        )
    beyond = torch.arange(labels.shape[1]) >= lengths[:, None]
    return _fill(labels, beyond, torch.nan if labels.is_floating_point() else PADDING)


def _find_marks(labels: Any) -> Any:
    return labels.isnan() if labels.is_floating_point() else labels == PADDING


def _fill(labels: Any, steps: Any, value: float) -> Any:
    """The labels, with this value in each of the marked steps."""
    steps = steps.reshape(steps.shape + (1,) * (labels.ndim - steps.ndim))
    return labels.masked_fill(steps.to(labels.device), value)


def steps_first(signature: Signature, outputs: list[Any]) -> list[Any]:
    """A model's outputs, with their axes as in the signature."""
    if len(signature.outputs) == 1 and signature.outputs[0].steps_last:
        return [outputs[0].movedim(-1, 1)]
    return outputs


def padded(values: Any, axis: int, length: int, padding: float) -> Any:
    shape = list(values.shape)
    shape[axis] = max(0, length - shape[axis])
    return torch.cat([values, values.new_full(shape, padding)], axis)
