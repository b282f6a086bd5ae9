"""What Keras's objects hold beside their variables' values, for `TravellingState` to carry."""

import json
import pickle
import random
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from typing import Any

import keras
import numpy as np

from cerebro.keras import backends, internals, variables
from cerebro.models import arrays
from cerebro.training.travel.kinds import Attributes, Contents, Fields, Kind, find_kinds, is_within
from cerebro.training.travel.state import TravellingState
from cerebro.usercode.bytecode import names_in

VARIABLES = (keras.Variable, *backends.current().variable_types)
_WITH_VARIABLES = (keras.optimizers.Optimizer, keras.metrics.Metric)
_LIBRARIES = ("keras", "tensorflow", "jax", "jaxlib")
_HARMLESS = (keras.Regularizer, keras.constraints.Constraint, keras.DTypePolicy)


class KerasState(TravellingState):
    """The `TravellingState` of a Keras trial. The values of its variables travel apart.

    Attributes:
        is_strict: Whether to refuse a layer, a metric or a variable that was made after the build.
            A copy of one will do for a callback, but a traced step needs the object itself.
    """

    is_strict = False

    def kinds(self, cls: type) -> Sequence[Kind]:
        if issubclass(cls, keras.callbacks.Callback):
            return (Attributes(skip=lambda name: name == "params"),)  # which an extension changes
        if cls in (np.random.Generator, np.random.RandomState, random.Random):
            return (_Draws(),)
        if not any(is_within(base, _LIBRARIES) for base in cls.__mro__):
            return find_kinds(cls)
        wrapped = internals.find_wrapped_field(cls)
        if wrapped:
            return (_Wrapped(wrapped),)
        container = internals.find_plain_container(cls)
        if container:
            return find_kinds(container)
        is_opaque = is_within(cls, _LIBRARIES[1:]) or cls is keras.KerasTensor
        if is_opaque or not cls.__dictoffset__:
            return ()
        if is_within(cls, _LIBRARIES):
            return (_Settings(cls),)
        return _Settings(cls), _Wrapped("__class__")  # a step reads what its methods name

    def reduce(self, value: Any) -> Any:
        cls, backend = type(value), backends.current()
        if isinstance(value, (keras.Layer, keras.metrics.Metric, *VARIABLES)):
            self._check_copy(value)
        if isinstance(value, _WITH_VARIABLES):
            return _reduce_by_config(value)
        if isinstance(value, keras.Loss):  # Keras's own way needs a get_config
            return object.__new__, (cls,), vars(value)
        if backend.is_tensor(value):
            return keras.ops.convert_to_tensor, (np.asarray(value), value.dtype.name)
        if keras.ops.is_tensor(value) and not isinstance(value, VARIABLES):  # a trace has left it
            return list, ()
        container = internals.find_plain_container(cls)
        return (container, (container(value),)) if container else NotImplemented

    def is_harmless(self, value: Any) -> bool:
        if isinstance(value, type):
            return issubclass(value, _HARMLESS) and internals.is_keras_own(value)
        is_activation = getattr(value, "__module__", "") == keras.activations.relu.__module__
        return is_activation or value is keras.ops.convert_to_tensor

    def _check_copy(self, value: Any) -> None:
        if self.is_strict:
            raise pickle.PicklingError("the model's layers and variables must be the builder's")
        built = set(map(id, self.objects)) if isinstance(value, keras.Layer) else ()
        if any(id(weight) in built for weight in getattr(value, "weights", ())):
            raise pickle.PicklingError("it shares the model's layers, but is not the builder's")


def list_model_roots(model: Any) -> dict[str, Any]:
    """Names the objects from which all that a model computes with is reached."""
    return {"model": model, "layers": internals.all_layers(model), "weights": model.weights}


def dump_model_changes(state: KerasState, model: Any) -> bytes | None:
    """Saves how training has changed the model beside its weights; None if it has not."""
    within = _reach_from_model(state, model)
    content, large = state.save(within, lambda _, key, __: key not in ("optimizer", "loss"))
    loose = variables.read(_list_loose_variables(within))
    if not loose and content == state.save([]).content:
        return None
    return arrays.dumps({"changes": [np.frombuffer(content, "uint8"), *large], "loose": loose})


def load_model_changes(model: Any, stored: bytes, trusted: bool) -> None:
    """Makes those changes in a newly built model. Unless `trusted`, no code of theirs is run."""
    state, groups = KerasState(list_model_roots(model)), arrays.loads(stored)
    content, *large = groups["changes"]
    state.load(content.tobytes(), large, trusted=trusted)
    loose, values = _list_loose_variables(_reach_from_model(state, model)), groups.get("loose", [])
    if variables.fits(loose, values):  # otherwise the model's check rows will tell
        variables.assign(loose, values)


