"""One module that averages the outputs of a trial's folds."""

from collections.abc import Sequence
from typing import Any

import torch

from cerebro.torch.tensors import logits_of
from cerebro.training.evaluation.predicted import mapped


class Average(torch.nn.Module):  # type: ignore[misc]
    """Averages the outputs of a trial's `folds`."""

    def __init__(self, folds: Sequence[Any]) -> None:
        super().__init__()
        self.folds = torch.nn.ModuleList(folds)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        outputs = [logits_of(model(*inputs, **named)) for model in self.folds]
        return mapped(lambda *each: torch.stack(each).mean(0), *outputs)
