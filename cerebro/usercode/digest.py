"""A digest of code and of the values that it refers to."""

import dataclasses
import functools
import hashlib
import inspect
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cerebro.usercode import bytecode
from cerebro.usercode.modules import imported_inside, is_library_file, is_own_name
from cerebro.usercode.source import read_definition
from cerebro.usercode.states import read_settled_state

_SCALARS = (type(None), bool, int, float, complex, str)
PLAIN = (*_SCALARS, range, Decimal, PurePath, Enum, date, time, timedelta, np.dtype)


class Digest:
    """The digest of a value. It follows functions into closures, globals and the user's modules.

    Objects count by their type and their state, whoever defined them. A library's code counts by
    its name, unless it is in `package`, and the user's by its source. Comments, docstrings, line
    numbers, file names, memory addresses and Python's version do not count.

    Attributes:
        text: The digest.
        late_imports: The user's modules that the code imports as it runs.
        mentions: The modules of all that was met, and the names in the user's code.
        unseen: The types of objects whose state could not be read, and so does not count.
    """

    def __init__(self, value: Any, package: str | None = None) -> None:
        self.late_imports: dict[str, ModuleType] = {}
        self.mentions: set[str] = set()
        self.unseen: set[str] = set()
        self._package = package
        self._known: dict[int, tuple[Any, bytes]] = {}  # holds each value, so that its id stays its
        self.text = self._digest(value).hex()[:16]

    def _digest(self, value: Any) -> bytes:
        own_enum = isinstance(value, Enum) and self._is_own(type(value).__module__)
        if isinstance(value, PLAIN) and not isinstance(value, np.generic) and not own_enum:
            return _hash(repr(value).encode())
        if isinstance(value, bytes | bytearray):
            return _hash(b"b", value)
        if id(value) not in self._known:
            self._known[id(value)] = value, _hash(b"cycle", _name(value).encode())
            parts = self.split(value)
            plain = all(type(part) in _SCALARS for part in parts)
            digests = [repr(parts).encode()] if plain else [self._digest(part) for part in parts]
            self._known[id(value)] = value, _hash(_name(type(value)).encode(), *digests)
        return self._known[id(value)][1]

    def split(self, value: Any) -> list[Any]:
        """What tells `value` from others of its type."""
        if isinstance(value, ModuleType):
            self.mentions.add(value.__name__)
            return [value.__name__]
        if isinstance(value, FunctionType | type):
            self.mentions.add(str(value.__module__))
        if isinstance(value, CodeType):
            return [read_definition(value)]
        if isinstance(value, FunctionType):
            return self._split_function(value)
        if isinstance(value, type):
            return self._split_class(value)
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, Enum):  # the user's own, whose methods count
            return [value.name, value.value, type(value)]
        if value is os.environ:  # every run has another, and `os.environ[...]` counts by name too
            return ["os.environ"]
        own = self._is_own(type(value).__module__)
        if isinstance(value, list | tuple | Mapping | Set):
            extras = [type(value), getattr(value, "__dict__", None)] if own else []
            extras += [value.default_factory] if isinstance(value, defaultdict) else []
            return [*self._split_collection(value), *extras, getattr(type(value), "_fields", None)]
        try:
            return [type(value), self._digest(self._state(value))]
        except Exception:  # a library may raise anything, and so may a very deep object
            self.unseen.add(f"{type(value).__module__}.{type(value).__qualname__}")
            return [type(value)]

    def _split_collection(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Mapping):
            return [*value.keys(), *value.values()]
        return sorted(map(self._digest, value)) if isinstance(value, Set) else value

    def _split_class(self, kind: type) -> list[Any]:
        if not self._is_own(kind.__module__):
            return [_name(kind)]
        members = written_members(kind)
        if dataclasses.is_dataclass(kind):
            members |= {
                each.name: [each.default, each.default_factory] for each in dataclasses.fields(kind)
            }
        return [kind.__bases__, dict(sorted(members.items()))]

    def _state(self, value: Any) -> Any:
        return read_settled_state(value, self.own_attributes(type(value)))

    def _split_function(self, function: FunctionType) -> list[Any]:
        """A function's globals say whose it is, since a wrapper takes the name of what it wraps."""
        defaults = function.__defaults__, function.__kwdefaults__
        if not self._is_own(function.__globals__.get("__name__")):
            made = "<locals>" in function.__qualname__ or self._is_own(function.__module__)
            return [_name(function), *((bytecode.enclosed_values(function), defaults) * made)]
        code, names = function.__code__, sorted(bytecode.names_in(function.__code__))
        self.mentions.update(names)
        imports = imported_inside(code, function.__globals__.get("__package__"))
        self.late_imports.update({module.__name__: module for module in imports})
        in_globals = bytecode.global_values(function)
        reached = [in_globals[name] for name in sorted(in_globals)]
        reached += [*bytecode.enclosed_values(function), *imports]
        modules = list(filter(self._is_own_module, reached))
        for module in modules:  # grows, as `package.module.name` is followed
            members = [vars(module)[n] for n in names if n in vars(module) and n[:2] != "__"]
            reached += members
            modules += [m for m in members if self._is_own_module(m) and m not in modules]
        attributes = {k: v for k, v in vars(function).items() if not k.startswith(("_", "ag_"))}
        return [code, defaults, reached, attributes]

    def own_attributes(self, kind: type) -> set[str] | None:
        """The names that the user's own part of a class uses; None if it has no such part."""
        own = [base for base in kind.__mro__ if self._is_own(base.__module__)]
        methods = [
            inspect.unwrap(member)
            for base in own
            for member in vars(base).values()
            if isinstance(member, FunctionType)
        ]
        names = {name for method in methods for name in bytecode.names_in(method.__code__)}
        return names if own else None

    def _is_own(self, module: str | None) -> bool:
        return is_own_name(module) or str(module).partition(".")[0] == self._package

    def _is_own_module(self, value: Any) -> bool:
        return issubclass(type(value), ModuleType) and self._is_own(value.__name__)


