"""The private parts of Keras that scoring alone uses."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from cerebro.keras.internals import list_compiled_metrics, name_metrics, replacing, runs_keras_own


@contextmanager
def watching_means(model: Any) -> Iterator[dict[str, Any]]:
    """Notes by name the values that each of Keras's own unweighted means takes within the block."""
    found: dict[str, Any] = {}

    def note(name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        found[name] = function(*arguments, **options)
        return found[name]

    unweighted = set(map(id, list_compiled_metrics(model, False)))
    with ExitStack() as stack:
        for name, metric in name_metrics(model).items():
            is_mean = isinstance(metric, keras.metrics.MeanMetricWrapper)
            if is_mean and runs_keras_own(metric) and id(metric) in unweighted:
                stack.enter_context(replacing(metric, _fn=partial(note, name, metric._fn)))
        yield found
