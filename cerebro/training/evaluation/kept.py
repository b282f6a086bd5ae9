"""A model's predictions for its first validation rows, which the store keeps beside it.

They serve to compare trials without predicting again. They have the rows' labels, so they are no
part of a `Member`, and never leave the store. Their order is the validation rows', but within a
batch it may be the one that a `collate_fn` gave.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cerebro.data.loading.loader import DataLoader
from cerebro.errors import Damaged
from cerebro.models import arrays
from cerebro.models.signature import Signature
from cerebro.models.stored_model import StoredModel
from cerebro.scheduling.model_record import ModelRecord
from cerebro.storage.records import Codec
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.evaluation.predicted import Predicted, joined, mapped
from cerebro.training.trial_model import TrialModel

PREDICTIONS_FILE = "predictions.safetensors"

MAX_ROWS = 10_000
MAX_OUTPUTS = 1 << 20
"""The most numbers that a model's kept outputs come to."""

BLOCKS = 10

Measure = Callable[[Predicted], float]


class KeptPredictions(NamedTuple):
    """The predictions, and what a process that has no framework needs for an interval.

    Attributes:
        scores: The search's metric on these rows, and then on them less each of `BLOCKS` blocks in
            turn. It is empty if that was not measured.
    """

    predicted: Predicted
    scores: list[float]

    def dumps(self) -> bytes:
        leaves: list[Any] = []

        def number(leaf: Any) -> int:
            leaves.append(leaf)
            return len(leaves) - 1

        predicted = self.predicted
        nests = mapped(number, predicted.nests)
        outline = Codec().dumps([predicted.rows, predicted.other_loss, nests, self.scores])
        return arrays.dumps({"outline": [np.frombuffer(outline, "uint8")], "leaves": leaves})

    @classmethod
    def loads(cls, content: bytes) -> "KeptPredictions":
        values = arrays.loads(content)
        rows, other_loss, nests, scores = Codec().loads(values["outline"][0].tobytes())
        nests = mapped(values.get("leaves", []).__getitem__, nests)
        return cls(Predicted(rows, **nests, other_loss=other_loss), scores)


def read_predictions(folder: SearchFolder, model: ModelRecord) -> KeptPredictions | None:
    """Reads a stored model's predictions. It gives None if there are none, or they are damaged."""
    with suppress(Damaged):
        content = StoredModel(folder, str(model.folder), model.checksums).file(PREDICTIONS_FILE)
        return KeptPredictions.loads(content) if content else None
    return None


def count_kept_rows(signature: Signature) -> int:
    """Counts the rows that a model may keep. There are none if its outputs' size is not known."""
    ragged = [max(column.shape) for column in signature.columns.values() if column.ragged]
    longest = max(ragged, default=math.inf)
    shapes = (output.shape for output in signature.outputs)
    width = sum(math.prod(size or longest for size in shape) for shape in shapes)
    return min(MAX_ROWS, int(MAX_OUTPUTS / width)) if width else 0


def fits_in_passing(model: TrialModel, loader: DataLoader) -> bool:
    """Whether it pays to predict a whole validation partition, for the sake of the rows to keep."""
    rows = loader.layout.val.rows / len(loader.layout.val.partitions)
    kept = count_kept_rows(model.signature)
    if model.is_stateful or rows > 16 * kept:
        return False
    return rows <= 2 * kept or shares_weights(model)


def keep_in_passing(model: TrialModel, partition: int, parts: Iterable[Predicted]) -> None:
    """Notes what validation has predicted for a partition, so that none is predicted twice."""
    with suppress(Exception):  # its outputs may be no arrays, and the trial can do without them
        first = _take_rows(parts, count_kept_rows(model.signature))
        kept = KeptPredictions(joined(first), []).dumps() if first else b""
        model.progress.first_predictions[partition] = kept


def gather_predictions(model: TrialModel, loader: DataLoader, is_stale: bool) -> Predicted | None:
    """Gives the rows to keep: those that validation noted, or else new predictions.

    It predicts anew no more rows than a training partition has, so that this is shorter than a hop
    of training. A model that shares frozen weights predicts none: it would run its whole base on
    them, which the search does once for all trials.

    Args:
        is_stale: Whether the weights have changed since they were validated.
    """
    rows, noted = count_kept_rows(model.signature), model.progress.first_predictions
    if not rows or model.is_stateful:
        return None
    if not is_stale and len(noted) == len(loader.layout.val.partitions):
        parts = (KeptPredictions.loads(noted[n]).predicted for n in sorted(noted) if noted[n])
    elif shares_weights(model):
        return None
    else:
        rows = min(rows, loader.layout.train.rows // len(loader.layout.train.partitions))
        evaluator, blocks = model.evaluator(), loader.scan(model.view, "val")
        parts = (evaluator.predict([array[:rows] for array in block]) for block in blocks)
    return joined(_take_rows(parts, rows))


def shares_weights(model: TrialModel) -> bool:
    return model.frozen is not None and any(model.frozen.shared_arrays())


def score_less_each_block(predicted: Predicted, measure: Measure) -> list[float]:
    """Measures the `scores` of `KeptPredictions`."""
    rows, size = np.arange(predicted.rows), predicted.rows // BLOCKS
    if not size:
        return []
    rests = (rows[rows // size != block] for block in range(BLOCKS))
    return [measure(predicted), *(measure(predicted.take(rest)) for rest in rests)]


def _take_rows(parts: Iterable[Predicted], rows: int) -> list[Predicted]:
    """Takes at most so many rows, and asks for no more parts than that needs."""
    taken = []
    for part in parts:
        taken.append(part if part.rows <= rows else part.take(np.arange(rows)))
        rows -= part.rows
        if rows <= 0:
            break
    return taken
