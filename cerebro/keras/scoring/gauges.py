"""Reading a model's steps, loss and learning rate while its compiled loop runs."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import keras

from cerebro.keras import internals, variables
from cerebro.keras.optimizers import list_optimizers
from cerebro.training.meter import Gauges


class GaugeReader:
    """Reads the variables that Keras keeps anyway, so the traced step stays as it is.

    The steps and the rate are those of the optimizer that has stepped most. The loss is that of
    the metric "loss", which a `train_step` of the user's own may leave unused.
    """

    def __init__(self, model: Any) -> None:
        self._optimizers = [each for each in list_optimizers(model) if internals.is_innermost(each)]
        trackers = [m for m in model.metrics if m.name == "loss" and type(m) is keras.metrics.Mean]
        counters = map(internals.get_batch_counter, self._optimizers)
        sums = [variable for each in trackers for variable in (each.total, each.count)]
        self._variables = [internals.raw(variable) for variable in (*counters, *sums)]

    def read(self) -> Gauges:
        if not self._optimizers:
            return Gauges(0, 0, 0, lambda: None)
        values, count = list(map(float, variables.read(self._variables))), len(self._optimizers)
        batches, sums = values[:count], values[count:]
        most = int(max(batches))
        optimizer = self._optimizers[batches.index(most)]
        steps = most // (optimizer.gradient_accumulation_steps or 1)
        return Gauges(steps, sum(sums[::2]), sum(sums[1::2]), partial(_read_rate, optimizer, most))

    @property
    def batches_per_step(self) -> int:
        return min((each.gradient_accumulation_steps or 1 for each in self._optimizers), default=1)


def _read_rate(optimizer: Any, batches: int) -> float | None:
    """A schedule is asked as a copy, in case it counts its calls. A function is not called."""
    rate: Callable[[Any], Any] = internals.get_rate_source(optimizer)
    if isinstance(rate, keras.Variable):
        return float(variables.read([internals.raw(rate)])[0])
    if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return None
    step = keras.ops.convert_to_tensor(batches, internals.get_batch_counter(optimizer).dtype)
    try:
        return float(copy(rate)(step))
    except Exception:  # one that works only in a graph must not fail its trial
        return None