def _reach_from_model(state: KerasState, model: Any) -> list[Any]:
    unused = [getattr(model, name, None) for name in ("optimizer", "loss")]
    return state.reach(list_model_roots(model).values(), unused)


def _list_loose_variables(objects: list[Any]) -> list[Any]:
    """Lists the variables that no layer tracks, such as a `tf.Variable` in an attribute."""
    tracked = [v for each in objects if isinstance(each, keras.Layer) for v in each.variables]
    found = [each for each in objects if isinstance(each, VARIABLES)]
    return variables.group(tracked=tracked, loose=found)["loose"]


class _Settings(Kind):
    """The attributes of one of Keras's objects, less those that Keras keeps for itself.

    A private one counts if a property sets it, or if the user's own subclass names it.
    """

    def __init__(self, cls: type) -> None:
        self._cls = cls
        self._makes_variables = issubclass(
            cls, _WITH_VARIABLES
        )  # which each worker does for itself

    @cached_property
    def _private(self) -> set[str]:
        names = set(internals.PRIVATE_SETTINGS)
        for base in self._cls.__mro__:
            if is_within(base, _LIBRARIES):
                names |= _list_settable_once(base)
                continue
            names |= _list_settable(base)
            for member in vars(base).values():
                if hasattr(member, "__code__"):
                    names.update(names_in(member.__code__))
        return names

    def read(self, value: Any) -> Contents:
        return {
            name: each
            for name, each in vars(value).items()
            if (name[0] != "_" or name in self._private)
            and name not in internals.MACHINERY
            and not (self._makes_variables and _holds_variables(each))
        }

    def write(self, value: Any, contents: Contents) -> None:
        if not self._makes_variables:
            for name in self.read(value).keys() - contents.keys():
                del vars(value)[name]
        vars(value).update(contents)


def _list_settable(cls: type) -> set[str]:
    """Lists the private attributes behind the properties that a class itself lets be set."""
    members = vars(cls).items()
    return {f"_{name}" for name, member in members if isinstance(member, property) and member.fset}


_list_settable_once = cache(_list_settable)  # not for the user's classes, which each build copies


class _Wrapped(Fields):
    """What an object stands for, such as the function behind a `tf.function`, or its class."""

    can_change = False


class _Draws(Kind):
    """A generator's state. It is written in place, since a traced step may hold its methods."""

    is_leaf = True

    def read(self, value: Any) -> Contents:
        state: Any
        if isinstance(value, np.random.Generator):
            state = value.bit_generator.state
        else:
            state = value.getstate() if type(value) is random.Random else value.get_state(False)
        return {"state": json.dumps(state, default=np.ndarray.tolist)}

    def write(self, value: Any, contents: Contents) -> None:
        state = json.loads(contents["state"])
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        elif type(value) is random.Random:
            value.setstate((state[0], tuple(state[1]), state[2]))
        else:
            value.set_state(state)


def _holds_variables(value: Any) -> bool:
    """Whether it is a variable, or a list or a dict for variables. An empty list may be one."""
    if isinstance(value, list) and not value:
        return True
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, list | tuple | dict):
        items = [value]
    return any(isinstance(item, VARIABLES) for item in items)


def _reduce_by_config(value: Any) -> Any:
    """Reduces an optimizer or a metric that was made after the build."""
    cls = type(value)
    settings = _Settings(cls).read(value)
    if isinstance(value, keras.optimizers.Optimizer):
        if value.built:
            raise pickle.PicklingError(
                "it is an optimizer that has trained, and is not the model's"
            )
        return _from_config, (cls, internals.optimizer_config(value)), settings
    config = value.get_config()
    if cls is keras.metrics.MeanMetricWrapper:  # its config has only a name for it
        config["fn"] = internals.get_function(value).func
    return _from_config, (cls, config, [each.numpy() for each in value.variables]), settings


def _from_config(cls: Any, config: dict[str, Any], values: Iterable[Any] = ()) -> Any:
    """Makes a pickled optimizer or metric again. Stored checkpoints name this function."""
    live = callable(config.get("fn") or config.get("learning_rate"))
    made = cls(**config) if live else cls.from_config(config)
    for variable, value in zip(made.variables, values, strict=False):
        variable.assign(value)
    return made
