"""How the variables of a user's own metric combine over the copies of a data-parallel epoch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.keras import internals, variables
from cerebro.training.evaluation.predicted import Predicted

Merge = Callable[[Sequence[Array]], Array]
"""Gives a variable's value over all rows, from its value in each copy."""


def own_metrics(model: Any) -> list[Any]:
    """The model's metrics whose variables are not known to be sums."""
    return [
        metric
        for metric in internals.unwrapped_metrics(model)
        if metric.variables
        and not isinstance(metric, keras.metrics.Mean | keras.metrics.Sum)
        and not internals.is_keras_own(type(metric))
    ]


def find_merges(model: Any, predicted: Predicted) -> dict[int, Merge]:
    """The `Merge` of each variable of those metrics, by its id. It refuses one that has none.

    Keras has no way to declare a maximum, so each metric is updated with these real rows from
    several states. The right merge is the one that foretells every result.
    """
    nests = predicted.labels, predicted.outputs
    found = internals.metrics_by_output(model, *nests) if internals.compiled_parts(model)[1] else ()
    arguments = {id(metric): leaves for metric, _, leaves in found}
    merges: dict[int, Merge] = {}
    for metric in own_metrics(model):
        own = variables.grouped(own=metric.variables)["own"]
        fitting = (
            _try_merges(metric, own, *arguments[id(metric)]) if id(metric) in arguments else []
        )
        if len(fitting) < len(own):
            raise ConfigError(
                f'The workers of a data-parallel trial cannot combine the metric "{metric.name}". '
                "It must be a Mean or a Sum, or else a compiled metric in which each variable is "
                "a sum, a maximum or a minimum. Make it one, or use a Scorer in its place."
            )
        merges |= dict(zip(map(id, own), fitting, strict=True))
    return merges


def _try_merges(metric: Any, own: list[Any], labels: Array, outputs: Array) -> list[Merge]:
    """A merge for each variable that has one. The metric is left as it was."""

    def update(state: list[Array]) -> list[Array]:
        variables.assign(own, state)
        metric.update_state(*map(keras.ops.convert_to_tensor, (labels, outputs)))
        return variables.read(own)

    before = variables.read(own)
    metric.reset_state()
    empty = variables.read(own)
    alone = update(empty)
    states = [[np.asarray(x + k * (abs(x) + 1), x.dtype) for x in alone] for k in (0, 1, -1)]
    tries = [(state, update(state)) for state in states]
    variables.assign(own, before)
    fitting: list[Merge] = []
    for n, start in enumerate(empty):
        for merge in (partial(_add, start), partial(np.max, axis=0), partial(np.min, axis=0)):
            foretold = [(merge([state[n], alone[n]]), after[n]) for state, after in tries]
            if all(np.allclose(*pair, rtol=1e-4, atol=1e-6) for pair in foretold):
                fitting.append(merge)
                break
    return fitting


def _add(start: Array, copies: Sequence[Array]) -> Array:
    """A sum that began at `start` in each copy."""
    return np.asarray(sum(copies) - start * (len(copies) - 1))
