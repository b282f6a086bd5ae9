"""Pickling the user's code so that a machine without their modules can run it."""

import functools
import importlib
import io
import linecache
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from cerebro.errors import ConfigError
from cerebro.storage.migrations import pickles
from cerebro.usercode.arrow_datasets import TableReducer
from cerebro.usercode.digest import Digest
from cerebro.usercode.modules import is_own, is_own_cache, is_own_name

_REGISTRY_LOCK = threading.Lock()  # cloudpickle's list of modules is global


class Definitions(NamedTuple):
    """The parts of a copy of the user's code that a process has only one place for."""

    modules: dict[str, ModuleType]  # those that it imports as it runs
    classes: list[type]


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that keeps the file names which cloudpickle erases, and notes them in `files`.

    It also notes the user's `classes`. A cached function goes by value, with an empty cache.
    """

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.files: set[str] = set()
        self.classes: list[type] = []
        self._tables = TableReducer()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if _is_special_module(value):
            return importlib.import_module, (value.__name__,)
        if is_own_cache(value):
            return cache_anew, (value.__wrapped__, value.cache_parameters())
        reduced = self._tables.reduce(value) or super().reducer_override(value)
        is_class_by_value = isinstance(value, type) and reduced is not NotImplemented
        if is_class_by_value and is_own_name(value.__module__):
            self.classes.append(value)
        return reduced


def cache_anew(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Puts an empty cache around a function. Stored pickles name this."""
    return functools.lru_cache(**options)(function)


def _is_special_module(value: Any) -> bool:
    """Whether it is a library's module of a class of its own, which cloudpickle cannot pickle.

    A function that uses `torch`, and has an attribute `classes` anywhere, brings `torch.classes`.
    """
    special = issubclass(type(value), ModuleType) and type(value) is not ModuleType
    return special and sys.modules.get(value.__name__) is value and not is_own(value)


def pack(value: Any) -> bytes:
    """Pickles a value, with the user's own modules by value.

    Source lines go along: tracebacks show them, and TensorFlow's AutoGraph needs them.
    """
    stream = io.BytesIO()
    pickler = CodePickler(stream)
    try:
        late_imports = Digest(value).late_imports
        with own_modules_by_value():
            pickler.dump((value, late_imports, pickler.classes))  # filled by the time it is met
    except Exception as error:
        raise ConfigError(
            "The builder and the search space must be picklable, to reach the workers, but "
            f"pickling them failed: {error}. Create such things as sessions, files and locks "
            "inside the builder, and refer to no Spark object from it."
        ) from error
    sources = {file: linecache.getlines(file) for file in pickler.files}
    return pickle.dumps((sys.version_info[:2], sources, stream.getvalue()))


def unpack(packed: bytes) -> Any:
    """What `pack` pickled: a new copy on each call, so copies share no closure or global."""
    return unpack_with_definitions(packed)[0]


def unpack_with_definitions(packed: bytes) -> tuple[Any, Definitions]:
    python, sources, content = pickle.loads(packed)
    if python and python != sys.version_info[:2]:
        raise ConfigError(
            f"Your code was pickled by Python {python[0]}.{python[1]}, and only that can run it; "
            f"this is {sys.version_info[0]}.{sys.version_info[1]}."
        )
    for file, lines in sources.items():
        if lines:
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    value, late_imports, *rest = pickles.loads(content)
    modules, classes = {}, rest[0] if rest else []  # a stored model lists none
    for name, module in late_imports.items():
        if name not in sys.modules or getattr(sys.modules[name], "__shipped__", False):
            module.__shipped__ = True
            sys.modules[name] = modules[name] = module
    return value, Definitions(modules, classes)


@contextmanager
def own_modules_by_value() -> Iterator[None]:
    """Has cloudpickle take the code of the user's modules, and not just their names."""
    with _REGISTRY_LOCK:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [
            module
            for name, module in list(sys.modules.items())
            if is_own(module) and name == module.__name__ and name not in registered
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
