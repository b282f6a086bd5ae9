"""Telling when two models are certain to trace to the same graph.

A config would not do: it hides closures, subclasses, and attributes that were set afterwards. So
every object that a step can reach is described. Any that is not plain data, or Keras's own, makes
the model unlike all others.
"""

import collections
import hashlib
import weakref
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np

from cerebro.keras import backends, internals
from cerebro.keras.backends.loops import GraphKey
from cerebro.keras.session import global_settings

_PLAIN = (type(None), bool, int, float, str, bytes, slice, type(...), np.generic, np.dtype)


def make_graph_key(*roots: Any, in_isolation: bool = False) -> GraphKey | None:
    """The key of all that `roots` reach; None if some part cannot be described for certain.

    `in_isolation` describes a layer without its name, and without the model around it.
    """
    walk = _Walk(in_isolation)
    pending = collections.deque(roots)  # not recursion, since a deep model is a long chain
    while pending:
        parts = walk.describe(pending.popleft())
        if parts is None:
            return None
        pending.extend(parts)
    settings = [setting.read() for setting in global_settings().values()]  # a trace reads them
    digest = hashlib.sha256(repr([walk.notes, settings]).encode()).digest()
    return GraphKey(digest, walk.variables)


class _Walk:
    """Describes objects one at a time, and collects the variables among them."""

    def __init__(self, in_isolation: bool) -> None:
        self._backend, self._in_isolation = backends.current(), in_isolation
        self.notes: list[Any] = []
        self.variables: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}

    def describe(self, value: Any) -> list[Any] | None:
        """Notes what `value` is, and gives what it holds; None if that cannot be known."""
        if type(value) in _PLAIN or isinstance(value, np.generic | np.dtype):
            return self._note(value)
        words = self._backend.words_for(value)
        is_variable = isinstance(value, self._backend.variable_types)
        if words is not None and not is_variable:
            return self._note(*words)
        if type(value) is not tuple:  # whether equal tuples are one object is chance
            if id(value) in self._seen:
                return self._note("again", self._seen[id(value)][0])
            self._seen[id(value)] = len(self._seen), value
        if is_variable:
            self.variables.append(value)
            return self._holder(value) if words is None else self._note(*words)
        if isinstance(value, np.ndarray) or self._backend.is_tensor(value):
            array = np.asarray(value)
            content = hashlib.sha256(array.tobytes()).digest()
            return None if array.dtype == object else self._note(array.shape, array.dtype, content)
        if isinstance(value, MethodType):
            return self._note("method", parts=[value.__func__, value.__self__])
        if isinstance(value, ModuleType):
            return self._note(value.__name__) if value.__name__.startswith("keras.src.") else None
        if isinstance(value, weakref.ref):
            return self._note("reference", parts=[value()])
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            return self._definition(value)
        return self._holder(value)

    def _definition(self, value: Any) -> list[Any] | None:
        if isinstance(value, type) and value.__module__ == "builtins":
            return self._note(value.__name__)
        if not internals.is_keras_own(value):
            return None
        cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        return self._note(id(getattr(value, "__code__", value)), parts=cells)

    def _holder(self, value: Any) -> list[Any] | None:
        kind = type(value)
        if not (internals.is_keras_own(kind) or internals.is_container(kind)):
            return None
        if isinstance(value, keras.initializers.Initializer):  # it has done its work
            return self._note("initializer")
        if isinstance(value, dict):
            return self._note(id(kind), parts=[part for item in value.items() for part in item])
        if isinstance(value, list | tuple):
            return self._note(id(kind), parts=list(value))
        if isinstance(value, set | frozenset):
            return self._note(sorted(value)) if all(type(v) is str for v in value) else None
        attributes = internals.traced_attributes(value, self._in_isolation)
        if attributes is None:
            return None
        return self._note(id(kind), *attributes, parts=list(attributes.values()))

    def _note(self, *words: Any, parts: list[Any] | None = None) -> list[Any]:
        self.notes.append((*words, len(parts or ())))
        return parts or []
