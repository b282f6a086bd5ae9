"""The ways in which Python's objects hold state, and how each is read and written."""

import dis
import io
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from operator import is_
from threading import Thread
from types import (
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import cloudpickle
import numpy as np

from cerebro.usercode.modules import is_own, is_own_name, nested_code

Contents = dict[Any, Any]
"""What an object holds directly: a dict's items, a list's by position, or attributes by name."""

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, CodeType})

OF_THE_PROCESS = (
    *("asyncio", "concurrent", "logging", "multiprocessing", "os", "queue", "threading"),
    *("http", "socket", "urllib3"),
    *("cerebro.backend", "cerebro.data", "cerebro.storage", "cerebro.tune", "cerebro.worker"),
    *("pyarrow", "datasets.arrow_dataset"),  # which are immutable
    "tokenizers",  # whose padding and truncation every call sets anew
)
_ABSENT = object()


class Kind:
    """One way in which an object holds state. An object may have several, or none.

    Attributes:
        can_change: False if the contents are fixed when the object is made.
        can_travel: False if a change can be seen, but cannot be made in another process.
        is_global: Whether the contents belong to the user's modules, and not to one build.
        is_leaf: Whether the contents are a copy of values, and lead to no other object.
    """

    can_change = can_travel = True
    is_global = is_leaf = False

    def read(self, value: Any) -> Contents:
        raise NotImplementedError

    def write(self, value: Any, contents: Contents) -> None:
        """Gives the object exactly these contents, in place."""
        raise NotImplementedError

    def differs(self, value: Any, contents: Contents) -> bool:
        """False only if the object certainly has these contents. It runs for all, at every hop."""
        return _differ(self.read(value), contents)


def is_same(one: Any, other: Any) -> bool:
    """Whether two entries are one object, or are equal and immutable."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) in SCALARS and one == other


def _differ(one: Contents, other: Contents) -> bool:
    if len(one) != len(other):
        return True
    return not (all(map(is_, one.values(), other.values())) and all(map(is_, one, other)))


# Containers


class Items(Kind):
    """A dict's items. A subclass's own methods are passed by, since they may refuse a write."""

    def __init__(self, base: Any) -> None:
        self._base = base

    def read(self, value: Any) -> Contents:
        return dict(self._base.items(value))

    def write(self, value: Any, contents: Contents) -> None:
        self._base.clear(value)
        for key, entry in contents.items():
            self._base.__setitem__(value, key, entry)

    def differs(self, value: Any, contents: Contents) -> bool:
        return _differ(value if type(value) is self._base else self.read(value), contents)


class Elements(Kind):
    """The elements of a list or a deque."""

    def __init__(self, base: Any) -> None:
        self._base = base

    def read(self, value: Any) -> Contents:
        return dict(enumerate(self._base.__iter__(value)))

    def write(self, value: Any, contents: Contents) -> None:
        self._base.clear(value)
        self._base.extend(value, contents.values())

    def differs(self, value: Any, contents: Contents) -> bool:
        elements = self._base.__iter__(value)
        return len(value) != len(contents) or not all(map(is_, elements, contents.values()))


class Members(Kind):
    """The members of a set."""

    def read(self, value: Any) -> Contents:
        return dict.fromkeys(value)

    def write(self, value: Any, contents: Contents) -> None:
        set.clear(value)
        set.update(value, contents)

    def differs(self, value: Any, contents: Contents) -> bool:
        return len(value) != len(contents) or not set.issuperset(value, contents)


class ArrayValues(Kind):
    """The values of a NumPy array. They are written in place, so that its views follow."""

    is_leaf = True

    def read(self, value: Any) -> Contents:
        return {"values": value.copy()} if value.flags.writeable else {}

    def write(self, value: Any, contents: Contents) -> None:
        value[...] = contents["values"]

    def differs(self, value: Any, contents: Contents) -> bool:
        return bool(contents) and not _have_same_bits(value, contents["values"])


def _have_same_bits(one: Any, other: Any) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype.names:  # between its fields lie bytes that nothing has set
        return all(_have_same_bits(one[name], other[name]) for name in one.dtype.names)
    if one.dtype.kind not in "biuf":
        return bool(one.tobytes() == other.tobytes())
    bits = f"u{min(one.itemsize, 8)}"
    return np.array_equal(one.ravel().view(bits), other.ravel().view(bits))


# Attributes and variables


class Attributes(Kind):
    """An object's `__dict__` and its class, but for the attributes whose names `skip` accepts."""

    def __init__(self, skip: Callable[[str], bool] | None = None) -> None:
        self._skip = skip

    def read(self, value: Any) -> Contents:
        contents = {**vars(value), "__class__": type(value)}
        if self._skip:
            return {name: each for name, each in contents.items() if not self._skip(name)}
        return contents

    def write(self, value: Any, contents: Contents) -> None:
        own, attributes = vars(value), dict(contents)
        wanted = attributes.pop("__class__", type(value))
        if wanted is not type(value):
            object.__setattr__(value, "__class__", wanted)
        if self._skip:
            attributes |= {name: each for name, each in own.items() if self._skip(name)}
        if list(own) != list(attributes):  # otherwise another thread might find it empty
            own.clear()
        own.update(attributes)


