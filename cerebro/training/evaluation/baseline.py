"""The score of a model that ignores its inputs."""

import math
from collections.abc import Hashable, Iterator
from itertools import islice

import numpy as np

from cerebro.data.loading.loader import DataLoader
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.events import Mode
from cerebro.models.signature import Output, Signature
from cerebro.training.evaluation.kept import Measure
from cerebro.training.evaluation.predicted import Predicted, concatenate_leaves, mapped
from cerebro.training.trial_model import TrialModel

MAX_VALUES = 1 << 22
"""There is no baseline if the validation rows' outputs would be more numbers than this."""

_LEARNT_BLOCKS = 8
_MOST_KNOWN = 10
_SURE = 1 - 1e-6


class Baselines:
    """Scores constant predictions. It reads the labels once for all trials that have the same."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[list[Array], list[Array]]] = {}

    def score_constant(
        self, model: TrialModel, loader: DataLoader, measure: Measure, mode: Mode | None
    ) -> float | None:
        """Measures the best of a few constant predictions, on the validation rows.

        There is no score unless the model has one output, whose labels reach the loss as they are.
        """
        if not _has_baseline(model.signature, loader.layout.val.rows):
            return None
        scores = filter(math.isfinite, map(measure, self._predict_constants(model, loader)))
        return min(scores, default=None) if mode == "min" else max(scores, default=None)

    def _predict_constants(self, model: TrialModel, loader: DataLoader) -> Iterator[Predicted]:
        """Predicts each constant that the first training labels suggest, for all validation rows.

        It reads only labels and weights.
        """
        signature = model.signature
        output, wires = signature.outputs[0], signature.wires[len(signature.input_wires) :]
        view = View(wires, signature.columns, model.view.row_filter)
        key = loader, view.key, output  # each fold has a loader of its own
        if key not in self._known:
            if len(self._known) == _MOST_KNOWN:
                del self._known[next(iter(self._known))]
            blocks = (arrays[0] for arrays in loader.scan(view, "train"))
            learnt = np.concatenate(list(islice(blocks, _LEARNT_BLOCKS)))
            constants = list(_list_constants(output, learnt, _count_units(signature)))
            self._known[key] = constants, concatenate_leaves(list(loader.scan(view, "val")))
        constants, arrays = self._known[key]
        for constant in constants:
            labels, *weights = mapped(np.copy, arrays)  # a metric may write to them
            outputs = np.tile(constant.astype("float32"), (len(labels), 1))
            yield Predicted(
                len(labels), labels, outputs if output.shape else outputs[:, 0], *weights
            )


def _has_baseline(signature: Signature, rows: int) -> bool:
    if signature.transformed:
        return False
    if len(signature.outputs) != 1 or signature.labels != len(signature.input_wires):
        return False
    output = signature.outputs[0]
    if output.padded_axes or len(output.shape) > 1 or None in output.shape:
        return False
    return rows * _count_units(signature) <= MAX_VALUES


def _count_units(signature: Signature) -> int:
    return math.prod(length or 1 for length in signature.outputs[0].shape)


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
