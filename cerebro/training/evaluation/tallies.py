"""Measuring a language model on any selection of rows, without holding their logits."""

import math
import warnings

import numpy as np

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.models.logits import count_logits, require_few_logits
from cerebro.models.signature import Signature
from cerebro.training.evaluation.evaluator import Evaluator
from cerebro.training.evaluation.predicted import Predicted, mapped

_MOST_SUMS = 64  # of one value, for each row


class RowTallies:
    """What each row adds to the sums from which the loss and the metrics are worked out.

    Of a metric with many sums, such as one for each word, only the totals are kept. It then has
    a value for all rows, and NaN for any other selection.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self.rows = evaluator, 0
        self._by_row: dict[str, list[Array]] = {}
        self._stacked: dict[str, Array] = {}
        self._totals: dict[str, Array] = {}

    def add(self, row: Predicted) -> None:
        tally = self._evaluator.tally(row)
        if not self.rows:
            measured = self._evaluator.measure_tally(tally)
            if lacking := self._evaluator.measure(row).keys() - measured.keys():
                warnings.warn(
                    f"{listed(sorted(lacking))} cannot be added up over rows, and is left out: it "
                    "would need a whole vocabulary's logits for all of them.",
                    stacklevel=1,
                )
        for name, sums in tally.items():
            self._totals[name] = self._totals.get(name, 0) + sums
            if len(sums) <= _MOST_SUMS:
                self._by_row.setdefault(name, []).append(sums)
        self.rows += 1

    def measure(self, rows: Array) -> dict[str, float]:
        if np.array_equal(rows, np.arange(self.rows)):
            return self._evaluator.measure_tally(self._totals)
        self._stacked = self._stacked or {k: np.stack(v) for k, v in self._by_row.items()}
        sums = {name: each.take(rows, 0).sum(axis=0) for name, each in self._stacked.items()}
        return dict.fromkeys(self._totals, math.nan) | self._evaluator.measure_tally(sums)


def count_row_logits(signature: Signature, evaluator: Evaluator, arrays: list[Array]) -> int:
    """Counts the logits of a vocabulary that the evaluator gives for the first row."""
    if signature.outputs and not count_logits(signature):
        return 0
    outputs: list[Array] = []
    mapped(outputs.append, evaluator.predict([array[:1] for array in arrays]).outputs)
    return count_logits(signature, [each.shape[1:] for each in outputs])


def require_room_for_scorer(logits: int, rows: int) -> None:
    """Refuses a Scorer that gets the model's outputs, if each row has so many logits."""
    fix = (
        "Give it a predict that returns what the score needs of each row, such as generated text: "
        "Scorer(fn, mode, predict=lambda model, rows: ...)"
    )
    require_few_logits("The Scorer", logits, rows, fix)
