"""Comparing two finished trials on the workers, whose rows, models and kept outputs are warm."""

from collections.abc import Callable, Sequence

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.events import Hop
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.evaluation.bootstrap import Interval, quick_interval
from cerebro.training.evaluation.predicted import Predicted, joined, mapped
from cerebro.training.evaluation.samples import Sample, mean_difference

MAX_BYTES = 64 << 20
"""Of one model's predictions on one partition, which pass through the driver."""

Restore = Callable[[Hop], BuiltTrial]


def predictions(restore: Restore, hops: Sequence[Hop]) -> list[list[Predicted]] | None:
    """For each hop, those of its model on its validation partition. None if they are too large."""
    found, sizes = [], list[int]()
    for hop in hops:
        trial = restore(hop)
        with trial.surroundings.in_use():
            found.append(trial.predictions(hop))
        sizes.clear()
        mapped(lambda array: sizes.append(array.nbytes), [part.nests for part in found[-1]])
        if sum(sizes) > MAX_BYTES:
            return None
    return found


def contrast(restore: Restore, models: Sequence[tuple[Hop, list[Predicted]]]) -> Interval:
    """The first trial's metric less the second's. `models` are the two of each fold in turn."""
    samples = []
    for hop, parts in models:
        trial, predicted = restore(hop), joined(parts)
        rows = np.arange(predicted.rows)
        with trial.surroundings.in_use():
            samples.append(Sample(predicted, rows, trial.model.evaluator(), trial.model.signature))
    pairs = list(zip(samples[::2], samples[1::2], strict=True))

    def difference(drawn: Sequence[Array]) -> float:
        return mean_difference(pairs, drawn, trial.settings.metric, trial.scorer)

    sizes = [one.predicted.rows for one, _ in pairs]
    with trial.surroundings.in_use():  # a Scorer may import one of the user's modules
        return quick_interval(difference, sizes, trial.settings.seed)
