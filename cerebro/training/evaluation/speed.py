"""Timing how long a trained model takes to predict a row."""

import time
from collections.abc import Hashable

import numpy as np

from cerebro.training.built_trial import BuiltTrial

_ROWS = 8  # so that timing costs a frozen base no more than a check does
_MOST_CALLS, _ENOUGH_S = 6, 0.02


class Speeds:
    """One worker's timings. Trials of one shape share theirs, so noise cannot rank them."""

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}

    def measure_seconds_per_row(self, trial: BuiltTrial, partition: int) -> float:
        model = trial.model
        key = model.count_parameters(), model.view.wires, trial.space.describe_shape(trial.point)
        if key not in self._seconds:
            self._seconds[key] = _time_predicting(trial, partition)
        return self._seconds[key]


def _time_predicting(trial: BuiltTrial, partition: int) -> float:
    """Predicts one small batch of real rows a few times, and goes by the quickest."""
    arrays = trial.loader.sample(trial.model.view, partition, _ROWS)
    batch = [array[np.arange(_ROWS) % len(array)] for array in arrays]
    evaluator, times = trial.model.evaluator(), list[float]()
    while len(times) < 2 or (len(times) < _MOST_CALLS and sum(times[1:]) < _ENOUGH_S):
        started = time.perf_counter()
        evaluator.predict(batch)  # the first call may compile
        times.append(time.perf_counter() - started)
    return min(times) / _ROWS