class Fields(Kind):
    """The attributes of these names, such as slots, which may be unset."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def read(self, value: Any) -> Contents:
        contents = {}
        for name in self._names:
            with suppress(AttributeError, ValueError):  # the second is an empty cell's
                contents[name] = getattr(value, name)
        return contents

    def write(self, value: Any, contents: Contents) -> None:
        present = self.read(value)
        for name in present.keys() - contents.keys():
            self._delete(value, name)
        for name, entry in contents.items():
            if present.get(name, _ABSENT) is not entry:
                self._set(value, name, entry)

    def _set(self, value: Any, name: str, entry: Any) -> None:
        object.__setattr__(value, name, entry)

    def _delete(self, value: Any, name: str) -> None:
        object.__delattr__(value, name)


class Partial(Kind):
    """The function and the arguments of a `functools.partial`."""

    def read(self, value: Any) -> Contents:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}

    def write(self, value: Any, contents: Contents) -> None:
        value.__setstate__((*contents.values(), vars(value)))


class Closure(Kind):
    """A function's cells, by their variables' names, and the user's modules that it imports."""

    can_change = False

    def read(self, value: Any) -> Contents:
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        if not is_own_function(value):
            return cells
        modules = {name: sys.modules.get(name) for name in _list_names(value.__code__, "IMPORT")}
        return {name: module for name, module in modules.items() if is_own(module)} | cells


class Globals(Fields):
    """The variables of the user's module that a function names."""

    is_global = True

    def read(self, value: Any) -> Contents:
        space = value.__globals__
        names = _list_names(value.__code__, "GLOBAL") if is_own_function(value) else ()
        return {name: space[name] for name in names if name in space}

    def _set(self, value: Any, name: str, entry: Any) -> None:
        value.__globals__[name] = entry

    def _delete(self, value: Any, name: str) -> None:
        del value.__globals__[name]


class Namespace(Fields):
    """The members of one of the user's modules or classes, less those that Python keeps there.

    `__init__` is left out too: it has done its work, and often names the data.
    """

    is_global = True

    def read(self, value: Any) -> Contents:
        members = {"__bases__": value.__bases__} if isinstance(value, type) else {}
        for name, member in sorted(vars(value).items()):
            is_method = type(member) is FunctionType and name != "__init__"
            if is_method or not name.startswith(("__", "_abc_")):
                members[name] = member
        return members

    def _set(self, value: Any, name: str, entry: Any) -> None:
        setattr(value, name, entry)

    def _delete(self, value: Any, name: str) -> None:
        delattr(value, name)


def is_own_function(function: FunctionType) -> bool:
    return is_own_name(function.__globals__.get("__name__"))


@lru_cache(maxsize=4096)
def _list_names(code: CodeType, operation: str) -> list[str]:
    """The names that the code's instructions of one sort have, as "GLOBAL" for `LOAD_GLOBAL`."""
    steps = [step for block in nested_code(code) for step in dis.get_instructions(block)]
    return sorted({step.argval for step in steps if operation in step.opname})


# Objects that cannot be written in place


class Replaced(Kind):
    """An object that its library pickles in its own way, such as a generator of random numbers.

    Its contents are the leaves of that form. Once they change, the object travels by value, and
    takes the place of the built one in all that held it.
    """

    def read(self, value: Any) -> Contents:
        leaves: list[Any] = []
        try:
            nesting = _map_leaves(self._reduce(value), leaves.append)
        except Exception:  # such as a connection, whose state cannot be seen
            return {}
        return dict(enumerate(leaves)) | {"nesting": _Nesting(nesting)}

    def differs(self, value: Any, contents: Contents) -> bool:
        now = self.read(value)
        return len(now) != len(contents) or not all(
            map(_are_equal, now.values(), contents.values())
        )

    def remake(self, contents: Contents) -> Any:
        """Makes another object that has these contents."""
        leaves = iter(contents.values())
        reduced = _map_leaves(contents["nesting"].form, lambda _: next(leaves))
        make, arguments, state, elements, items = reduced
        made = make(*arguments)
        if state is not None:
            getattr(made, "__setstate__", lambda own: vars(made).update(own))(state)
        for element in elements:
            made.append(element)
        for key, entry in items:
            made[key] = entry
        return made

    def _reduce(self, value: Any) -> tuple[Any, ...]:
        if type(value) is weakref.ref:
            return weakref.ref, (value(),), None, [], []
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            raise TypeError("It is a constant of its library's.")
        make, arguments, state, elements, items = (*reduced, None, None, None)[:5]
        return make, arguments, state, list(elements or ()), list(items or ())


