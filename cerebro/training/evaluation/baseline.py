"""The score of a model that ignores its inputs."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from cerebro.data.loading.loader import DataLoader
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.events import Mode
from cerebro.models.signature import Output, Signature
from cerebro.training.evaluation.kept import Measure
from cerebro.training.evaluation.predicted import Predicted, concatenate_leaves
from cerebro.training.trial_model import TrialModel

MAX_VALUES = 1 << 22
"""There is no baseline if the validation rows' outputs would be more numbers than this."""

_LEARNT_BLOCKS = 8
_SURE = 1 - 1e-6


def score_constant(
    model: TrialModel, loader: DataLoader, measure: Measure, mode: Mode | None
) -> float | None:
    """Measures the best of a few constant predictions, on the validation rows.

    There is no score unless the model has one output, whose labels reach the loss as they are.
    """
    signature = model.signature
    if signature.transformed:
        return None
    if len(signature.outputs) != 1 or signature.labels != len(signature.input_wires):
        return None
    if signature.outputs[0].padded_axes:
        return None
    shape = signature.outputs[0].shape
    if (
        len(shape) > 1
        or None in shape
        or loader.layout.val.rows * _count_units(signature) > MAX_VALUES
    ):
        return None
    scores = filter(math.isfinite, map(measure, _predict_constants(model, loader)))
    return min(scores, default=None) if mode == "min" else max(scores, default=None)


def _count_units(signature: Signature) -> int:
    return math.prod(length or 1 for length in signature.outputs[0].shape)


def _predict_constants(model: TrialModel, loader: DataLoader) -> Iterator[Predicted]:
    """Predicts each constant that the first training labels suggest, for all validation rows.

    It reads only labels and weights.
    """
    signature = model.signature
    output, wires = signature.outputs[0], signature.wires[len(signature.input_wires) :]
    view = View(wires, signature.columns, model.view.row_filter)
    labels, *weights = concatenate_leaves(list(loader.scan(view, "val")))
    blocks = (arrays[0] for arrays in loader.scan(view, "train"))
    learnt = np.concatenate(list(islice(blocks, _LEARNT_BLOCKS)))
    for constant in _list_constants(output, learnt, _count_units(signature)):
        outputs = np.tile(constant.astype("float32"), (len(labels), 1))
        yield Predicted(len(labels), labels, outputs if output.shape else outputs[:, 0], *weights)


def _list_constants(output: Output, labels: Array, units: int) -> Iterator[Array]:
    """The classes' shares, and for two classes also the positive one; else the mean and median."""
    rows = labels.reshape(len(labels), -1).astype("float64")
    if not output.classifies:
        yield from (rows.mean(axis=0), np.median(rows, axis=0))
        return
    shares = rows.mean(axis=0)
    if output.task == "sparse":
        classes = rows[(rows >= 0) & (rows < units)].astype("int64")
        shares = np.bincount(classes, minlength=units) / len(classes)
    for each in (shares, np.ones(units)) if output.task == "binary" else (shares,):
        chances = each.clip(1 - _SURE, _SURE)
        odds = chances / (1 - chances) if output.task == "binary" else chances
        yield np.log(odds) if output.from_logits else chances