def find_package(builder: Any) -> str | None:
    """The package that holds a builder. Its code counts as the user's, even if it is installed."""
    while isinstance(builder := inspect.unwrap(builder), functools.partial):
        builder = builder.func
    builder = getattr(builder, "source", builder) if _is_cerebros(builder) else builder
    package = str(getattr(builder, "__module__", None)).partition(".")[0]
    return None if package == "cerebro" else package


def written_members(kind: type) -> dict[str, Any]:
    """What a class's own body defines, and not what Python adds to it, in the order of names."""
    generated = getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()
    members = {name: vars(kind)[name] for name in sorted(vars(kind)) if name not in generated}
    if getattr(members.get("step"), "hooked", False):  # PyTorch wraps it as an optimizer is made
        members["step"] = members["step"].__wrapped__
        if members["step"].__qualname__ != f"{kind.__qualname__}.step":  # a base's
            del members["step"]
    return {name: member for name, member in members.items() if _is_written(name, member)}


def _is_written(name: str, member: Any) -> bool:
    """Whether a class's member is the user's. Python generates others, as for a dataclass."""
    if not (name.startswith("_") and name.endswith("_")):
        return name not in ("_abc_impl", "_asdict", "_make", "_replace")
    code = getattr(getattr(member, "__func__", member), "__code__", None)
    if code is None or code.co_name != name or "__create_fn__" in code.co_qualname:
        return False
    return not is_library_file(code.co_filename)


def _is_cerebros(builder: Any) -> bool:
    """Whether it is an adapter of Cerebro's own, which has the user's code as its `source`."""
    return type(builder).__module__.startswith("cerebro.")


def _name(value: Any) -> str:
    """Without the path of its module, which differs between a library's releases."""
    if not isinstance(value, type | FunctionType):
        return ""
    module = "" if is_own_name(value.__module__) else value.__module__.partition(".")[0]
    return f"{module}:{value.__qualname__}"


def _hash(*parts: bytes | bytearray) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()
