"""Pickling a trial's changes, with references in place of built objects and large arrays."""

import ast
import io
import marshal
import pickle
import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.models.frozen import digest_weight
from cerebro.storage.migrations import pickles
from cerebro.training.travel.walking import IN_A_SET, is_importable
from cerebro.usercode.shipping import CodePickler

_LEAST_APART = 16 << 10  # bytes; a smaller array lies within the pickle
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__")


@dataclass
class Buffer:
    """An array that is copied neither on saving nor on loading, such as a tensor's values."""

    array: Array


class StatePickler(CodePickler):
    """Pickles what was made after the build by value, and what the build made by its path.

    Args:
        stream: Where the pickles go. They share one memo, and so are read back in order.
        paths: Those of the built objects, by their ids.
        namespaces: For the id of a module's globals, a built function that has them.
        digests: Those of stored frozen weights. A copy of one is pickled as its digest, or a
            callback that keeps the best weights would carry the whole base.
        reduce: A framework's own way to pickle an object, or NotImplemented.

    Attributes:
        arrays: The large ones, to which the pickles refer by number.
    """

    def __init__(
        self,
        stream: io.BytesIO,
        paths: Mapping[int, str],
        namespaces: Mapping[int, FunctionType],
        digests: Collection[str],
        reduce: Callable[[Any], Any],
    ) -> None:
        super().__init__(stream)
        self.arrays: list[Array] = []
        self._paths, self._namespaces = paths, namespaces
        self._digests, self._reduce = digests, reduce
        self._met: dict[int, tuple[Any, tuple[Any, ...]]] = {}

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        path = self._paths.get(value if cls is int else id(value))
        if path is not None:
            if IN_A_SET in path:
                raise pickle.PicklingError("only a set holds it, so no other worker can find it")
            return "id" if cls is int else "built", path  # as in {id(parameter): average}
        if cls is Buffer or (cls is np.ndarray and _is_storable(value)):
            if id(value) not in self._met:
                self._met[id(value)] = value, self._place(value)
            return self._met[id(value)][1]
        return None

    def reducer_override(self, value: Any) -> Any:
        reduced = self._reduce(value)
        if reduced is not NotImplemented:
            return reduced
        cls = type(value)
        if cls is FunctionType and not is_importable(value):
            return self._reduce_function(value)
        if cls is CodeType:
            return _load_code, (sys.version_info[:2], marshal.dumps(value))
        if cls is CellType:
            with suppress(ValueError):  # an empty one has no contents
                return _make_cell, (), {"cell_contents": value.cell_contents}, None, None, _fill
            return _make_cell, ()
        if cls is weakref.ref:
            return _refer_weakly, (value(),)
        if issubclass(cls, io.IOBase) and cls not in (io.BytesIO, io.StringIO):
            if value not in (sys.stdout, sys.stderr):
                raise pickle.PicklingError("it is a file")
            return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
        return super().reducer_override(value)

    def _place(self, value: Buffer | Array) -> tuple[str, Any]:
        """An array's description, and its bytes, its digest or its number in `arrays`."""
        array = value.array if isinstance(value, Buffer) else value.copy()
        text = f"{type(value).__name__} {len(self._met)} {array.dtype.str} {array.shape}"
        if array.nbytes < _LEAST_APART:
            return text, array.tobytes()
        digest = digest_weight(array) if self._digests else ""
        if digest in self._digests:
            return text, digest
        self.arrays.append(array)
        return text, len(self.arrays) - 1

    def _reduce_function(self, function: FunctionType) -> Any:
        """Keeps the cells and the globals that it shares with others, which cloudpickle copies."""
        space = function.__globals__
        home = self._namespaces.get(id(space)) or sys.modules.get(space.get("__name__", ""))
        if home is None or _find_globals(home) is not space:
            return super().reducer_override(function)
        state = {name: getattr(function, name) for name in _FUNCTION_FIELDS} | vars(function)
        arguments = function.__code__, home, function.__closure__
        return _make_function, arguments, state, None, None, _fill


def _is_storable(array: Array) -> bool:
    return array.dtype.kind in "biuf" and array.itemsize <= 8 and array.dtype.isnative


