"""Changes that callbacks make to a model beyond its variables, recorded for other workers."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import keras

from cerebro.errors import ConfigError
from cerebro.keras import internals
from cerebro.keras.hooks.pickling import KerasObjects
from cerebro.keras.optimizers import optimizers_of

_SETTING = (
    bool,
    int,
    float,
    str,
    type(None),
    FunctionType,
    keras.Regularizer,
    keras.constraints.Constraint,
    keras.optimizers.Optimizer,
    keras.optimizers.schedules.LearningRateSchedule,
)
_PLAIN = (int, float, str, list, type(None))
_PARTS = (keras.Regularizer, keras.constraints.Constraint, keras.Loss)
_NOT_SETTINGS = (
    "compile",
    "built",
    "compiled",
    "stop_training",
    "stop_evaluating",
    "stop_predicting",
)

Flags = tuple[list[bool], list[bool]]


class Edits:
    """A log of recompiles, freezes and changed attributes. Each makes the traced step stale."""

    def __init__(self, model: Any, shared: KerasObjects) -> None:
        self.log: list[bytes] = []
        self._model = model
        self._shared = shared
        self._layers = internals.all_layers(model)
        self._as_built = list(map(_settings_of, self._layers))

    def changed_settings(self) -> list[tuple[int, dict[str, Any]]]:
        """The numbers and texts that differ from the builder's, each with its layer's number."""
        found = []
        for number, layer in enumerate(self._layers):
            plain = {k: v for k, v in _settings_of(layer).items() if isinstance(v, _PLAIN)}
            if own := {k: v for k, v in plain.items() if self._as_built[number].get(k, v) != v}:
                found.append((number, own))
        return found

    def flags(self) -> Flags:
        """Which layers, and which weights, are trainable."""
        layers = [internals.is_trainable(layer) for layer in self._layers]
        return layers, [bool(weight.trainable) for weight in self._model.weights]

    def set_flags(self, flags: Flags) -> None:
        """Freezes and thaws to match `flags`, and logs that as an edit of this trial's own."""
        if flags != self.flags() and len(flags[0]) == len(self._layers):
            self._record("flags", flags)
            self._apply("flags", flags)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Logs the edits that are made to the model within the block."""
        model, flags, compile_model = self._model, self.flags(), self._model.compile
        settings = self._settings()

        def recording_compile(*args: Any, **kwargs: Any) -> None:
            nonlocal settings
            self._record_settings(settings)
            self._record("compile", (args, kwargs))
            compile_model(*args, **kwargs)
            settings = self._settings()

        vars(model)["compile"] = recording_compile
        try:
            yield
        finally:
            del vars(model)["compile"]
        self._record_settings(settings)
        if self.flags() != flags:
            self._record("flags", self.flags())

    def catch_up(self, log: Sequence[bytes]) -> None:
        """Make the edits that other workers have added to the log."""
        for edit in log[len(self.log) :]:
            self._apply(*self._shared.loads(edit))
            self.log.append(edit)

    def _holders(self) -> list[Any]:
        """The objects whose settings may be edited. Each comes after those that contain it."""
        owners = [*self._layers, *self._model.weights]
        attributes = [value for owner in owners for value in vars(owner).values()]
        attributes += keras.tree.flatten(self._model.loss if self._model.compiled else [])
        parts = [value for value in attributes if isinstance(value, _PARTS)]
        return [*owners, *optimizers_of(self._model), *parts]

    def _settings(self) -> list[tuple[Any, dict[str, Any]]]:
        return [(holder, _settings_of(holder)) for holder in self._holders()]

    def _record_settings(self, before: list[tuple[Any, dict[str, Any]]]) -> None:
        # Last first: holders are numbered as they were before an earlier one's edit replaced them.
        for number, (holder, old) in reversed(list(enumerate(before))):
            for name, value in _settings_of(holder).items():
                if name not in old or not (old[name] is value or old[name] == value):
                    self._record_setting(number, name, value)

    def _record_setting(self, number: int, name: str, value: Any) -> None:
        if isinstance(value, keras.optimizers.Optimizer):  # other workers have yet to make it
            self._record("optimizer", (number, name, type(value), value.get_config()))
        else:
            self._record("set", (number, name, value))

    def _record(self, kind: str, detail: Any) -> None:
        try:
            self.log.append(self._shared.dumps((kind, detail)))
        except (pickle.PicklingError, TypeError, NotImplementedError) as error:
            raise ConfigError(
                f"A callback changed the model in a way that cannot travel to other workers "
                f"({kind}: {error}). Use a new optimizer, and picklable losses and metrics."
            ) from error

    def _apply(self, kind: str, detail: Any) -> None:
        if kind == "compile":
            self._model.compile(*detail[0], **detail[1])
        elif kind == "set":
            number, name, value = detail
            setattr(self._holders()[number], name, value)
        elif kind == "optimizer":
            number, name, optimizer_class, config = detail
            setattr(self._holders()[number], name, optimizer_class.from_config(config))
        else:
            apply_flags(self._model, detail)


def apply_flags(model: Any, flags: Flags) -> None:
    for layer, trainable in zip(internals.all_layers(model), flags[0], strict=True):
        internals.set_trainable_alone(layer, trainable)
    for weight, trainable in zip(model.weights, flags[1], strict=True):
        weight.trainable = trainable


def _settings_of(holder: Any) -> dict[str, Any]:
    if isinstance(holder, keras.Variable):
        return {"regularizer": holder.regularizer, "constraint": holder.constraint}
    settings = {
        name: list(value) if isinstance(value, list) else value
        for name, value in vars(holder).items()
        if (isinstance(value, _SETTING) or _is_numbers(value))
        and not name.startswith("_")
        and name not in _NOT_SETTINGS
        and not name.endswith("_function")
    }
    if isinstance(holder, keras.optimizers.Optimizer) and (rate := internals.schedule_of(holder)):
        settings["learning_rate"] = rate
    return settings


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value)
