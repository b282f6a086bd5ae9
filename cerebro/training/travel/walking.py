"""Finding all that some objects reach, and giving each a path that every build agrees on."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from cerebro.training.travel.kinds import SCALARS, Contents, Kind, Members, is_own_function
from cerebro.usercode.modules import is_own, is_own_name

IN_A_SET = "{}"
"""Stands in a path for a member of a set, whose order differs from one process to another."""

_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]


class Reached(NamedTuple):
    """An object, with its path from a root, and with each of its kinds and their contents."""

    root: str
    path: str
    value: Any
    held: list[tuple[Kind, Contents]]


def walk(
    roots: Mapping[str, Any],
    find_kinds: Callable[[type], Iterable[Kind]],
    shunned: Iterable[Any] = (),
) -> Iterator[Reached]:
    """Yields each object once, by its shortest path from the first root that reaches it.

    No path leads through another root, or through one of `shunned`. The contents of a leaf, such
    as an array, are left empty.
    """
    seen = {id(each): each for each in (*shunned, *_GLOBAL_GENERATORS, sys.stdout, sys.stderr)}
    starts = [(name, name, root) for name, root in roots.items()]
    queues = [deque([start]) for start in starts if _note(start[2], seen)]
    known: dict[type, tuple[Kind, ...]] = {}
    in_sets: deque[tuple[str, str, Any]] = deque()  # last, in the hope of a better path
    for queue in [*queues, in_sets]:
        while queue:
            root, path, value = queue.popleft()
            if path.endswith(IN_A_SET) and not _note(value, seen):
                continue
            if type(value) not in known:
                known[type(value)] = tuple(find_kinds(type(value)))
            held = [(kind, {} if kind.is_leaf else kind.read(value)) for kind in known[type(value)]]
            yield Reached(root, path, value, held)
            for kind, contents in held:
                if isinstance(kind, Members):
                    members = [each for each in contents if type(each) not in SCALARS]
                    in_sets.extend((root, f"{path}.{IN_A_SET}", each) for each in members)
                    continue
                for label, entry in _label_entries(contents):
                    if _note(entry, seen):
                        queue.append((root, f"{path}.{label}", entry))


def _label_entries(contents: Contents) -> Iterator[tuple[str | int, Any]]:
    """Labels an entry by its key if that is text, and otherwise by its position."""
    for position, (key, entry) in enumerate(contents.items()):
        if type(key) not in SCALARS:
            yield f"key {position}", key
        if type(entry) not in SCALARS:
            yield key if type(key) is str else position, entry


def _note(value: Any, seen: dict[int, Any]) -> bool:
    """Notes that an object has been seen. Returns whether it is new, and is a build's own."""
    if id(value) in seen:
        return False
    seen[id(value)] = value
    return not _is_constant(value)


def _is_constant(value: Any) -> bool:
    """Whether it has no state and needs no path, since a pickle gives it in every process."""
    cls = type(value)
    if cls in (tuple, frozenset):
        return all(map(_is_constant, value))
    if issubclass(cls, type):
        return not is_own_name(value.__module__)
    if issubclass(cls, ModuleType):
        return not is_own(value)
    if cls is FunctionType:
        return not is_own_function(value) and is_importable(value)
    if cls is BuiltinFunctionType:
        return value.__self__ is None or _is_constant(value.__self__)
    if issubclass(cls, Enum):
        return not is_own_name(cls.__module__)
    return cls in SCALARS or issubclass(cls, np.generic | np.dtype)


def is_importable(function: FunctionType) -> bool:
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is function
