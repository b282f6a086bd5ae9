"""`from_keras_tuner`: a builder and a space, from a function of `hp` or a `HyperModel`."""

import copy
import inspect
from typing import Any

from cerebro.checks import suggestion
from cerebro.errors import ConfigError
from cerebro.keras.estimator import Estimator
from cerebro.keras.tuner.builder import TunerBuilder
from cerebro.keras.tuner.discovery import discover
from cerebro.keras.tuner.space import make_space


def from_keras_tuner(
    build_model: Any, **estimator_options: Any
) -> tuple[TunerBuilder, dict[str, Any]]:
    """The builder and the space of a model that was written for KerasTuner.

    It builds the model a few dozen times, to find the parameters that only some builds ask for.

    Args:
        build_model: A function from `hp` to a compiled model, or a `HyperModel`.
        estimator_options: For each trial's `Estimator`, such as `batch_size` and `callbacks`.

    >>> build, space = from_keras_tuner(build_model, batch_size=64)
    >>> result = RandomSearch(backend, store, build, space, num_models=20, num_epochs=5).fit(df)
    """
    if inspect.isclass(build_model) or not callable(getattr(build_model, "build", build_model)):
        raise ConfigError(
            "from_keras_tuner takes a function of hp, or an instance of a HyperModel; got "
            f"{build_model!r}."
        )
    known = inspect.signature(Estimator).parameters.keys() - {"model"}
    for name in estimator_options.keys() - known:
        raise TypeError(
            f'from_keras_tuner has no option "{name}".{suggestion(name, known)} It takes those of '
            "an Estimator; epochs, data and the metric go to the search."
        )
    # On a copy, since a HyperModel may keep what it builds, which would then be fingerprinted.
    space = make_space(discover(TunerBuilder(copy.deepcopy(build_model), estimator_options)))
    return TunerBuilder(build_model, estimator_options, frozenset(space)), space
