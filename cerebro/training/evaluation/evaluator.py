"""`Evaluator`: a model with its loss and metrics, as each framework implements it."""

from abc import ABC, abstractmethod

from cerebro.data.tensors.decoding import Array
from cerebro.training.evaluation.predicted import Predicted


class Evaluator(ABC):
    """Predicts rows once, and can then measure any selection of them."""

    measures_loss = True
    """False if all of its loss is `other_loss`, which no selection changes."""

    @abstractmethod
    def predict(self, arrays: list[Array]) -> Predicted:
        """From an array for each wire, with at least one row. It may take them in batches."""

    @abstractmethod
    def measure(self, predicted: Predicted) -> dict[str, float]:
        """The loss, and each metric that is one number, under the names that validation gives."""
