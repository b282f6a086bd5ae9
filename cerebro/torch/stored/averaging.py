"""One module that averages the outputs of a model's members."""

from collections.abc import Sequence
from typing import Any

import torch

from cerebro.models.artifact import average_outputs
from cerebro.models.fills import find_differing_fills
from cerebro.models.signature import Signature
from cerebro.torch.tensors import get_logits
from cerebro.training.evaluation.predicted import mapped


class Average(torch.nn.Module):  # type: ignore[misc]
    """Averages the outputs of its `folds`, by weight. Where fills differ, each fills NaN itself."""

    def __init__(
        self, folds: Sequence[Any], signatures: Sequence[Signature], weights: Sequence[float]
    ) -> None:
        super().__init__()
        self.folds = torch.nn.ModuleList(folds)
        self._weights = weights
        self._keys = signatures[0].inputs if isinstance(signatures[0].inputs, dict) else {}
        self._fills: list[dict[int, Any]] = [{} for _ in folds]
        if not signatures[0].is_by_column:  # a collate_fn's tensors are not the columns'
            self._fills = mapped(torch.tensor, find_differing_fills(signatures))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        outputs = []
        for model, fills in zip(self.folds, self._fills, strict=True):
            args = [_fill(each, fills.get(number)) for number, each in enumerate(inputs)]
            kwargs = {k: _fill(each, fills.get(self._keys.get(k, -1))) for k, each in named.items()}
            outputs.append(get_logits(model(*args, **kwargs)))
        return mapped(lambda *each: average_outputs(each, self._weights), *outputs)


def _fill(values: Any, fills: Any) -> Any:
    return values if fills is None else torch.where(values.isnan(), fills.to(values), values)
