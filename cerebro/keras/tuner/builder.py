"""Calling KerasTuner's kind of model with one trial's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.keras.estimator import Estimator
from cerebro.keras.tuner.fit_options import read_fit_options
from cerebro.training.estimator import mark_unused


@dataclass(frozen=True, eq=False)
class TunerBuilder:
    """A builder that gives its parameters to `source` as a `HyperParameters`.

    `discovered_names` are those of the parameters that some build is known to ask for.
    """

    source: Any
    options: Mapping[str, Any]
    discovered_names: frozenset[str] = frozenset()

    def __call__(self, params: Mapping[str, Any]) -> Estimator:
        hp = hyperparameters(params)
        estimator = self.estimator(hp)
        if unknown := [name for name in hp.values if name not in params]:
            raise ConfigError(
                f"At {dict(params)}, the model asks for {listed(unknown)}, which the space lacks. "
                "To search it, ask for it at the top of the function, where from_keras_tuner is "
                "sure to find it, or add it to the space. To fix its value, add it as a constant."
            )
        asked = {each.name for each in hp.space if hp.is_active(each)}
        mark_unused(estimator, self.discovered_names.intersection(params) - asked)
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
            options |= read_fit_options(source, hp, model, options)
        return Estimator(model=model, **options)


def hyperparameters(values: Mapping[str, Any]) -> Any:
    try:
        import keras_tuner
    except ImportError as error:
        raise ConfigError(f"This needs KerasTuner: pip install keras-tuner ({error})") from None
    hp = keras_tuner.HyperParameters()
    hp.values.update(values)
    return hp