def _find_globals(home: FunctionType | ModuleType) -> dict[str, Any]:
    return home.__globals__ if isinstance(home, FunctionType) else vars(home)


# Stored checkpoints name the next five functions.


def _load_code(python: tuple[int, int], content: bytes) -> Any:
    if python != sys.version_info[:2]:
        raise ConfigError(
            f"The trial made a function as it trained, and only Python {python[0]}.{python[1]} "
            "can run that."
        )
    return marshal.loads(content)


def _make_function(code: CodeType, home: FunctionType | ModuleType, cells: Any) -> FunctionType:
    return FunctionType(code, _find_globals(home), closure=cells)


def _make_cell() -> CellType:
    return CellType()


def _fill(value: Any, attributes: dict[str, Any]) -> None:
    for name, attribute in attributes.items():
        setattr(value, name, attribute)


def _refer_weakly(target: Any) -> Any:
    return weakref.ref(set() if target is None else target)


_DATA = (
    *(bytearray, complex, dict, float, frozenset, int, list, range, set, slice),
    *(Counter, OrderedDict, SimpleNamespace, defaultdict, deque, np.dtype, random.Random),
    _refer_weakly,
    np.float64().__reduce__()[0],
)


class StateUnpickler(pickles.Unpickler):
    """Finds each built object in this process's own build.

    Args:
        stream: What a `StatePickler` wrote.
        built: The built objects, by their paths.
        arrays: The pickler's.
        fetch: Gives the frozen weight that has a digest.
    """

    def __init__(
        self,
        stream: io.BytesIO,
        built: Mapping[str, Any],
        arrays: Sequence[Array],
        fetch: Callable[[str], Array],
    ) -> None:
        super().__init__(stream)
        self._built, self._arrays, self._fetch = built, arrays, fetch
        self._met: dict[str, Array] = {}

    def persistent_load(self, key: Any) -> Any:
        if key[0] in ("built", "id"):
            if key[1] not in self._built:
                raise ConfigError(
                    f"The trial's state refers to {key[1]}, which the builder has not made here. "
                    "A builder must make the same objects whenever it gets the same parameters. "
                    "If this is a clone whose parameters leave that out, clone it without weights."
                )
            return self._built[key[1]] if key[0] == "built" else id(self._built[key[1]])
        text, source = key
        if text not in self._met:
            name, _, dtype, shape = text.split(" ", 3)
            if not isinstance(source, bytes):
                source = self._fetch(source) if isinstance(source, str) else self._arrays[source]
            array = np.frombuffer(source, dtype).reshape(_parse_shape(shape))
            self._met[text] = array if name == Buffer.__name__ else array.copy()
        return self._met[text]


_parse_shape = lru_cache(maxsize=1024)(ast.literal_eval)


class Withheld:
    """Stands for code, and for an object that code would have made, where none may be run."""

    ADVICE = (
        "As it trained, this model got a hook, a function or another object that only a pickle "
        "can hold, and load_result runs no code from a store. Run the search again under its "
        "name: it trains nothing, and its result has the model."
    )

    def __init__(self, *arguments: Any, **keywords: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, elements: Any) -> None: ...

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ConfigError(self.ADVICE)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # as when a model that never uses it is copied
            raise AttributeError(name)
        raise ConfigError(self.ADVICE)


class DataUnpickler(StateUnpickler):
    """Runs no code that a pickle names or holds, but for plain data's and what `admits` accepts.

    Attributes:
        admits: Says whether a class, a function or another object does no harm, however it is used.
        has_withheld: Whether a `Withheld` has been put in the place of anything.
    """

    admits: Callable[[Any], bool]
    has_withheld = False

    def find_class(self, module: str, name: str) -> Any:
        return self._screen(getattr(sys.modules.get(module), "__dict__", {}).get(name))

    def persistent_load(self, key: Any) -> Any:
        found = super().persistent_load(key)
        return self._screen(found) if callable(found) or isinstance(found, ModuleType) else found

    def _screen(self, found: Any) -> Any:
        is_generator = str(getattr(found, "__module__", "")).startswith("numpy.random.")
        if is_generator or any(found is each for each in _DATA) or self.admits(found):
            return found
        self.has_withheld = True
        return Withheld
