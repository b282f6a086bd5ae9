"""Calling KerasTuner's kind of model with one trial's parameters."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.keras.estimator import Estimator

_PASSED_ON = ("batch_size", "callbacks", "class_weight")
_MOVE_IT = (
    "Cerebro feeds the model itself, so fit may only pass on its data, with batch_size, callbacks "
    "or class_weight, and return the history. Move the rest into the model, or write a builder."
)


@dataclass(frozen=True, eq=False)
class TunerBuilder:
    """A builder that gives its parameters to `source` as a `HyperParameters`."""

    source: Any
    options: Mapping[str, Any]

    def __call__(self, params: Mapping[str, Any]) -> Estimator:
        hp = hyperparameters(params)
        estimator = self.estimator(hp)
        if unknown := [name for name in hp.values if name not in params]:
            warnings.warn(
                f"The model asked for {listed(unknown)}, which the space lacks, and got the "
                "default. To search it, ask for it in every build, at the top of the function.",
                stacklevel=1,
            )
        return estimator

    def estimator(self, hp: Any) -> Estimator:
        """Builds the model, and leaves in `hp` all that it asked for."""
        import keras_tuner

        source, options = self.source, dict(self.options)
        if not isinstance(source, keras_tuner.HyperModel):
            return Estimator(model=source(hp), **options)
        source.declare_hyperparameters(hp)
        model = source.build(hp)
        if type(source).fit is not keras_tuner.HyperModel.fit:
            options |= _options_of_fit(source, hp, model, options)
        return Estimator(model=model, **options)


def hyperparameters(values: Mapping[str, Any]) -> Any:
    try:
        import keras_tuner
    except ImportError as error:
        raise ConfigError(f"This needs KerasTuner: pip install keras-tuner ({error})") from None
    hp = keras_tuner.HyperParameters()
    hp.values.update(values)
    return hp


class _Placeholder:
    """Stands for the data or the history. Any use of it raises."""


def _options_of_fit(source: Any, hp: Any, model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """What a `HyperModel`'s own `fit` would give to `model.fit`, which does not run."""
    data, history = _Placeholder(), _Placeholder()
    parameters = list(inspect.signature(source.fit).parameters.values())[2:]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    given: dict[str, Any] = {
        each.name: data
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    for name, value in {"callbacks": [], **options}.items():
        if name in _PASSED_ON and (takes_any or any(each.name == name for each in parameters)):
            given[name] = value
    signature, name, calls = inspect.signature(model.fit), type(source).__name__, []

    def fit(*args: Any, **kwargs: Any) -> _Placeholder:
        calls.append(signature.bind(*args, **kwargs).arguments)
        return history

    vars(model)["fit"] = fit
    try:
        returned = source.fit(hp, model, **given)
    except (TypeError, AttributeError, KeyError, ValueError) as error:
        raise ConfigError(f"{name}.fit cannot be followed ({error}). {_MOVE_IT}") from error
    finally:
        del vars(model)["fit"]
    if returned is not history or len(calls) != 1:
        raise ConfigError(f"{name}.fit does not return one call of model.fit. {_MOVE_IT}")
    passed = {
        key: value for key, value in calls[0].items() if value is not data and value is not None
    }
    if others := [key for key in passed if key not in (*_PASSED_ON, "verbose")]:
        raise ConfigError(f"{name}.fit sets {listed(others)}. {_MOVE_IT}")
    if "callbacks" not in given and options.get("callbacks"):
        passed["callbacks"] = [*passed.get("callbacks", ()), *options["callbacks"]]
    return {key: value for key, value in passed.items() if key in _PASSED_ON}
