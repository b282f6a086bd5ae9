"""A Keras model as one of the copies of a data-parallel epoch."""

from typing import Any

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.keras import internals, variables
from cerebro.training.sidecar import Progress
from cerebro.training.trial_model import Replica


class KerasReplica(Replica):
    """The `Replica` of a Keras model.

    `groups` and `metrics` are the trial's variables, as its checkpoint has them. Each of
    `metrics` is a sum.
    """

    def __init__(
        self,
        model: Any,
        groups: dict[str, list[Any]],
        metrics: list[Any],
        progress: Progress,
    ) -> None:
        self._model = model
        self._metrics = metrics
        self._progress = progress
        self._seeds = [variable for variable in groups["seeds"] if tuple(variable.shape) == (2,)]
        self._trainable = variables.group(trainable=model.trainable_weights)["trainable"]
        exchanged = set(map(id, self._trainable))
        others = [group for name, group in groups.items() if name != "seeds"]
        self._averaged = [v for group in others for v in group if id(v) not in exchanged]

    def trainable(self) -> list[Array]:
        return variables.read(self._trainable)

    def set_trainable(self, weights: list[Array]) -> None:
        variables.assign(self._trainable, weights)

    def averaged(self) -> list[Array]:
        return variables.read(self._averaged)

    def tallies(self) -> list[Any]:
        tally = self._progress.tally
        return [*variables.read(self._metrics), tally["rows"], *tally["sum"].values()]

    def merge(self, averaged: list[Array], tallies: list[list[Any]]) -> None:
        own, tally, count = self._results(), self._progress.tally, len(self._metrics)
        for weight in self._model.trainable_weights:  # the server's step may overshoot one
            if weight.constraint is not None:
                weight.assign(weight.constraint(weight))
        variables.assign(self._averaged, averaged)
        copies = list(zip(*tallies, strict=True))
        variables.assign(self._metrics, [np.asarray(sum(c), c[0].dtype) for c in copies[:count]])
        rows, *sums = (np.asarray(sum(values)) for values in copies[count:])
        last, joint = dict(tally["last"]), self._results()
        for key, value in last.items():  # where the step reports a metric's running result
            alike = [name for name in own if np.array_equal(own[name], value)]
            if alike:
                last[key] = joint[key if key in alike else alike[0]]
        totals = dict(zip(tally["sum"], sums, strict=True))
        self._progress.tally = {"rows": rows, "last": last, "sum": totals}

    def draw_apart(self, seed: int) -> None:
        apart, states = np.array([1 + seed % 2**20, 0]), variables.read(self._seeds)
        variables.assign(self._seeds, [(state + apart).astype(state.dtype) for state in states])

    def _results(self) -> dict[str, Array]:
        results = internals.flat_logs(self._model.get_metrics_result()).items()
        return {name: keras.ops.convert_to_numpy(v).astype("float64") for name, v in results}
