"""Turning an array for each wire into what a model and its loss take."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cerebro.data.loading.indexed import holds_items, read_items
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.records import read_record, vary_outline
from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature, fill
from cerebro.torch.columns.comparing import is_reordered, keeps_order, moves_rows, rotate
from cerebro.torch.columns.padding import find_masked_wire, mark_padding
from cerebro.torch.items.collating import collate_items, split_batch
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import on_device


class Batches:
    """Makes a batch's inputs, labels and sample weights, on the device."""

    def __init__(self, signature: Signature, collate_fn: Callable[[Any], Any] | None) -> None:
        self._signature, self.wires = signature, signature.wires
        self._collate_fn = collate_fn
        self._is_masked = find_masked_wire(signature) is not None

    def __call__(self, arrays: list[Array]) -> tuple[Any, Any, Any]:
        inputs, labels, weights = on_device(self.on_host(arrays))
        return inputs, labels, weights

    def on_host(self, arrays: list[Array]) -> tuple[Any, Any, Any]:
        """Makes the batch, whose tensors are views of `arrays` that the user's code may write to.

        Weights do not pass through a `collate_fn`, so it is refused in any batch that it reorders.
        """
        signature, rows = self._signature, len(arrays[0])
        weights = None if signature.weights is None else torch.from_numpy(arrays[signature.weights])
        if self._collate_fn is None and not signature.items:
            tensors = _wrap(arrays)
            return fill(signature.inputs, tensors), fill(signature.labels, tensors), weights
        rotated = None
        if weights is not None and (weights != weights[0]).any():
            with Generators.seeded(0).in_use():  # which leaves the trial's draws as they are
                rotated = self.collate([array[rotate(rows)] for array in arrays])
        inputs, labels = self.collate(arrays)
        if rotated and moves_rows((inputs, labels), rotated, rows):
            raise ConfigError(
                "collate_fn sorts a batch's rows, or shuffles them, so each would get the sample "
                "weight of another. Keep their order: pack_padded_sequence takes unsorted rows "
                "with enforce_sorted=False."
            )
        if self._is_masked:
            ((given, lengths),) = fill(signature.labels, _wrap(arrays)).values()
            labels = mark_padding(labels, given, lengths)
        return inputs, labels, weights

    def collate(self, arrays: list[Array]) -> tuple[Any, Any]:
        """Calls the `collate_fn`, and returns its inputs and labels as they are."""
        if form := self._signature.items:
            return split_batch(collate_items(read_items(arrays), self._collate_fn, form), form)
        assert self._collate_fn
        features, labels = self._signature.inputs, self._signature.labels or {}
        wires = features | labels | features  # a label that is a feature too is there to predict
        columns = {name: _column(values) for name, values in fill(wires, _wrap(arrays)).items()}
        for key, number in wires.items():
            wire = self.wires[number if isinstance(number, int) else number[0]]
            if outline := self._signature.columns[wire.columns[0]].outline:  # it holds records
                columns[key] = [read_record(text or outline) for text in columns[key]]
        batch = self._collate_fn(columns)
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ConfigError(
                f"collate_fn must return (inputs, labels); got {type(batch).__name__}."
            )
        return batch[0], batch[1]

    def inputs(self, arrays: list[Array]) -> Any:
        """Makes the model's inputs to predict with, from the input wires or from all.

        A `collate_fn` gets zeros for labels that are not given, and the same draws at every call.
        """
        arrays = [array.copy() for array in arrays]
        if holds_items(arrays):
            with Generators.seeded(0).in_use():
                return on_device(self.collate(arrays)[0])
        if self._collate_fn is None or self._signature.items:  # whose check rows are collated
            return on_device(fill(self._signature.inputs, _wrap(arrays)))
        blanks = [make_blanks(w, len(arrays[0])) for w in self._signature.wires[len(arrays) :]]
        with Generators.seeded(0).in_use():
            return on_device(self.collate([*arrays, *blanks])[0])

    def keeps_order(self, arrays: list[Array], inputs: Any) -> bool:
        """Whether these `inputs`, which the `collate_fn` made of `arrays`, are row for row."""
        rows = len(arrays[0])
        return keeps_order(inputs, self.inputs([array[rotate(rows)] for array in arrays]), rows)

    def with_label(self, arrays: list[Array], highest: bool) -> list[Array]:
        """Gives all rows the lowest value that each label column has, or the highest."""
        signature, rows = self._signature, len(arrays[0])
        found = [array.copy() for array in arrays[: len(signature.input_wires)]]
        for wire in signature.wires[len(found) :]:
            column = signature.columns[wire.columns[0]]
            low, high = (0, len(wire.classes) - 1) if wire.classes else (column.low, column.high)
            if wire.lengths:
                low, high = 1, column.shape[0]
            found.append(make_blanks(wire, rows))
            if column.outline and highest:
                found[-1].fill(vary_outline(column.outline))
            elif wire.dtype == "string":
                found[-1].fill("a" if highest else "")
            else:
                found[-1].fill(high if highest else low)
        return found


def augment(function: Callable[[Any, Any], Any], inputs: Any, labels: Any, weights: Any) -> Any:
    """Calls an `augment_fn`, which must leave weighted rows where they are."""
    if weights is None or not isinstance(labels, torch.Tensor):
        return function(inputs, labels)
    before = labels.clone()
    inputs, labels = function(inputs, labels)
    if is_reordered(before, labels):
        raise ConfigError(
            "augment_fn changes the order of a batch's rows, so each would get the sample weight "
            "of another. Keep their order."
        )
    return inputs, labels


def make_blanks(wire: Wire, rows: int) -> Array:
    """Makes zeros or empty texts, to stand in for a wire that the rows lack."""
    if wire.dtype == "string":
        return np.full((rows, *wire.shape), "", object)
    return np.zeros((rows, *wire.shape), wire.dtype)


def _wrap(arrays: list[Array]) -> list[Any]:
    """Makes a tensor of each array of numbers, with no copy."""
    return [array if array.dtype == object else torch.from_numpy(array) for array in arrays]


def _column(values: Any) -> Any:
    """A tensor of numbers, a list of texts, or for ragged rows a list of either."""
    if isinstance(values, tuple):
        rows, lengths = values
        return [_column(row[:length]) for row, length in zip(rows, lengths.tolist(), strict=True)]
    return values.tolist() if isinstance(values, np.ndarray) else values
