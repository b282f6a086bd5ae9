"""A trained PyTorch model's outputs for a table's rows."""

from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError
from cerebro.models.check_rows import CHECK_ROWS, CheckRows
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import evaluate
from cerebro.torch.columns.padding import padded, steps_first
from cerebro.torch.estimator import Estimator
from cerebro.torch.packing.lengths import Lengths, pick_extremes, sort_rows
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import named_outputs, to_numbers
from cerebro.training.spec import builders_settings


class TorchForward:
    """The `Forward` function of one model. It takes the rows by length, and restores their order.

    Attributes:
        more_wires: What it needs after the input wires: the rows' lengths, if it has an output for
            each step. A row may end in a true 0.
    """

    def __init__(self, estimator: Estimator, signature: Signature) -> None:
        self._estimator, self._signature = estimator, signature
        self._batches = Batches(signature, estimator.collate_fn)
        self._may_use_labels = bool(estimator.collate_fn and signature.labels)
        self._lengths = Lengths(estimator, signature)
        self._steps_of = signature.outputs[0].steps_of if len(signature.outputs) == 1 else None
        self.more_wires: tuple[Wire, ...] = ()
        if self._steps_of and self._lengths.can_trim:
            self.more_wires = (Wire((self._steps_of,), (), "int64", lengths=True),)

    def __call__(self, arrays: list[Array], batch_rows: int) -> list[Array]:
        if self._estimator.collate_fn or self._signature.items:  # a row may become a large tensor
            batch_rows = self._estimator.batch_size
        if self._may_use_labels:
            self._refuse_use_of_labels([array[:CHECK_ROWS] for array in arrays])
            self._may_use_labels = False
        ends = np.ones(len(arrays[0]), "int64")
        if self.more_wires:
            *arrays, ends = arrays
            ends = np.where(ends > 0, ends, self._lengths.width)  # a null row gets all steps
        parts = []
        with builders_settings(self._estimator):
            order, trims = self._arrange(arrays, batch_rows)
            for start in range(0, len(order), batch_rows):
                chosen = order[start : start + batch_rows]
                rows = [array[chosen] for array in arrays]
                if trims:
                    parts.append(self._run_trimmed(rows, int(ends[chosen].max())))
                else:
                    parts += self._run_in_order(rows)
        if self._steps_of:
            longest = max(steps.shape[1] for (steps,) in parts)
            parts = [[_pad_steps(steps, longest)] for (steps,) in parts]
        if len({tuple(output.shape[1:] for output in part) for part in parts}) > 1:
            raise ConfigError(
                "The model's outputs differ in shape from one batch to another, so transform "
                "cannot tell which steps are a row's own. Have collate_fn pad all to one length."
            )
        outputs = [np.concatenate(each) for each in zip(*parts, strict=True)]
        return (
            [each[order.argsort()] for each in outputs] if (np.diff(order) < 0).any() else outputs
        )

    def run(self, rows: list[Array], seed: int | None = None) -> list[Array]:
        """Computes the outputs for one batch, in whatever order a `collate_fn` gives its rows."""
        generators = nullcontext() if seed is None else Generators.seeded(seed).in_use()
        with generators, builders_settings(self._estimator):
            return self._compute(rows, self._batches.inputs(rows))

    def _arrange(self, arrays: list[Array], batch_rows: int) -> tuple[Array, bool]:
        """Gives the order in which to take the rows, and whether to trim their batches."""
        rows, can_trim = np.arange(len(arrays[0])), self._lengths.can_trim
        is_worth_a_check = len(rows) > self._estimator.batch_size
        lengths = self._lengths.measure(arrays) if is_worth_a_check else None
        if lengths is None:
            return rows, False
        order = sort_rows(lengths, batch_rows)
        may_gain = order is not None or (can_trim and lengths.max() < self._lengths.width)
        if may_gain and self._lengths.is_padding_harmless(pick_extremes(arrays, rows, lengths)):
            return rows if order is None else order, can_trim
        return rows, False

    def _run_trimmed(self, rows: list[Array], least: int) -> list[Array]:
        """Computes a batch with the least padding, and pads an output of steps again."""
        trimmed = self._lengths.trim(rows, least)
        outputs = self._compute(trimmed, self._batches.inputs(trimmed))
        if not self._steps_of:
            return outputs
        wires = self._signature.input_wires
        width = next(
            a.shape[1] for a, w in zip(rows, wires, strict=True) if self._steps_of in w.columns
        )
        return [_pad_steps(outputs[0], width)]

    def _run_in_order(self, rows: list[Array]) -> list[list[Array]]:
        """Computes a batch whole, or row by row unless a `collate_fn` is seen to keep its order."""
        inputs, count = self._batches.inputs(rows), len(rows[0])
        if not self._estimator.collate_fn or count == 1 or self._batches.keeps_order(rows, inputs):
            return [self._compute(rows, inputs)]
        singles = ([array[n : n + 1] for array in rows] for n in range(count))
        return [self._compute(row, self._batches.inputs(row)) for row in singles]

    def _compute(self, rows: list[Array], inputs: Any) -> list[Array]:
        estimator, signature = self._estimator, self._signature
        tensors = steps_first(signature, [*named_outputs(evaluate(estimator, inputs)).values()])
        if not signature.outputs:
            return list(map(to_numbers, tensors))
        output = signature.outputs[0]
        if estimator.collate_fn and output.steps_of:  # batches differ in length
            tensors = [padded(tensors[0], 1, self._count_steps(rows, output.steps_of), 0)]
        outputs = list(map(to_numbers, tensors))
        if len(rows[0]) == 1 and [each.shape for each in outputs] == [output.shape]:
            return [outputs[0][None]]  # a model that ends in squeeze() has lost the axis
        return outputs

    def _count_steps(self, rows: list[Array], column: str) -> int:
        """Counts the steps that a ragged column is padded to. Records are not padded."""
        place = self._signature.inputs[column]
        return 0 if isinstance(place, int) else int(rows[place[0]].shape[1])

    def _refuse_use_of_labels(self, rows: list[Array]) -> None:
        """Refuses a model whose outputs change with the stand-ins that its labels get."""
        agree = True
        with suppress(Exception):  # the function need not take other labels than zeros
            low, high = (self.run(self._batches.with_label(rows, end), 0) for end in (False, True))
            agree = CheckRows([], low).agree(high, 1e-6)
        if not agree:
            raise ConfigError(
                "collate_fn makes the model's inputs from the labels in "
                f"{listed(self._signature.labels)}, so the model cannot predict from features "
                "alone. Use evaluate for its scores, or call the module that .torch() gives."
            )


def _pad_steps(outputs: Array, steps: int) -> Array:
    more = [(0, 0)] * outputs.ndim
    more[1] = 0, max(0, steps - outputs.shape[1])
    return np.pad(outputs, more)
