"""Pickling state that refers to a model, for a worker that has its own copy of that model."""

import dis
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cerebro.storage.migrations import pickles
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.usercode.digest import written_members
from cerebro.usercode.modules import is_library_file, is_own_cache, is_own_name, nested_code
from cerebro.usercode.shipping import CodePickler

_LARGEST_GLOBAL = 1 << 20
_SHARED = "landmark"  # the stored tag of a shared object's number
_FROZEN = "frozen"


class SharedObjects:
    """Objects that every build of a trial makes, numbered alike. Only the number is pickled.

    A function is one of them too. Its closure and the globals that it may change hold state, so
    they are listed in `cells`, whose contents are pickled.

    Args:
        known: Shared objects, in an order that is the same in every build.
        roots: Whatever these reach is shared too, if its type is in `made_by_builder`.
        by_name: Whether to number them in the order of their names, which every Python agrees on.
            Formats 1 and 2 go by the bytecode's order.

    Attributes:
        found: The shared objects that only the roots reach.
        frozen: If set, a copy of a frozen weight is pickled as a reference. A callback that keeps
            the best weights would otherwise carry the whole base.
    """

    made_by_builder: tuple[type, ...] = (FunctionType, ModuleType, type)
    mutable: tuple[type, ...] = (list, dict, set, deque, SimpleNamespace, np.ndarray)
    """The libraries' types whose objects are state, where a function has one as a global."""
    frozen: FrozenWeights | None = None

    def __init__(self, known: Iterable[Any], roots: Iterable[Any], by_name: bool) -> None:
        self._by_name = by_name
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self.cells: list[tuple[str, Cell]] = []
        self._globals: set[tuple[int, str]] = set()
        self._caches: list[Any] = []
        for value in known:
            self._mark(value)
        count = len(self._objects)
        for root in roots:
            self._discover(root)
        self.found = self._objects[count:]
        for value in self._caches:  # last, since formats 1 and 2 gave them no number
            self._mark(value)

    def dumps(self, value: Any) -> bytes:
        stream = io.BytesIO()
        self._pickler(stream, self._identify).dump(value)
        return stream.getvalue()

    def loads(self, content: bytes) -> Any:
        return _Unpickler(io.BytesIO(content), self._find).load()

    def fill_cells(self, values: Iterable[list[Any]]) -> None:
        """Takes the `contents` that each of `cells` had in another build."""
        for (_, cell), own in zip(self.cells, values, strict=True):
            for value in own:
                cell.cell_contents = value

    def culprit(self, owners: Iterable[Any]) -> str:
        """The name of the first of their attributes, or of the cells, that cannot be pickled."""
        parts = [
            (f"{type(owner).__name__}.{name}", value)
            for owner in owners
            for name, value in vars(owner).items()
        ]
        for name, value in parts + [(name, contents(cell)) for name, cell in self.cells]:
            try:
                self.dumps(value)
            except Exception:
                return str(name)
        return "their state"

    def _pickler(self, stream: io.BytesIO, identify: Callable[[Any], Any]) -> "KeyPickler":
        return KeyPickler(stream, identify)

    def _identify(self, value: Any) -> Any:
        """The key to pickle in place of `value`; None if it is pickled itself."""
        number = self._numbers.get(id(value))
        if number is not None:
            return _SHARED, number
        plain = type(value) is np.ndarray and value.dtype.kind in "fiu"
        digest = self.frozen.reference_to(value) if self.frozen and plain else None
        return digest and (_FROZEN, digest)

    def _find(self, key: tuple[str, Any]) -> Any:
        if key[0] == _FROZEN:
            assert self.frozen is not None
            return self.frozen.copy_of(key[1])
        return self._objects[key[1]]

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
            if is_own_cache(value):
                self._caches.append(value)
                return 0
            if isinstance(value, self.made_by_builder) and self._mark(value):
                new.append(value)
            return 0 if id(value) in self._numbers else None

        try:
            self._pickler(io.BytesIO(), note).dump(root)
        except Exception:  # it is named and refused when the state is first packed
            return
        for value in new:
            if isinstance(value, type):
                members = written_members(value) if self._by_name else vars(value)
                for member in (*value.__bases__, *members.values()):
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
        steps = [step for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
        if self._by_name:
            steps.sort(key=lambda step: (step.argval, step.opname))
        for step in steps:
            name = step.argval
            if (id(space), name) in self._globals:
                continue
            value = space.get(name)
            if isinstance(value, FunctionType):
                self._discover(value)
            elif step.opname == "STORE_GLOBAL" or _may_be_state(value, self):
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


def _may_be_state(value: Any, shared: SharedObjects) -> bool:
    """Whether a global's value is to be carried between hops.

    A large container is taken for data, which would slow every hop.
    """
    own = is_own_name(type(value).__module__) and not isinstance(value, shared.made_by_builder)
    if not (own or isinstance(value, shared.mutable)):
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


class KeyPickler(CodePickler):
    """Pickles shared objects as their keys."""

    def __init__(self, stream: io.BytesIO, identify: Callable[[Any], Any]) -> None:
        super().__init__(stream)
        self._identify = identify

    def persistent_id(self, value: Any) -> Any:
        return self._identify(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, io.IOBase) and not isinstance(value, io.BytesIO | io.StringIO):
            raise pickle.PicklingError("it is a file")
        return super().reducer_override(value)


class _Unpickler(pickles.Unpickler):
    """Finds each shared object in this process's own build."""

    def __init__(self, stream: io.BytesIO, find: Callable[[Any], Any]) -> None:
        super().__init__(stream)
        self._find = find

    def persistent_load(self, key: Any) -> Any:
        return self._find(key)
