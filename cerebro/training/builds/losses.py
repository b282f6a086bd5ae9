"""Finding the parameters that change a loss of the user's own, by trying them on a real batch."""

import math
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from cerebro.data.loading.loader import DataLoader, Window
from cerebro.data.tensors.decoding import Array
from cerebro.events import Given, Hop, Point
from cerebro.models.frozen import digest_weight
from cerebro.training.builds.identity import has_hidden_settings
from cerebro.training.builds.inventory import Walk
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.estimator import loss_parts
from cerebro.training.evaluation.predicted import mapped
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.spec import SearchSpec
from cerebro.training.visit import Visit

_MOST_ROWS = 32


class _Measurement(NamedTuple):
    """What a newly built trial gives for the first few validation rows.

    It has its outputs' digests. If its step gives none, the inventory of all that they follow from
    stands in.
    """

    rows: int
    loss: float
    outputs: list[str]


class LossProbe:
    """Builds a trial again with one parameter changed, and validates both on the same few rows.

    A parameter changes the loss if the outputs stay as they are, and the loss does not. Each
    numeric parameter is tried once, and any other once for each pair of values.
    """

    def __init__(self, spec: SearchSpec, loader: DataLoader, bases: dict[str, Any]) -> None:
        self._spec, self._loader, self._bases = spec, loader, bases
        self._harmless: set[tuple[str, ...]] = set()

    def find_changers(self, trial: BuiltTrial, hop: Hop) -> list[str]:
        """The paths at which the hop's `rival` would give a trial that has begun another loss."""
        found: list[str] = []
        own, rival = None, hop.rival
        if (
            rival is None
            or "loss" not in trial.identity
            or not has_hidden_settings(trial.estimator)
        ):
            return found
        for path, value in trial.point.items():
            point = trial.point | {path: rival.get(path, value)}
            if isinstance(value, Given) and path not in rival:  # in place of a constant
                del point[path]
            if point == trial.point or (key := _name_change(trial, path, point)) in self._harmless:
                continue
            with suppress(Exception):  # the builder need not take that mix of parameters
                own = own or self._measure(hop, trial.point, _MOST_ROWS)
                other = self._measure(hop, point, own.rows)
                if other.rows < own.rows:
                    own = self._measure(hop, trial.point, other.rows)
                differs = own.outputs == other.outputs and not _have_same_loss(own, other)
                # A loss that is drawn at random differs from its own, too.
                if differs and _have_same_loss(own, self._measure(hop, trial.point, own.rows)):
                    found.append(path)
                    continue
            self._harmless.add(key)
        return found

    def _measure(self, begin: Hop, point: Point, most_rows: int) -> _Measurement:
        partition = begin.partition % len(self._spec.layout.of_fold(begin.fold).val.partitions)
        hop = Hop("", begin.trial, "rescore", 0, partition, point, fold=begin.fold)
        sharing = Sharing(self._loader)
        sharing.bases = self._bases
        sharing.outputs = None  # one batch is not worth keeping
        trial = BuiltTrial(self._spec, self._loader, hop, sharing)
        model, size = trial.model, min(trial.estimator.batch_size, most_rows)
        visit = _FirstBatch(trial.loader, model.view, size, hop, trial.settings)
        with trial.surroundings.in_use():
            trial.start_pass(training=False)
            predicted = list(model.run_and_predict(visit))
            loss = model.results(training=False)["loss"]
        outputs: list[str] = []
        mapped(lambda each: outputs.append(_digest(each)), [part.outputs for part in predicted])
        if not outputs:
            walk = Walk()
            walk.visit("", [trial.estimator.model, loss_parts(trial.estimator).labelling])
            outputs = [repr(walk.items)]
        return _Measurement(size, float(loss), outputs)


class _FirstBatch(Visit):
    """A visit that ends after one batch."""

    def windows(self, in_blocks: bool = False) -> Generator[Window, None, None]:
        with closing(super().windows()) as windows:
            for window in windows:
                rows = window.order[: self.batch_size]
                order = np.arange(len(rows), dtype=rows.dtype)
                yield Window([array[rows] for array in window.arrays], order)
                return


def _name_change(trial: BuiltTrial, path: str, point: Point) -> tuple[str, ...]:
    """A key for the change from the trial's point to this one, which all numbers share."""
    dimension = trial.space.dimensions.get(path)
    if dimension and all(type(each) in (int, float) for each in getattr(dimension, "options", ())):
        return (path,)
    return path, repr(trial.point[path]), repr(point.get(path))


def _digest(output: Array) -> str:
    return repr(output.tolist()) if output.dtype == object else digest_weight(output)


def _have_same_loss(one: _Measurement, other: _Measurement) -> bool:
    return math.isclose(one.loss, other.loss, rel_tol=1e-6) or math.isnan(one.loss + other.loss)
