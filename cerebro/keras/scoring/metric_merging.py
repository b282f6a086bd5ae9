"""The rule for a data-parallel trial's metrics: each variable is a sum over the copies."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.keras import internals, variables
from cerebro.training.evaluation.predicted import Predicted


def is_known_sum(metric: Any) -> bool:
    is_sum = isinstance(metric, keras.metrics.Mean | keras.metrics.Sum)
    return is_sum or internals.is_keras_own(type(metric))


def check_sums(model: Any, predict_first_batch: Callable[[], Predicted]) -> None:
    """Refuses a metric of the user's own whose variables are not sums, such as a maximum."""
    doubtful = [m for m in internals.list_metrics(model) if m.variables and not is_known_sum(m)]
    arguments = {}
    if doubtful and internals.compiled_parts(model)[1]:
        batch = predict_first_batch()
        found = internals.metrics_by_output(model, batch.labels, batch.outputs)
        arguments = {id(metric): leaves for metric, _, leaves in found}
    for metric in doubtful:
        if id(metric) not in arguments or not _adds_up(metric, *arguments[id(metric)]):
            raise ConfigError(
                f'The workers of a data-parallel trial cannot combine the metric "{metric.name}". '
                "It must be a Mean or a Sum, or else a compiled metric in which each variable is "
                "a sum that starts at 0. Make it one, or use a Scorer in its place."
            )


def _adds_up(metric: Any, labels: Array, outputs: Array) -> bool:
    """Whether a batch adds the same to each variable, whatever that holds. It resets the metric."""
    own = variables.group(own=metric.variables)["own"]

    def update() -> list[Array]:
        metric.update_state(*map(keras.ops.convert_to_tensor, (labels, outputs)))
        values = variables.read(own)
        metric.reset_state()
        return values

    metric.reset_state()
    added = update()
    starts = [np.asarray(-1 - np.abs(each), each.dtype) for each in added]
    variables.assign(own, starts)
    totals = zip(starts, added, update(), strict=True)
    return all(np.allclose(total - start, each, 1e-4, 1e-6) for start, each, total in totals)
