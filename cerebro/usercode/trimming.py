"""Pickling a value for strangers: of the user's code and objects, only what its code names."""

import ast
import copy
import dis
import functools
import importlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise, product, starmap
from numbers import Number
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import xxhash

from cerebro.usercode.modules import imported_inside, is_own, is_own_name, nested_code
from cerebro.usercode.shipping import CodePickler, own_modules_by_value
from cerebro.usercode.source import find_node

_LOOKUPS = {
    *("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"),
    "IMPORT_FROM",
}
_FOR_NEW_OBJECTS = {
    # A class needs these only to make or show objects, and they name all fields and their defaults.
    *("__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__", "__doc__"),
    *("__annotations__", "__dataclass_fields__", "__dataclass_params__", "__match_args__"),
}
_FOR_ROWS = ("__getitem__", "__getitems__", "__iter__", "__len__")
_METHODS = (FunctionType, property, staticmethod, classmethod)


@dataclass
class Reach:
    """What the code that has been pickled so far can get at.

    Attributes:
        names: The variables and attributes that it reads, and its constant texts.
        unkeyed: The names and keys whose values it uses otherwise than to look up a constant key,
            as in `name["key"]` or `name.get("key")`.
        bases: Pairs of a class of the user's and a library's class whose code may use its members.
        used_whole: The classes with a method that uses `self` otherwise than for an attribute.
        libraries: The top-level packages that loading it needs.
        late_imports: The user's modules that it imports as it runs.
    """

    names: set[str] = field(default_factory=set)
    unkeyed: set[str] = field(default_factory=set)
    bases: set[tuple[type, type]] = field(default_factory=set)
    used_whole: set[str] = field(default_factory=set)
    libraries: set[str] = field(default_factory=set)
    late_imports: dict[str, ModuleType] = field(default_factory=dict)

    def __len__(self) -> int:
        names = len(self.names) + len(self.unkeyed) + len(self.used_whole)
        return names + len(self.bases) + len(self.late_imports)

    def add(self, function: FunctionType) -> None:
        for code in nested_code(function.__code__):
            steps = [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"]
            if any(starmap(_uses_self_whole, pairwise(steps))):
                self.used_whole.add(function.__qualname__.rpartition(".")[0])
            for number, step in enumerate(steps):
                if step.opname == "LOAD_CONST":
                    self.names.update(_list_texts(step.argval))
                elif step.opname == "IMPORT_NAME":
                    self.libraries.add(step.argval.partition(".")[0])
                elif step.opname in _LOOKUPS:
                    if steps[number - 1].argval == "super":  # `super(Net, self)` makes no Net
                        continue
                    self.names.add(step.argval)
                    self.unkeyed.add(_follow_keys(steps, number))
        for module in imported_inside(function.__code__, function.__globals__.get("__package__")):
            self.late_imports[module.__name__] = module


class TrimmingPickler(CodePickler):
    """Leaves out each member of the user's modules, classes and objects that no pickled code names.

    So a function that reads `settings.WIDTH` brings that alone, and a layer's `__init__`, with all
    that it refers to, stays behind. Of the source, at most the pickled functions' own goes along.

    Args:
        strict: False also keeps each object's numbers and methods, for code that finds them by a
            computed name. Its other attributes, which may be secrets or rows, must still be named.
    """

    needs_source = False
    never_called: Set[str] = frozenset()
    """The methods of libraries' classes that the pickle's user will not call."""

    def __init__(self, strict: bool = True) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.reach = Reach()
        self._strict = strict
        self._sources: dict[str, list[str]] = {}
        self._lenders: set[type] = set()  # of bound methods

    def pack(self, value: Any) -> bytes:
        """Pickles the value for `shipping.unpack`, again and again until it reaches no more."""
        reached = -1
        with own_modules_by_value():
            while reached < len(self.reach):
                reached = len(self.reach)
                self._stream.seek(0)
                self._stream.truncate()
                self.clear_memo()
                self.dump((value, dict(self.reach.late_imports)))
        python = sys.version_info[:2] if self._sources else None  # any can run what has no code
        return pickle.dumps((python, self._sources, self._stream.getvalue()))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # Later versions of the format give equal code different bytes.
            return marshal.loads, (marshal.dumps(self._detach(value), 2),)
        if value is os.environ:
            return getattr, (os, "environ")
        if is_own(value):
            members = {k: v for k, v in vars(value).items() if k in self.reach.names}
            members.pop("__builtins__", None)
            return ModuleType, (value.__name__,), self._trim_dicts(members)
        if isinstance(value, MethodType) and _list_library_bases(type(value.__self__)) == [object]:
            self._lenders.update(type(value.__self__).__mro__[:-1])
        reduced = super().reducer_override(value)
        if isinstance(value, _Globals):
            return vars, (importlib.import_module(value.module),)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            return self._trim_function(value, *reduced)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            return self._trim_class(value, *reduced)
        if isinstance(value, FunctionType | type | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            self.reach.libraries.add(str(name).partition(".")[0])
        elif _is_trimmed(value):
            reduced = value.__reduce_ex__(self.proto)
            if isinstance(reduced, tuple) and len(reduced) > 2 and isinstance(reduced[2], dict):
                return *reduced[:2], self.trim_attributes(value, reduced[2]), *reduced[3:]
        return reduced

    def trim_attributes(self, owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
        """Keeps the attributes that the pickled code, or that of the owner's bases, may read."""
        if not _is_trimmed(owner):
            return attributes
        find_names = _find_used_attributes if self._strict else _find_used_names
        inherited = set().union(*map(find_names, _list_library_bases(type(owner))))
        named = {k: v for k, v in attributes.items() if k in self.reach.names}
        kept = {k: v for k, v in attributes.items() if k in inherited or _is_special(k)}
        if not self._strict:
            kept |= {k: v for k, v in attributes.items() if isinstance(v, Number | None)}
        if isinstance(kept.get("__dict__"), dict):  # as pydantic's state has its fields
            kept["__dict__"] = self.trim_attributes(owner, kept["__dict__"])
        return self._trim_dicts(named) | kept

    def _trim_dicts(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """A dict that is only ever asked for constant keys keeps just those, at any depth."""
        trimmed = dict(variables)
        for name, value in variables.items():
            if _is_plain_dict(value) and name not in self.reach.unkeyed:
                named = {k: v for k, v in value.items() if k in self.reach.names}
                trimmed[name] = self._trim_dicts(named)
        return trimmed

    def _trim_function(
        self, function: FunctionType, make: Any, arguments: Any, state: Any, *rest: Any
    ) -> tuple[Any, ...]:
        """Takes the parts of cloudpickle's reduction. A library's closure keeps its own globals."""
        (code, space, *others), slots = arguments, state[1]
        slots |= {"__annotations__": {}, "__doc__": None}
        module = function.__globals__.get("__name__", "")
        if not is_own_name(module) and vars(sys.modules[module]) is function.__globals__:
            slots["__globals__"] = {}
            return make, (code, _Globals(module), *others), state, *rest
        self.reach.add(function)
        for name in ("__file__", "__path__"):
            space.pop(name, None)
        slots["__globals__"] = self._trim_dicts(slots["__globals__"])
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        filled = {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()}
        cells |= {name: CellType(value) for name, value in self._trim_dicts(filled).items()}
        slots["__closure__"] = tuple(cells.values()) or None
        return make, arguments, state, *rest

    def _trim_class(
        self, kind: type, make: Any, arguments: Any, state: Any, *rest: Any
    ) -> tuple[Any, ...]:
        """Takes the parts of cloudpickle's reduction.

        Without the id that cloudpickle tracks a class by, loading it leaves the original as it is.
        """
        arguments = (*arguments[:-2], None, arguments[-1])
        if not is_own_name(kind.__module__) or issubclass(kind, tuple | Enum):
            return make, arguments, state, *rest
        reach = self.reach
        reach.bases.update(product(kind.__mro__, _list_library_bases(kind)))
        if kind.__name__ in reach.names:
            reach.names.update(base.__name__ for base in kind.__mro__)
        inherited = set().union(
            *(_find_used_names(base) for own, base in reach.bases if own is kind)
        )
        named, kept = {}, {}
        for name, member in state[0].items():
            if name in _FOR_NEW_OBJECTS:
                is_needed = kind.__name__ in reach.names
            else:
                is_needed = _is_special(name) or name in inherited
                is_needed |= not self._strict and isinstance(member, (Number, *_METHODS))
                is_needed &= name not in self.never_called
                is_needed &= not (self._strict and name in _FOR_ROWS and self._serves_rows(kind))
            if is_needed:
                kept[name] = member
            elif name in reach.names and not _is_special(name):
                named[name] = member
        return make, arguments, (self._trim_dicts(named) | kept, state[1]), *rest

    def _serves_rows(self, kind: type) -> bool:
        """Whether it is a data set, whose rows its `collate` method, say, has no need of."""
        if any(each.__qualname__ in self.reach.used_whole for each in {kind, *self._lenders}):
            return False
        return kind in self._lenders or any(
            base.__name__.endswith("Dataset") for base in kind.__mro__
        )

    def _detach(self, code: CodeType) -> CodeType:
        """The code as if it were alone in a file, whose name tells nothing."""
        source = _read_source(code) if self.needs_source else ""
        file = f"<model-{xxhash.xxh3_64_hexdigest(source.encode())}>"
        self._sources[file] = source.splitlines(keepends=True)
        constants = tuple(self._detach(c) if isinstance(c, CodeType) else c for c in code.co_consts)
        return code.replace(co_filename=file, co_firstlineno=1, co_consts=constants)


@dataclass(frozen=True)
class _Globals:
    """Is unpickled as the variables of a library's module."""

    module: str


def _is_trimmed(value: Any) -> bool:
    return isinstance(value, SimpleNamespace | Namespace) or is_own_name(type(value).__module__)


def _is_plain_dict(value: Any) -> bool:
    """Keras wraps a dict that a layer holds as a `TrackedDict`."""
    return type(value) in (dict, OrderedDict) or type(value).__name__ == "TrackedDict"


def _uses_self_whole(step: dis.Instruction, following: dis.Instruction) -> bool:
    """Whether these steps pass `self` on, index it or iterate over it."""
    loads_self = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and "self" in _list_texts(
        step.argval
    )
    return loads_self and not following.opname.endswith(("_ATTR", "_METHOD"))


def _is_special(name: Any) -> bool:
    return str(name).startswith(("__", "_abc_"))


def _list_library_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_own_name(base.__module__)]


@functools.cache
def _find_used_names(kind: type) -> frozenset[str]:
    """The members of a library's class, and all that its own code names."""
    names = {name for block in _walk_code(kind) for name in block.co_names}
    return _find_used_attributes(kind) | names


@functools.cache
def _find_used_attributes(kind: type) -> frozenset[str]:
    """The members of a library's class, and what its own code names on `self`, or in a text."""
    names = set(vars(kind))
    for block in _walk_code(kind):
        names.update(_list_texts(block.co_consts))
        steps = (step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG")
        for before, step in pairwise(steps):
            if step.opname.endswith(("_ATTR", "_METHOD")) and "self" in _list_texts(before.argval):
                names.add(step.argval)
    return frozenset(names)


def _walk_code(kind: type) -> Iterator[CodeType]:
    for member in vars(kind).values():
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            yield from nested_code(getattr(inspect.unwrap(function), "__code__", function.__code__))


def _list_texts(constant: Any) -> list[str]:
    items = constant if isinstance(constant, tuple | frozenset) else [constant]
    return [item for item in items if isinstance(item, str)]


def _follow_keys(steps: list[dis.Instruction], number: int) -> str:
    """The last name or key in a chain of lookups, such as "size" in `config["model"]["size"]`."""
    name: str = steps[number].argval
    while True:
        following = steps[number + 1 : number + 4]
        is_get = len(following) == 3 and following[0].opname in _LOOKUPS
        is_get = is_get and following[0].argval == "get"
        if len(following) < 2:
            return name
        key, then = following[1:] if is_get else following[:2]
        if key.opname != "LOAD_CONST" or not isinstance(key.argval, str):
            return name
        if is_get:
            return str(key.argval) if then.opname in ("PRECALL", "CALL", "LOAD_CONST") else name
        if then.opname != "BINARY_SUBSCR" and then.argrepr != "[]":
            return name
        name, number = key.argval, number + 2


def _read_source(code: CodeType) -> str:
    """One function's definition, with no comments or decorators; empty if it has no source."""
    try:
        node = find_node(code, "".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return ""
    if isinstance(node, ast.FunctionDef):
        node = copy.copy(node)
        node.decorator_list = []
    return ast.unparse(node) + "\n" if node else ""
