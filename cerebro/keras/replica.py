"""One worker's share of a data-parallel epoch. The leader ends it holding the central model."""

import math
import sys
import warnings
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from cerebro.data.decoding import Array
from cerebro.data.feed import Feed
from cerebro.errors import ConfigError
from cerebro.events import Hop, Settings
from cerebro.keras import hops, internals, variables
from cerebro.keras.passes import run_partition
from cerebro.keras.sidecar import Sidecar
from cerebro.keras.trainee import Trainee
from cerebro.parallel import rules
from cerebro.parallel.protocol import Done, Line, Merged, Opening, Push, Ready
from cerebro.parallel.settings import DataParallel
from cerebro.seeds import derive_seed


def train(line: Line, trainee: Trainee, feed: Feed, hop: Hop, settings: Settings) -> hops.Findings:
    share, parallel = hop.share, trainee.estimator.data_parallel
    assert share is not None
    if parallel is None:
        raise ConfigError("The builder must give a trial the same data_parallel every time.")
    if share.rank:
        _follow(line, trainee, derive_seed(settings.seed, "copy", hop.epoch, share.rank))
    else:
        _lead(line, trainee, hop, parallel)
    stopping, copy = trainee.progress.stop, _Copy(line, trainee, parallel)
    for partition in share.partitions:
        run_partition(
            trainee, trainee.train, feed, replace(hop, partition=partition), settings, copy
        )
    copy.finish()
    if share.rank:
        return {}
    copy.become(line.receive())
    return hops.trained(trainee, hop, stopping)


def _lead(line: Line, trainee: Trainee, hop: Hop, parallel: DataParallel) -> None:
    _warn_of_own_metrics(trainee)
    hops.open_epoch(trainee, hop)
    handover = trainee.sidecar(), trainee.values() if trainee.callbacks else None
    line.send(Opening(parallel, _flat(_trainable(trainee)), trainee.centre, handover))
    line.receive()


def _follow(line: Line, trainee: Trainee, seed: int) -> None:
    line.send(Ready())
    sidecar, values = line.receive().handover
    trainee.restore(Sidecar.loads(sidecar), values)
    seeds = [variable for variable in trainee.groups["seeds"] if tuple(variable.shape) == (2,)]
    apart = np.array([1 + seed % 2**20, 0])  # or all copies would drop out the same units
    variables.assign(seeds, [(s + apart).astype(s.dtype) for s in variables.read(seeds)])


class _Copy:
    """The `Pace` of the worker's training."""

    def __init__(self, line: Line, trainee: Trainee, parallel: DataParallel) -> None:
        self._line = line
        self._trainee = trainee
        self._every = self.room = parallel.sync_every or sys.maxsize
        self._trainable = _trainable(trainee)
        exchanged = set(map(id, self._trainable))
        groups = [group for name, group in trainee.groups.items() if name != "seeds"]
        self._averaged = [v for group in groups for v in group if id(v) not in exchanged]
        self._sent = _flat(self._trainable) if parallel.mode == "hogwild" else None
        self._awaiting = False
        self._rows_sent = 0

    def passed(self, batches: int) -> None:
        self.room -= batches
        answered = self._line.has_reply()  # also ends the hop, if the team has broken up
        if not self.room:
            self.room = self._every
            if answered or not self._awaiting:
                self._exchange()

    def finish(self) -> None:
        self._exchange()
        if self._awaiting:
            self._line.receive()
        tally = self._trainee.progress.tally
        summed = [*variables.read(self._trainee.metrics), tally["rows"], *tally["sum"].values()]
        self._line.send(Done(self._rows_sent, variables.read(self._averaged), summed))

    def become(self, merged: Merged) -> None:
        trainee, count = self._trainee, len(self._trainee.metrics)
        own, tally = _results(trainee), trainee.progress.tally
        _spread(self._trainable, merged.weights)
        for weight in trainee.model.trainable_weights:  # a centre's step may overshoot one
            if weight.constraint is not None:
                weight.assign(weight.constraint(weight))
        variables.assign(self._averaged, merged.averaged)
        variables.assign(trainee.metrics, merged.summed[:count])
        trainee.centre = merged.memory
        rows, *sums = merged.summed[count:]
        last, joint = dict(tally["last"]), _results(trainee)
        for key, value in last.items():  # where the step reports a metric's running result
            alike = [name for name in own if np.array_equal(own[name], value)]
            if alike:
                last[key] = joint[key if key in alike else alike[0]]
        totals = dict(zip(tally["sum"], sums, strict=True))
        trainee.progress.tally = {"rows": rows, "last": last, "sum": totals}

    def _exchange(self) -> None:
        rows = int(self._trainee.progress.tally["rows"]) - self._rows_sent
        if not rows:
            return
        x, self._rows_sent = _flat(self._trainable), self._rows_sent + rows
        if self._sent is None:
            self._line.send(Push(x, rows))
            _spread(self._trainable, self._line.receive())
            return
        c = self._line.receive() if self._awaiting else None
        self._line.send(Push(x - self._sent, rows))
        if c is not None:
            x = rules.add_change(c, x, self._sent)
            _spread(self._trainable, x)
        self._sent, self._awaiting = x, True


def _warn_of_own_metrics(trainee: Trainee) -> None:
    for name, metric in internals.reported_metrics(trainee.model).items():
        adds_up = isinstance(metric, keras.metrics.Mean | keras.metrics.Sum)
        if not adds_up and not type(metric).__module__.startswith("keras."):
            warnings.warn(
                f'The workers\' variables of the metric "{name}" are added up. Unless it keeps '
                "only sums, its training value is wrong; its validation value is right.",
                stacklevel=1,
            )


def _trainable(trainee: Trainee) -> list[Any]:
    return variables.grouped(trainable=trainee.model.trainable_weights)["trainable"]


def _results(trainee: Trainee) -> dict[str, Array]:
    results = trainee.model.get_metrics_result().items()
    return {name: keras.ops.convert_to_numpy(value).astype("float64") for name, value in results}


def _flat(group: list[Any]) -> Array:
    """In float32, unless some are wider."""
    arrays = [
        a.ravel() if a.itemsize > 2 else a.ravel().astype("f4") for a in variables.read(group)
    ]
    return np.concatenate([np.zeros(0, "float32"), *arrays])


def _spread(group: list[Any], flat: Array) -> None:
    ends, arrays = np.cumsum([math.prod(variable.shape) for variable in group]), []
    for variable, part in zip(group, np.split(flat, ends), strict=False):
        dtype = keras.backend.standardize_dtype(variable.dtype)
        arrays.append(part.reshape(tuple(variable.shape)).astype(dtype, copy=False))
    variables.assign(group, arrays)
