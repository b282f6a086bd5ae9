"""Refusing a `collate_fn` under which a score would not be the model's."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import PADDING
from cerebro.errors import ConfigError
from cerebro.models.signature import Signature
from cerebro.torch.batches import Batches
from cerebro.torch.binding import find_task
from cerebro.torch.columns.comparing import have_same_rows
from cerebro.torch.columns.padding import find_masked_wire
from cerebro.torch.estimator import Estimator
from cerebro.torch.state.generators import Generators


class CollateCheck:
    """Checks what the Estimator's `collate_fn` makes of real rows, with the model in eval mode.

    Only the *targets* need guarding: the label columns that are no features, and not constant.
    """

    def __init__(self, estimator: Estimator, signature: Signature) -> None:
        self._estimator, self._signature = estimator, signature
        self._batches = Batches(signature, estimator.collate_fn)
        labels = [name for name in signature.labels or () if name not in signature.inputs]
        columns = [signature.columns[name] for name in labels]
        self._targets = [c for c in columns if c.is_text or c.ragged or c.low != c.high]

    def check_all(self, rows: list[Array]) -> None:
        self.check_draws(rows)
        self._check_inputs(rows)
        self._check_padding(rows)

    def check_draws(self, rows: list[Array]) -> None:
        """Refuses random batches. With no targets they make the task, as masking tokens does."""
        if not self._targets:
            return
        if not have_same_rows(self._collate(rows, 0), self._collate(rows, 1), len(rows[0])):
            raise ConfigError(
                "collate_fn changes rows at random, and would do so in validation too, so the "
                "score would not be the model's. Move what is random to augment_fn, which runs "
                "only in training. If the labels are made from the features, as when tokens are "
                "masked, pass label_columns=[]."
            )

    def passes_on(self, rows: list[Array], number: int) -> bool:
        """Whether that wire's lowest and highest labels both come out unchanged."""
        with suppress(Exception):  # the function may return labels of any kind
            ends = [self._batches.with_label(rows, highest) for highest in (False, True)]
            return all(self._collate(e)[1].flatten().tolist() == e[number].tolist() for e in ends)
        return False

    def _check_inputs(self, rows: list[Array]) -> None:
        """Refuses inputs that tell a label of one value.

        A decoder is rightly fed its sequence of labels, and a `step_fn` is handed labels anyway.
        """
        wires = self._signature.wires[len(self._signature.input_wires) :]
        single = {w.columns[0] for w in wires if w.shape in ((), (1,)) and not w.lengths}
        single -= {wire.columns[0] for wire in wires if wire.dtype == "string"}
        names = [column.name for column in self._targets]
        if self._estimator.step_fn or not names or not single.issuperset(names):
            return
        low, high = (self._collate(self._batches.with_label(rows, end)) for end in (False, True))
        keeps_rows = all(_count_rows(batch[1]) in (len(rows[0]), None) for batch in (low, high))
        inputs = _without_labels(low[0]), _without_labels(high[0])
        if keeps_rows and not have_same_rows(*inputs, len(rows[0])):
            raise ConfigError(
                f"collate_fn makes the model's inputs from the labels in {listed(names)}, so the "
                "model would be shown the answer, which transform cannot give it. Make them from "
                "the features alone. If the model must see its labels, pass them in a step_fn."
            )

    def _check_padding(self, rows: list[Array]) -> None:
        """Refuses padding that one of torch's losses would count, and that Cerebro cannot mark."""
        signature, loss = self._signature, self._estimator.loss
        numbers, task = list((signature.labels or {}).values()), find_task(loss)[0]
        if task == "other" or find_masked_wire(signature) or len(numbers) != 1:
            return
        if isinstance(numbers[0], int):
            return
        column, lengths = signature.columns[next(iter(signature.labels))], rows[numbers[0][1]]
        labels = self._collate(rows)[1]
        if not isinstance(labels, torch.Tensor) or labels.ndim < 2:
            return
        is_paired = any(column.pairs_with(signature.columns[name]) for name in signature.inputs)
        has_steps = is_paired or (task == "sparse" and not labels.is_floating_point())
        is_padded = lengths.min() < lengths.max() and labels.numel() >= len(lengths) * lengths.max()
        if has_steps and is_padded and not (labels == getattr(loss, "ignore_index", PADDING)).any():
            fix = "Pad them with the loss's ignore_index, which is -100 by default"
            if task != "sparse":
                fix = "Keep the rows' order, and pad only at their ends"
            raise ConfigError(
                f'collate_fn pads the labels in "{column.name}" with a value that the loss would '
                f"count. {fix}."
            )

    def _collate(self, rows: list[Array], seed: int = 0) -> tuple[Any, Any]:
        with Generators.seeded(seed).in_use(), torch.no_grad():
            return self._batches.collate([array.copy() for array in rows])


def _count_rows(labels: Any) -> int | None:
    return len(labels) if isinstance(labels, torch.Tensor) and labels.ndim else None


def _without_labels(inputs: Any) -> Any:
    """Leaves out the keyword from which a Hugging Face model computes only its own loss."""
    if isinstance(inputs, Mapping):
        return {key: value for key, value in inputs.items() if key != "labels"}
    return inputs
