"""The digest that searches of format 1 know their builders and spaces by.

It is kept only so that they resume. Its results must never change, so mend nothing here.
"""

import dis
import functools
import hashlib
import inspect
import pickle
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cerebro.usercode.bytecode import enclosed_values, global_values, names_in
from cerebro.usercode.modules import imported_inside, is_own, is_own_name

_SCALARS = (type(None), int, float, complex, str, bytes, range, Decimal)
_PLAIN = (*_SCALARS, PurePath, Enum, date, time, timedelta)


class Format1Digest:
    """Unlike `Digest`, it passes over most of what a library's objects hold."""

    def __init__(self, value: Any) -> None:
        self._hash = hashlib.sha256()
        self._open: list[int] = []
        self._seen_code: dict[int, Any] = {}
        self._add(value)
        self.text = self._hash.hexdigest()[:16]

    def _note(self, *words: object) -> None:
        self._hash.update(repr(words).encode())

    def _add(self, value: Any) -> None:
        if isinstance(value, _PLAIN):
            self._note(value)
        elif id(value) in self._open or id(value) in self._seen_code:
            self._note("again", getattr(value, "__qualname__", None))
        else:
            self._open.append(id(value))
            self._add_compound(value)
            self._open.pop()

    def _add_compound(self, value: Any) -> None:
        if isinstance(value, list | tuple | Mapping):
            items = list(value.items() if isinstance(value, Mapping) else value)
            self._note(type(value).__name__, len(items))
            for item in items:
                self._add(item)
        elif isinstance(value, Set):
            self._note(sorted(Format1Digest(item).text for item in value))
        elif isinstance(value, ModuleType):
            self._note(value.__name__)
        elif isinstance(value, CodeType):
            self._add_code(value)
        elif isinstance(value, FunctionType | type):
            self._add_definition(value)
        elif isinstance(value, functools.partial):
            self._add([value.func, value.args, value.keywords])
        elif isinstance(value, MethodType):
            self._add([value.__func__, value.__self__])
        elif isinstance(value, property):
            self._add([value.fget, value.fset])
        else:
            self._add_object(value)

    def _add_code(self, code: CodeType) -> None:
        for step in dis.get_instructions(code):
            self._note(step.opname)
            # Python 3.11 gives no argval for the names of keyword arguments.
            self._add(code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)

    def _add_definition(self, value: FunctionType | type) -> None:
        if not is_own_name(value.__module__):
            self._note(value.__qualname__)
            if isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
                self._add([cell for cell in enclosed_values(value) if isinstance(cell, _PLAIN)])
            return
        self._seen_code[id(value)] = value
        if isinstance(value, type):
            own = vars(value).items()
            kept = {k: v for k, v in own if callable(v) or not k.startswith(("__", "_abc_"))}
            self._add([value.__bases__, kept])
            return
        code = value.__code__
        names = names_in(code)
        imports = imported_inside(code, value.__globals__.get("__package__"))
        reached = [*global_values(value).values(), *enclosed_values(value), *imports]
        self._add([code, value.__defaults__, value.__kwdefaults__, reached])
        modules = [module for module in reached if is_own(module)]
        for module in modules:  # grows, as `package.module.name` is followed
            members = [vars(module)[n] for n in names if n in vars(module) and n[:2] != "__"]
            self._add(members)
            modules += [member for member in members if is_own(member) and member not in modules]

    def _add_object(self, value: Any) -> None:
        self._add(type(value))
        library = type(value).__module__.partition(".")[0]
        if hasattr(value, "__wrapped__"):  # staticmethod, functools.cache, tf.function
            self._add(inspect.unwrap(value))
        elif library == "pandas" and hasattr(value, "to_numpy"):
            self._add(value.to_numpy())
        elif library == "numpy" and hasattr(value, "tobytes"):
            self._note(value.shape, str(value.dtype))
            self._add(value.tolist() if value.dtype == object else _sha(value.tobytes()))
        elif library == "pyarrow" and type(value).__name__ == "Expression":
            self._note(str(value), "..." in str(value) and _sha(pickle.dumps(value)))  # a long set
        elif type(value).__module__.startswith("cerebro.storage."):  # credentials may be renewed
            self._note(repr(value))
        elif library in ("argparse", "types", "cerebro") or is_own_name(type(value).__module__):
            slots = [name for name in getattr(value, "__slots__", ()) if hasattr(value, name)]
            self._add([getattr(value, "__dict__", None), [getattr(value, name) for name in slots]])
        elif library == "keras":  # automatic names and seeds differ from one process to the next
            settings = value.get_config() if hasattr(value, "get_config") else vars(value)
            self._add(_without_names(settings))
            weights = [value] if hasattr(value, "numpy") else getattr(value, "weights", None)
            self._add([weight.numpy() for weight in weights or () if hasattr(weight, "numpy")])
        elif library == "tensorflow" and hasattr(value, "numpy"):
            self._add(value.numpy())
        elif library in ("sklearn", "scipy", "collections"):
            self._add(list(value) if library == "collections" else getattr(value, "__dict__", None))
        else:  # other attributes may be clocks, counters or addresses
            attributes = getattr(value, "__dict__", {}).items()
            self._note(getattr(value, "__name__", None))
            self._add(
                {k: v for k, v in attributes if type(v).__name__ == "ndarray" and k[0] != "_"}
            )


def _without_names(config: Any) -> Any:
    if isinstance(config, dict):
        skipped = ("name", "seed", "shared_object_id", "inbound_nodes")
        return {
            key: _without_names(value)
            for key, value in config.items()
            if key not in skipped and not str(key).endswith("_layers")
        }
    return [_without_names(item) for item in config] if isinstance(config, list) else config


def _sha(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
