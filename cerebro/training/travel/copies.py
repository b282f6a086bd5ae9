"""Building a trial in the user's own process, without touching the user's own objects."""

import io
import pickle
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import Enum
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from cerebro.errors import ConfigError
from cerebro.training.travel.kinds import (
    OF_THE_PROCESS,
    Contents,
    Kind,
    Namespace,
    Replaced,
    find_kinds,
    is_within,
)
from cerebro.training.travel.walking import walk
from cerebro.usercode.code import UserCode

_HOLDERS = (FunctionType, CellType, type, ModuleType)
_LOCK = threading.RLock()  # or one thread would take another's copies for the user's objects


@contextmanager
def use_private_copy(code: UserCode) -> Iterator[UserCode]:
    """Within this, each variable that the builder names holds a copy of its value, as on a worker.

    So a global base model is neither trained nor shared by the models that are built from it.
    Functions and classes are not copied, so such a model is still of the user's own class.
    """
    if code.definitions is not None:  # it has been unpickled for this build alone
        yield code
        return
    with _LOCK, ExitStack() as stack:
        held = [
            (each.value, kind, contents)
            for each in walk({"": code.builder}, _find_kinds)
            if isinstance(each.value, _HOLDERS)
            for kind, contents in each.held
            if kind.can_change
        ]
        builder, copies = _copy((code.builder, [contents for _, _, contents in held]))
        for (holder, kind, contents), copy in zip(held, copies, strict=True):
            stack.callback(kind.write, holder, contents)
            kind.write(holder, copy)
        yield replace(code, builder=builder)


class _ClassMembers(Namespace):
    """A class's members, with the `__init__` that puts globals into its instances."""

    def read(self, value: Any) -> Contents:
        own = {name: each for name, each in vars(value).items() if name == "__init__"}
        return super().read(value) | own


def _find_kinds(cls: type) -> list[Kind]:
    if issubclass(cls, type):
        return [_ClassMembers()]
    return [kind for kind in find_kinds(cls) if type(kind) is not Replaced]


def _copy(value: Any) -> Any:
    """Copy a value as shipping would, but for code, files and what belongs to the process."""
    kept: list[Any] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            if not _stays(value):
                return None
            kept.append(value)
            return len(kept) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return kept[number]

    try:
        Pickler(stream := io.BytesIO()).dump(value)
    except Exception as error:
        raise ConfigError(
            f"The builder gets a copy of all that it refers to, but pickling that failed: {error}."
        ) from error
    stream.seek(0)
    return Unpickler(stream).load()


def _stays(value: Any) -> bool:
    cls = type(value)
    if cls is MethodType:
        return False
    if cls is tuple:  # a class's bases must not be set
        return bool(value) and all(isinstance(each, type) for each in value)
    if issubclass(cls, (*_HOLDERS, Enum, io.IOBase)) or hasattr(cls, "__get__"):
        return True
    return is_within(cls, OF_THE_PROCESS)
