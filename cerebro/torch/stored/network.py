"""The network alone as a `torch.export` archive, which takes what the trained module takes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.check_rows import CheckRows
from cerebro.torch import internals
from cerebro.torch.batches import Batches
from cerebro.torch.stored.averaging import Average
from cerebro.torch.stored.model import check_rows_of, load, tolerance_of
from cerebro.torch.stored.tracing import write_archive
from cerebro.torch.tensors import autocasting, call, named_outputs, on_cpu, to_numbers
from cerebro.training.export.interface import DESCRIPTION_FILE
from cerebro.training.export.network import describe_network


def write_network(artifact: ModelArtifact, path: Path) -> None:
    """Traces the network on its check rows, and checks the archive on one of those."""
    check, estimators = check_rows_of(artifact), [*map(load, artifact.members)]
    if not check.inputs:
        raise ConfigError("The model takes no batch of features alone, so it cannot be traced.")
    signatures = [member.card.signature for member in artifact.members]
    batches = Batches(signatures[0], estimators[0].collate_fn)
    tolerance = tolerance_of(estimators[0], artifact)
    many = on_cpu(batches.inputs([np.concatenate([each, each]) for each in check.inputs]))
    models = [estimator.model.cpu() for estimator in estimators]
    model = Average(models, signatures) if artifact.other_folds else models[0]
    model = _InPrecision(model, estimators[0].precision)
    args, kwargs = ((), many) if isinstance(many, dict) else ((many,), {})
    tensors = [leaf for leaf in internals.flatten(many)[0] if isinstance(leaf, torch.Tensor)]
    open_axes = {tensor: list(range(tensor.ndim)) for tensor in tensors}
    extra_files = {DESCRIPTION_FILE: describe_network(signatures)}
    loaded = write_archive(model, args, kwargs, open_axes, path, extra_files)

    def outputs(module: Any) -> list[Any]:
        one = on_cpu(batches.inputs([each[:1].copy() for each in check.inputs]))
        return [to_numbers(each).ravel() for each in named_outputs(call(module, one)).values()]

    if check.outputs and not CheckRows([], outputs(model)).agree(outputs(loaded), tolerance):
        raise ConfigError("Traced with torch.export, the model gives other outputs.")


class _InPrecision(torch.nn.Module):  # type: ignore[misc]
    """Calls a module as `transform` does."""

    def __init__(self, module: Any, precision: str) -> None:
        super().__init__()
        self.module, self._precision = module, precision

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with autocasting(self.module, self._precision, (args, kwargs)):
            return self.module(*args, **kwargs)
