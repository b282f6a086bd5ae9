"""`Evaluator`: a model with its loss and metrics, as each framework implements it."""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.training.evaluation.predicted import Predicted


class RowTerms(NamedTuple):
    """A value that is the sum of some rows' `terms` over that of their `divisors`.

    With no divisors, it is the mean of the terms.
    """

    terms: Array
    divisors: Array | None = None

    def measure(self, rows: Array) -> float:
        total = float(self.terms.take(rows).sum(dtype="float64"))
        if self.divisors is None:
            return total / len(rows)
        divisor = float(self.divisors.take(rows).sum(dtype="float64"))
        return total / divisor if divisor else math.nan


class Evaluator(ABC):
    """Predicts rows once, and can then measure any selection of them."""

    measures_loss = True
    """False if all of its loss is `other_loss`, which no selection changes."""

    has_row_losses = False
    """Whether `other_loss` is known to be a mean of what each row would get alone."""

    @abstractmethod
    def predict(self, arrays: list[Array]) -> Predicted:
        """From an array for each wire, with at least one row. It may take them in batches."""

    @abstractmethod
    def measure(self, predicted: Predicted) -> dict[str, float]:
        """The loss, and each metric that is one number, under the names that validation gives."""

    def split_by_row(self, predicted: Predicted) -> dict[str, RowTerms]:
        """Gives those values of `measure` that are known to be means over rows, as their terms."""
        return {}

    def tally(self, predicted: Predicted) -> dict[str, Array]:
        """Gives the sums behind the loss and behind each metric that has some, as flat float64."""
        return {}

    def measure_tally(self, tally: dict[str, Array]) -> dict[str, float]:
        """Works out those values of `measure` whose sums are given, which may be of many parts."""
        return {}

    def lend_model(self) -> AbstractContextManager[Any]:
        """Gives the library's own model for a block, set to predict, with the same random draws."""
        raise ConfigError("This framework cannot give its model to a Scorer's predict.")
