"""Pickling state that refers to a model, for a worker that has its own copy of that model."""

import dis
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import keras
import numpy as np

from cerebro.keras import backends, internals
from cerebro.keras.estimator import Estimator
from cerebro.keras.optimizers import optimizers_of
from cerebro.usercode import moved
from cerebro.usercode.modules import is_library_file, is_own_name, nested_code
from cerebro.usercode.shipping import CodePickler

_LARGEST_GLOBAL = 1 << 20
_SHARED = "landmark"  # the stored tag of a shared object's number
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


class SharedObjects:
    """Objects that every build of a trial makes, numbered alike. Only the number is pickled.

    A function is one of them too. Its closure and the globals that it may change hold state, so
    they are listed in `cells`, whose contents are pickled.
    """

    def __init__(self, model: Any, callbacks: Iterable[Any]) -> None:
        self._model = model
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self.cells: list[tuple[str, Cell]] = []
        self._globals: set[tuple[int, str]] = set()
        callbacks = list(callbacks)
        for known in (*internals.all_layers(model), *model.variables, *model.metrics, *callbacks):
            self._mark(known)
        own_count = len(self._objects)
        for callback in callbacks:
            self._discover(type(callback))
            for value in vars(callback).values():
                self._discover(value)
        found = self._objects[own_count:]
        self.variables = [v for v in found if isinstance(v, _VARIABLES)]
        for holder in found:
            if isinstance(holder, keras.Layer | keras.metrics.Metric):
                self.variables += holder.variables

    def dumps(self, value: Any) -> bytes:
        stream = io.BytesIO()
        _Pickler(stream, self._identify, self._model).dump(value)
        return stream.getvalue()

    def loads(self, content: bytes) -> Any:
        return _Unpickler(io.BytesIO(content), self._find).load()

    def _identify(self, value: Any) -> Any:
        """The key to pickle in place of `value`; None if it is pickled itself."""
        if isinstance(value, keras.optimizers.Optimizer):
            current = [id(optimizer) for optimizer in optimizers_of(self._model)]
            if id(value) in current:
                return "optimizer", current.index(id(value))
        number = self._numbers.get(id(value))
        if isinstance(value, keras.optimizers.Optimizer) and value.built:
            return None
        return None if number is None else (_SHARED, number)

    def _find(self, key: tuple[str, int]) -> Any:
        return (optimizers_of(self._model) if key[0] == "optimizer" else self._objects)[key[1]]

    def _mark(self, value: Any) -> bool:
        if id(value) in self._numbers:
            return False
        self._numbers[id(value)] = len(self._objects)
        self._objects.append(value)
        return True

    def _discover(self, root: Any) -> None:
        """Numbers the shared objects that `root` reaches.

        A pickler does the walking, so that exactly what would be pickled is found.
        """
        new = []

        def note(value: Any) -> int | None:
            if isinstance(value, FunctionType) and is_library_file(value.__code__.co_filename):
                return 0
            if isinstance(value, type) and not is_own_name(value.__module__):
                return 0
            if isinstance(value, _MADE_BY_BUILDER) and self._mark(value):
                new.append(value)
            return 0 if id(value) in self._numbers else None

        try:
            _Pickler(io.BytesIO(), note, self._model).dump(root)
        except Exception:  # it is named and refused when the state is first packed
            return
        for value in new:
            if isinstance(value, type):
                for member in (*value.__bases__, *vars(value).values()):
                    if isinstance(member, FunctionType | type):
                        self._discover(member)
            elif isinstance(value, FunctionType):
                self._discover_closure(value)
                self._discover_globals(value)

    def _discover_closure(self, function: FunctionType) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if self._mark(cell):
                self.cells.append((f'the variable "{name}" of {function.__name__}', cell))
                for content in contents(cell):
                    self._discover(content)

    def _discover_globals(self, function: FunctionType) -> None:
        space = function.__globals__
        steps = [s for code in nested_code(function.__code__) for s in dis.get_instructions(code)]
        for step in steps:
            name = step.argval
            if (
                step.opname not in ("LOAD_GLOBAL", "STORE_GLOBAL")
                or (id(space), name) in self._globals
            ):
                continue
            value = space.get(name)
            if isinstance(value, FunctionType):
                self._discover(value)
            elif step.opname == "STORE_GLOBAL" or _may_be_state(value):
                self._globals.add((id(space), name))
                self.cells.append(
                    (f'the global "{name}" of {function.__name__}', _Global(space, name))
                )
                self._discover(value)


class _Global:
    """A module's variable, in the guise of a closure's."""

    def __init__(self, space: dict[str, Any], name: str) -> None:
        self._space = space
        self._name = name

    @property
    def cell_contents(self) -> Any:
        if self._name not in self._space:
            raise ValueError(self._name)
        return self._space[self._name]

    @cell_contents.setter
    def cell_contents(self, value: Any) -> None:
        self._space[self._name] = value


Cell = CellType | _Global


def _may_be_state(value: Any) -> bool:
    """Whether a global's value is to be carried between hops.

    A large container is taken for data, which would slow every hop.
    """
    own = is_own_name(type(value).__module__) and not isinstance(value, _MADE_BY_BUILDER)
    if not (own or isinstance(value, list | dict | set | deque | SimpleNamespace | np.ndarray)):
        return False
    stream = io.BytesIO()
    try:
        CodePickler(stream).dump(value)
    except Exception:  # it is named and refused when the state is first packed
        return True
    return stream.tell() <= _LARGEST_GLOBAL


def contents(cell: Cell) -> list[Any]:
    """The cell's value in a list, which is empty if it has none."""
    try:
        return [cell.cell_contents]
    except ValueError:  # not assigned yet
        return []


class _Pickler(CodePickler):
    """Pickles shared objects as their keys, and other optimizers and metrics by their configs."""

    def __init__(self, stream: io.BytesIO, identify: Callable[[Any], Any], model: Any) -> None:
        super().__init__(stream)
        self._identify = identify
        self._model = model

    def persistent_id(self, value: Any) -> Any:
        return self._identify(value)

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
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise pickle.PicklingError("it is a file")
        return super().reducer_override(value)


class _Unpickler(moved.Unpickler):
    """Finds each shared object in this process's own build."""

    def __init__(self, stream: io.BytesIO, find: Callable[[Any], Any]) -> None:
        super().__init__(stream)
        self._find = find

    def persistent_load(self, key: Any) -> Any:
        return self._find(key)


def _from_config(kind: Any, config: dict[str, Any], values: Iterable[Any] = ()) -> Any:
    """Makes a pickled optimizer or metric again.

    Stored checkpoints name this function, so `usercode/moved.py` must know if it moves.
    """
    live = callable(config.get("fn") or config.get("learning_rate"))
    made = kind(**config) if live else kind.from_config(config)
    for variable, value in zip(made.variables, values, strict=False):
        variable.assign(value)
    return made
