"""The lengths of rows, and whether a model's outputs depend on how far they are padded."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from cerebro.data.loading.indexed import holds_items, measure_items
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import PADDING
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import evaluate
from cerebro.torch.columns.padding import steps_first
from cerebro.torch.columns.tokens import are_tokens
from cerebro.torch.estimator import Estimator
from cerebro.torch.internals import flatten
from cerebro.torch.memory import is_overflow
from cerebro.torch.state.generators import Generators
from cerebro.torch.state.untouched import leaving_no_trace
from cerebro.torch.tensors import HALF, named_outputs

_LEAST_SHARE = 0.1  # of all steps, that sorting must spare to repay its check


class Lengths:
    """Measures, sorts and trims the arrays of one model's wires, or of its input wires alone.

    Attributes:
        can_trim: Whether the model gets ragged columns as the table's view has padded them.
        width: The length of a row that has no padding in any of those.
    """

    def __init__(self, estimator: Estimator, signature: Signature) -> None:
        self._estimator, self._signature = estimator, signature
        self._batches = Batches(signature, estimator.collate_fn)
        self._has_steps = len(signature.outputs) == 1 and bool(signature.outputs[0].steps_of)
        self._alike: dict[int, list[int]] = defaultdict(list)  # wires' numbers, by their width
        for number, wire in enumerate(() if estimator.collate_fn else signature.wires):
            is_input = number < len(signature.input_wires)
            is_open = wire.stretches if is_input else wire.masked and self._has_steps
            if is_open and 0 in signature.columns[wire.columns[0]].ragged:
                self._alike[wire.shape[0]].append(number)
        self.can_trim, self.width = bool(self._alike), sum(self._alike)

    def measure(self, arrays: list[Array], must_know: bool = False) -> Array | None:
        """Measure each row's steps, tokens or characters. Return None if no padding follows them.

        A data set that loads its items is read only if the caller `must_know`.
        """
        if not (self.can_trim or self._estimator.collate_fn):
            return None
        if holds_items(arrays):
            with Generators.seeded(0).in_use():
                return measure_items(arrays, must_know)
        found = [_find_ends(self._signature, arrays, each) for each in self._alike.values()]
        for wire, array in zip(self._signature.wires, arrays, strict=False):
            if wire.lengths:
                found.append(array)
            elif wire.dtype == "string" and array.ndim == 1 and not wire.image:
                found.append(np.fromiter(map(_measure_text, array), "int64", len(array)))
        return np.sum(found, axis=0) if found else None

    def trim(self, arrays: list[Array], least: int = 1) -> list[Array]:
        """Cut the padding that lies beyond the longest of these rows, and beyond `least` steps."""
        trimmed = list(arrays)
        for numbers in self._alike.values():
            longest = max(least, int(_find_ends(self._signature, arrays, numbers).max()))
            for number in (n for n in numbers if n < len(arrays)):
                trimmed[number] = np.ascontiguousarray(arrays[number][:, :longest])
        return trimmed

    def is_padding_harmless(self, pair: list[Array], is_scored: bool = False) -> bool:
        """Whether a short row has less padding without a long one, and yet the same outputs.

        The same means far closer than those of the two rows are. Outputs that are only to be
        `scored` may have more steps for more padding, if the labels there are -100.
        """
        alone = self.trim([array[[0, 0]] for array in pair])
        try:
            with leaving_no_trace(self._estimator):
                given = [self._batches.inputs(each) for each in (pair, alone)]
                if _list_shapes(given[0]) == _list_shapes(given[1]):
                    return False
                outputs = [self._predict(each) for each in given]
                steps = self._count_labelled_steps(pair) if is_scored else None
            pairs = list(zip(*outputs, strict=True))
            return bool(pairs) and all(self._agree(one, other, steps) for one, other in pairs)
        except Exception as error:  # as from a model that takes only one length
            if is_overflow(error):
                raise
            return False

    def collating_draws(self, arrays: list[Array]) -> bool:
        """Whether the `collate_fn` draws random numbers, which other batches would change."""
        with leaving_no_trace(self._estimator):
            before = Generators.current()
            self._batches.collate([array.copy() for array in arrays])
            return not before.are_current()

    def _predict(self, inputs: Any) -> list[Any]:
        outputs = named_outputs(evaluate(self._estimator, inputs))
        return steps_first(self._signature, list(outputs.values()))

    def _count_labelled_steps(self, pair: list[Array]) -> int | None:
        """Count the first row's steps up to its last label, if its labels are tokens."""
        inputs, labels, _ = self._batches([array.copy() for array in pair])
        if labels is None and isinstance(inputs, Mapping):
            labels = inputs.get("labels", ())
        if not are_tokens(labels):
            return None
        return int(((labels[0] != PADDING).flip(0).cumsum(0) > 0).sum())

    def _agree(self, padded: Any, alone: Any, labelled: int | None) -> bool:
        if self._has_steps or (labelled is not None and labelled <= alone.shape[1]):
            padded = padded[:, : alone.shape[1]]
        if padded.shape != alone.shape or len(padded) != 2:
            return False
        types = {each.dtype for each in self._estimator.model.parameters()}
        is_half = self._estimator.precision != "32" or not types.isdisjoint(HALF.values())
        error, spread = ((padded[0].float() - x).abs().max() for x in (alone[0], padded[1]))
        return bool(error < spread * (0.05 if is_half else 1e-3))


def pick_extremes(arrays: list[Array], rows: Array, lengths: Array) -> list[Array]:
    """Copy the shortest of these rows, and then the longest. `lengths` are those of all rows."""
    pair = rows[lengths[rows].argsort(kind="stable")[[0, -1]]]
    return [array[pair] for array in arrays]


def count_steps(lengths: Array, batch_size: int) -> int:
    """Count the steps of these rows' batches, each padded to its longest."""
    starts = np.arange(0, len(lengths), batch_size)
    return int(np.maximum.reduceat(lengths, starts) @ np.diff(starts, append=len(lengths)))


def sort_rows(lengths: Array, batch_size: int) -> Array | None:
    """Order rows from the longest down, unless that spares their batches little padding."""
    order = np.argsort(-lengths, kind="stable")
    before, after = (count_steps(each, batch_size) for each in (lengths, lengths[order]))
    return order if after < before * (1 - _LEAST_SHARE) else None


def _find_ends(signature: Signature, arrays: list[Array], numbers: Sequence[int]) -> Array:
    """Find where each row ends in these wires: after its last step that is not padding."""
    ends = np.zeros(len(arrays[0]), "int64")
    for number in (n for n in numbers if n < len(arrays)):
        values, is_masked = arrays[number], signature.wires[number].masked
        used = (values != PADDING) & (values == values) if is_masked else values != 0
        used = used.reshape(*values.shape[:2], -1).any(2)
        ends = np.maximum(ends, (used.shape[1] - used[:, ::-1].argmax(1)) * used.any(1))
    return ends


def _measure_text(cell: Any) -> int:
    """The size of a file's bytes says nothing of its tensor's."""
    return len(cell) if isinstance(cell, str) else 0


def _list_shapes(inputs: Any) -> list[Any]:
    return [leaf.shape for leaf in flatten(inputs)[0] if isinstance(leaf, torch.Tensor)]
