"""A trained PyTorch model's outputs for a table's rows."""

from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.models.check_rows import CHECK_ROWS, CheckRows
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import evaluate
from cerebro.torch.columns.padding import padded, steps_first
from cerebro.torch.estimator import Estimator
from cerebro.torch.state.generators import Generators
from cerebro.torch.tensors import named_outputs, to_numbers
from cerebro.training.spec import builders_settings


class TorchForward:
    """The `Forward` function of one model."""

    def __init__(self, estimator: Estimator, signature: Signature) -> None:
        self._estimator, self._signature = estimator, signature
        self._batches = Batches(signature, estimator.collate_fn)
        self._may_use_labels = bool(estimator.collate_fn and signature.labels)

    def __call__(self, arrays: list[Array], batch_rows: int) -> list[Array]:
        if self._estimator.collate_fn or self._signature.items:  # a row may become a large tensor
            batch_rows = self._estimator.batch_size
        if self._may_use_labels:
            self._refuse_use_of_labels([array[:CHECK_ROWS] for array in arrays])
            self._may_use_labels = False
        parts = []
        with builders_settings(self._estimator):
            for start in range(0, len(arrays[0]), batch_rows):
                parts += self._run_in_order([a[start : start + batch_rows] for a in arrays])
        if len({tuple(output.shape[1:] for output in part) for part in parts}) > 1:
            raise ConfigError(
                "The model's outputs differ in shape from one batch to another, so transform "
                "cannot tell which steps are a row's own. Have collate_fn pad all to one length."
            )
        return [np.concatenate(each) for each in zip(*parts, strict=True)]

    def run(self, rows: list[Array], seed: int | None = None) -> list[Array]:
        """Computes the outputs for one batch, in whatever order a `collate_fn` gives its rows."""
        generators = nullcontext() if seed is None else Generators.seeded(seed).in_use()
        with generators, builders_settings(self._estimator):
            return self._compute(rows, self._batches.inputs(rows))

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
            longest = rows[signature.inputs[output.steps_of][0]].shape[1]
            tensors = [padded(tensors[0], 1, longest, 0)]
        outputs = list(map(to_numbers, tensors))
        if len(rows[0]) == 1 and [each.shape for each in outputs] == [output.shape]:
            return [outputs[0][None]]  # a model that ends in squeeze() has lost the axis
        return outputs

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