class TupleElements(Replaced):
    """The elements of a tuple, which is made anew only if one of them has to be."""

    can_change = False

    def read(self, value: Any) -> Contents:
        return dict(enumerate(tuple.__iter__(value))) | {"__class__": type(value)}

    def remake(self, contents: Contents) -> Any:
        *elements, kind = contents.values()
        return tuple.__new__(kind, elements)


class _Nesting:
    """Tuples, lists and dicts with None for each leaf."""

    __slots__ = ("form",)

    def __init__(self, form: Any) -> None:
        self.form = form


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _map_leaves(entry, change) for key, entry in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_map_leaves(entry, change) for entry in value])
    return change(value)


def _are_equal(one: Any, other: Any) -> bool:
    """Compares by value, since a library may make its pickled form afresh each time."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is _Nesting:
        return bool(one.form == other.form)
    with suppress(Exception):
        if hasattr(one, "equals"):  # Arrow's and pandas'
            return bool(one.equals(other))
        if hasattr(one, "__array__"):
            return _have_same_bits(np.asarray(one), np.asarray(other))
        return (one == other) is True
    return False


class Frame(Kind):
    """Where a generator that yields has got to, and its variables."""

    can_travel = False

    def read(self, value: Any) -> Contents:
        frame = value.gi_frame
        return {"position": frame.f_lasti, **frame.f_locals} if frame else {}


class FilePosition(Kind):
    """How far a file has been read or written. One that is appended to has no such state."""

    can_travel = False

    def read(self, value: Any) -> Contents:
        with suppress(OSError, ValueError):
            if "a" not in str(getattr(value, "mode", "")):
                return {"position": value.tell()}
        return {}


_BY_BASE: list[tuple[Any, tuple[Kind, ...]]] = [
    (FunctionType, (Closure(), Globals(), Fields("__defaults__", "__kwdefaults__"), Attributes())),
    (CellType, (Fields("cell_contents"),)),
    ((type, ModuleType), (Namespace(),)),
    (type(lru_cache(print)), (Fields("__wrapped__"),)),
    (partial, (Partial(), Attributes())),
    (GeneratorType, (Frame(),)),
    ((io.BytesIO, io.StringIO, weakref.ref), (Replaced(),)),
    (io.IOBase, (FilePosition(),)),
    ((_Nesting, np.memmap), ()),
    (SimpleNamespace, (Attributes(),)),
]
_CONTAINERS: dict[type, Kind] = {
    OrderedDict: Items(OrderedDict),
    defaultdict: Items(defaultdict),
    dict: Items(dict),
    list: Elements(list),
    deque: Elements(deque),
    set: Members(),
    tuple: TupleElements(),
}


def find_kinds(cls: type) -> tuple[Kind, ...]:
    """The ways in which the objects of a class hold state."""
    if cls is np.ndarray:
        return (ArrayValues(),)
    for base, kinds in _BY_BASE:
        if issubclass(cls, base):
            return kinds
    if issubclass(cls, Thread) or is_within(cls, OF_THE_PROCESS):
        return ()
    for base, kind in _CONTAINERS.items():
        if issubclass(cls, base):
            return (kind,) if cls is base or base is tuple else (kind, *find_attributes(cls))
    return (Replaced(),) if _has_librarys_pickling(cls) else find_attributes(cls)


def find_attributes(cls: type) -> tuple[Kind, ...]:
    """The kinds for the `__dict__` and the slots that the objects of a class have."""
    kinds: list[Kind] = [Attributes()] if cls.__dictoffset__ else []
    slots = [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in sorted(vars(base).items())
        if type(member) is MemberDescriptorType
    ]
    return (*kinds, Fields(*slots)) if slots else tuple(kinds)


def is_within(cls: type, packages: Iterable[str]) -> bool:
    """Whether one of these packages defines the class."""
    return f"{cls.__module__}.".startswith(tuple(f"{package}." for package in packages))


def _has_librarys_pickling(cls: type) -> bool:
    if cls in cloudpickle.Pickler.dispatch_table:
        return True
    if is_within(cls, ["matplotlib"]):  # a figure's parts hold each other, so none can be remade
        return False
    names = {"__reduce__", "__reduce_ex__", "__getstate__"}
    bases = [base for base in cls.__mro__[:-1] if names & vars(base).keys()]
    return any(not is_own_name(base.__module__) for base in bases)
