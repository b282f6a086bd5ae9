"""YAHPO Gym's surrogate of LCBench: a network's learning curve for any point, on 34 tasks.

The folder is `lcbench` of slds-lmu/yahpo_data (Pfisterer et al., 2022; Zimmer et al., 2021).
"""

import json
from functools import cache
from pathlib import Path

import numpy as np

from cerebro.space.distributions import numbers
from cerebro.space.tree import Space

EPOCHS = 27
REFERENCE_POINTS = 5000

RANGES = {
    "batch_size": (16, 512, 1, True),
    "learning_rate": (1e-4, 1e-1, None, True),
    "momentum": (0.1, 0.99, None, False),
    "weight_decay": (1e-5, 1e-1, None, False),
    "num_layers": (1, 5, 1, False),
    "max_units": (64, 1024, 1, True),
    "max_dropout": (0.0, 1.0, None, False),
}
"""Low, high, step and whether it is logarithmic, in the order of the surrogate's inputs."""

SPACE = {name: numbers(*bounds) for name, bounds in RANGES.items()}


def tasks_of(folder, half):
    """Every other task's code: the "tuning" half, or the "held-out" one."""
    codes = json.loads(Path(folder, "encoding.json").read_text())["OpenML_task_id"]
    listed = json.loads(Path(folder, "config_space.json").read_text())["hyperparameters"][0]
    return sorted(codes[name] for name in listed["choices"])[half == "held-out" :: 2]


class Task:
    """One task's curves.

    Attributes:
        best: The best accuracy after all epochs among the reference points.
    """

    ranges = RANGES

    def __init__(self, folder, code):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)
        self._code, self._curve = code, cache(self._whole_curve)
        rows = [(EPOCHS, *values) for values in _reference_points()]
        seconds, accuracies = self._predict(rows)
        self.best, self._typical = float(accuracies.max()), float(np.median(seconds))

    def accuracy(self, params, epochs):
        """In percent."""
        return self._curve(*(params[name] for name in RANGES))[1][epochs - 1]

    def duration(self, params):
        """Of one epoch on one worker, where the median point's takes 1."""
        return self._curve(*(params[name] for name in RANGES))[0]

    def _whole_curve(self, *values):
        seconds, accuracies = self._predict([(n + 1, *values) for n in range(EPOCHS)])
        return max(float(seconds[-1]) / self._typical, 0.01), accuracies.tolist()

    def _predict(self, rows):
        codes = np.full((len(rows), 1), self._code, "int32")
        outputs = self._session.run(None, {"x_cont": np.array(rows, "float32"), "x_cat": codes})[0]
        return outputs[:, 0], outputs[:, 1]


@cache
def _reference_points():
    space = Space(SPACE)
    points = (space.random_point(2**31, number) for number in range(REFERENCE_POINTS))
    return [tuple(space.params(point).values()) for point in points]
