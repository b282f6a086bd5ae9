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
from cerebro.torch.stored.model import as_text, load
from cerebro.torch.stored.tracing import write_archive
from cerebro.torch.tensors import call, named_outputs, on_cpu, to_numbers


def write_network(artifact: ModelArtifact, path: Path) -> None:
    """Traces the network on its check rows, and checks the archive on one of those."""
    signature, estimators = artifact.card.signature, [*map(load, artifact.members)]
    if not artifact.check_rows:
        raise ConfigError("The model takes no batch of features alone, so it cannot be traced.")
    check = CheckRows.loads(artifact.check_rows)
    rows, batches = as_text(check.inputs, signature), Batches(signature, estimators[0].collate_fn)
    many = on_cpu(batches.inputs([np.concatenate([each, each]) for each in rows]))
    models = [estimator.model.cpu() for estimator in estimators]
    model = Average(models) if artifact.other_folds else models[0]
    args, kwargs = ((), many) if isinstance(many, dict) else ((many,), {})
    tensors = [leaf for leaf in internals.flatten(many)[0] if isinstance(leaf, torch.Tensor)]
    open_axes = {tensor: list(range(tensor.ndim)) for tensor in tensors}
    loaded = write_archive(model, args, kwargs, open_axes, path)

    def outputs(module: Any) -> list[Any]:
        one = on_cpu(batches.inputs([each[:1].copy() for each in rows]))
        return [to_numbers(each).ravel() for each in named_outputs(call(module, one)).values()]

    if check.outputs and not CheckRows([], outputs(model)).agree(outputs(loaded)):
        raise ConfigError("Traced with torch.export, the model gives other outputs.")
