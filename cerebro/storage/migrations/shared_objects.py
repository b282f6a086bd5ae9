"""Reading the pickles in sidecars of formats 1 and 2, which know a build's objects by number."""

import dis
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cerebro.storage.migrations import pickles
from cerebro.training.frozen.weights import FrozenWeights
from cerebro.usercode.modules import is_library_file, is_own_cache, is_own_name, nested_code
from cerebro.usercode.shipping import CodePickler

_LARGEST_GLOBAL = 1 << 20


class SharedObjects:
    """The objects of a fresh build, numbered as those formats did.

    A function is one of them too. Its closure and the globals that it may change hold state, so
    they are listed in `cells`, whose contents are pickled.

    Args:
        known: Shared objects, in an order that is the same in every build.
        roots: Whatever these reach is shared too, if its type is in `made_by_builder`.

    Attributes:
        found: The shared objects that only the roots reach.
        frozen: Where to find a copy of a frozen weight, which was pickled as its digest.
    """

    made_by_builder: tuple[type, ...] = (FunctionType, ModuleType, type)
    mutable: tuple[type, ...] = (list, dict, set, deque, SimpleNamespace, np.ndarray)
    """The libraries' types whose objects are state, where a function has one as a global."""
    frozen: FrozenWeights | None = None

    def __init__(self, known: Iterable[Any], roots: Iterable[Any]) -> None:
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self.cells: list[CellType | _Global] = []
        self._globals: set[tuple[int, str]] = set()
        for value in known:
            self._mark(value)
        count = len(self._objects)
        for root in roots:
            self._discover(root)
        self.found = self._objects[count:]

    def loads(self, content: bytes) -> Any:
        return _Unpickler(io.BytesIO(content), self._find).load()

    def fill_cells(self, values: Iterable[list[Any]]) -> None:
        """Takes the value of each of `cells`, in a list that is empty if it had none."""
        for cell, own in zip(self.cells, values, strict=True):
            for value in own:
                cell.cell_contents = value

    def _pickler(self, stream: io.BytesIO, identify: Callable[[Any], Any]) -> "KeyPickler":
        return KeyPickler(stream, identify)

    def _find(self, key: tuple[str, Any]) -> Any:
        if key[0] == "frozen":
            assert self.frozen is not None
            return self.frozen.fetch_copy(key[1])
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
                return 0
            if isinstance(value, self.made_by_builder) and self._mark(value):
                new.append(value)
            return 0 if id(value) in self._numbers else None

        try:
            self._pickler(io.BytesIO(), note).dump(root)
        except Exception:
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
        for cell in function.__closure__ or ():
            if self._mark(cell):
                self.cells.append(cell)
                with suppress(ValueError):  # not assigned yet
                    self._discover(cell.cell_contents)

    def _discover_globals(self, function: FunctionType) -> None:
        space = function.__globals__
        steps = [s for code in nested_code(function.__code__) for s in dis.get_instructions(code)]
        steps = [step for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
        for step in steps:
            name = step.argval
            if (id(space), name) in self._globals:
                continue
            value = space.get(name)
            if isinstance(value, FunctionType):
                self._discover(value)
            elif step.opname == "STORE_GLOBAL" or _may_be_state(value, self):
                self._globals.add((id(space), name))
                self.cells.append(_Global(space, name))
                self._discover(value)


class _Global:
    """A module's variable, in the guise of a closure's."""

    def __init__(self, space: dict[str, Any], name: str) -> None:
        self._space = space
        self._name = name

    def _assign(self, value: Any) -> None:
        self._space[self._name] = value

    cell_contents = property(fset=_assign)


def _may_be_state(value: Any, shared: SharedObjects) -> bool:
    """Whether a global's value was carried between hops. A large one was taken for data."""
    own = is_own_name(type(value).__module__) and not isinstance(value, shared.made_by_builder)
    if not (own or isinstance(value, shared.mutable)):
        return False
    stream = io.BytesIO()
    try:
        CodePickler(stream).dump(value)
    except Exception:
        return True
    return stream.tell() <= _LARGEST_GLOBAL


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
