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
from cerebro.torch.stored.model import LoadedTorch
from cerebro.torch.stored.tracing import write_archive
from cerebro.torch.tensors import autocasting, call, named_outputs, on_cpu, to_numbers
from cerebro.training.export.interface import DESCRIPTION_FILE, describe_network
from cerebro.training.spec import builders_settings


def write_network(artifact: ModelArtifact, path: Path) -> None:
    """Traces the network on its check rows, and checks the archive on one of those."""
    members = [LoadedTorch(member) for member in artifact.members]
    with builders_settings(members[0].estimator):
        _trace(artifact, members, path)


def _trace(artifact: ModelArtifact, members: list[LoadedTorch], path: Path) -> None:
    check, estimator, signatures = members[0].check, members[0].estimator, artifact.signatures
    if not check.inputs:
        raise ConfigError("The model takes no batch of features alone, so it cannot be traced.")
    batches = Batches(signatures[0], estimator.collate_fn)
    tolerance = members[0].find_tolerance()
    many = on_cpu(batches.inputs([np.concatenate([each, each]) for each in check.inputs]))
    models = [member.native for member in members]
    model = Average(models, signatures, artifact.weights) if len(models) > 1 else models[0]

    def run(*args: Any, **kwargs: Any) -> Any:
        with autocasting(model, estimator.precision, (args, kwargs)):
            return model(*args, **kwargs)

    args, kwargs = ((), many) if isinstance(many, dict) else ((many,), {})
    tensors = [leaf for leaf in internals.flatten(many)[0] if isinstance(leaf, torch.Tensor)]
    open_axes = {tensor: list(range(tensor.ndim)) for tensor in tensors}
    extra_files = {DESCRIPTION_FILE: describe_network(signatures, artifact.weights)}
    loaded = write_archive(run, [model], args, kwargs, open_axes, path, extra_files)

    def outputs(function: Any) -> list[Any]:
        one = on_cpu(batches.inputs([each[:1].copy() for each in check.inputs]))
        return [to_numbers(each).ravel() for each in named_outputs(call(function, one)).values()]

    if check.outputs and not CheckRows([], outputs(run)).agree(outputs(loaded), tolerance):
        raise ConfigError("Traced with torch.export, the model gives other outputs.")
