"""Pickling callbacks' state, which may refer to layers, variables, metrics and optimizers."""

import io
import pickle
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

import keras

from cerebro.keras import backends, internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.optimizers import optimizers_of
from cerebro.training.shared_objects import KeyPickler, SharedObjects

_VARIABLES = (keras.Variable, *backends.current().variable_types)
_MADE_BY_BUILDER = (
    *_VARIABLES,
    *backends.current().shared_types,
    keras.Layer,
    keras.KerasTensor,
    keras.metrics.Metric,
    keras.optimizers.Optimizer,
    Estimator,
    FunctionType,
    ModuleType,
    type,
)


class KerasObjects(SharedObjects):
    """A Keras trial's shared objects. `variables` are those that only its callbacks have."""

    made_by_builder = _MADE_BY_BUILDER

    def __init__(self, model: Any, callbacks: Iterable[Any], by_name: bool = True) -> None:
        self._model, callbacks = model, list(callbacks)
        known = (*internals.all_layers(model), *model.variables, *model.metrics, *callbacks)
        super().__init__(
            known, [x for c in callbacks for x in (type(c), *vars(c).values())], by_name
        )
        self.variables = [v for v in self.found if isinstance(v, _VARIABLES)]
        for holder in self.found:
            if isinstance(holder, keras.Layer | keras.metrics.Metric):
                self.variables += holder.variables

    def _pickler(self, stream: io.BytesIO, identify: Callable[[Any], Any]) -> KeyPickler:
        return _Pickler(stream, identify, self._model)

    def _identify(self, value: Any) -> Any:
        if isinstance(value, keras.optimizers.Optimizer):
            current = [id(optimizer) for optimizer in optimizers_of(self._model)]
            if id(value) in current:
                return "optimizer", current.index(id(value))
            if value.built:
                return None
        return super()._identify(value)

    def _find(self, key: tuple[str, int]) -> Any:
        return optimizers_of(self._model)[key[1]] if key[0] == "optimizer" else super()._find(key)


class _Pickler(KeyPickler):
    """Pickles optimizers and metrics that are not shared by their configs."""

    def __init__(self, stream: io.BytesIO, identify: Callable[[Any], Any], model: Any) -> None:
        super().__init__(stream, identify)
        self._model = model

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, keras.optimizers.Optimizer):
            if value.built:
                raise pickle.PicklingError("it is an optimizer that the model no longer uses")
            return _from_config, (type(value), internals.optimizer_config(value))
        if isinstance(value, keras.metrics.Metric):
            config = value.get_config()
            if type(value) is keras.metrics.MeanMetricWrapper:  # its config has only a name for it
                config["fn"] = internals.wrapped_function(value)
            return _from_config, (type(value), config, [v.numpy() for v in value.variables])
        if isinstance(value, keras.Layer):
            shared = {id(variable) for variable in self._model.variables}
            if any(id(variable) in shared for variable in value.variables):
                raise pickle.PicklingError(
                    "it shares layers with the model, but was not made in the builder"
                )
        return super().reducer_override(value)


def _from_config(kind: Any, config: dict[str, Any], values: Iterable[Any] = ()) -> Any:
    """Makes a pickled optimizer or metric again.

    Stored checkpoints name this function, so `migrations/pickles.py` must know if it moves.
    """
    live = callable(config.get("fn") or config.get("learning_rate"))
    made = kind(**config) if live else kind.from_config(config)
    for variable, value in zip(made.variables, values, strict=False):
        variable.assign(value)
    return made
