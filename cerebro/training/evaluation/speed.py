"""Timing how long a trained model takes to predict a row."""

import time
from collections.abc import Hashable

import numpy as np

from cerebro.training.built_trial import BuiltTrial

_FIRST_ROWS, _MOST_ROWS, _GROWTH = 4, 1024, 16
_ENOUGH_S = 0.01  # for a call's own cost to count little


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
    """Predicts ever more copies of some real rows, and gives the least time that one has taken."""
    arrays = trial.loader.sample(trial.model.view, partition, _FIRST_ROWS)
    evaluator, rows, least = trial.model.evaluator(), _FIRST_ROWS, np.inf
    for attempt in range(4):
        batch = [array[np.arange(rows) % len(array)] for array in arrays]
        started = time.perf_counter()
        evaluator.predict(batch)
        seconds = time.perf_counter() - started
        least = min(least, seconds / rows)
        if seconds > 10 * _ENOUGH_S or (attempt and seconds > _ENOUGH_S and rows > _FIRST_ROWS):
            break
        rows = min(rows * _GROWTH, _MOST_ROWS)
    return float(least)
