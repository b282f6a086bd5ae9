"""Telling when two models are certain to trace to the same graph.

A config would not do: it hides closures, subclasses, and attributes that were set afterwards. So
every object that a step can reach is described. Any that is not plain data, or Keras's own, makes
the model unlike all others.
"""

import collections
import hashlib
import weakref
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cerebro.keras import internals

_PLAIN = (type(None), bool, int, float, str, bytes, slice, type(...), np.generic, np.dtype)
_TENSORFLOWS = (tf.TensorShape, tf.DType, tf.TensorSpec)


@dataclass(frozen=True)
class Likeness:
    """Models with one `key` differ only in the values of `variables`, which correspond in order."""

    key: bytes
    variables: list[Any]


def likeness_of(*roots: Any) -> Likeness | None:
    walk = _Walk()
    pending = collections.deque(roots)  # not recursion, since a deep model is a long chain
    while pending:
        parts = walk.parts_of(pending.popleft())
        if parts is None:
            return None
        pending.extend(parts)
    return Likeness(hashlib.sha256(repr(walk.notes).encode()).digest(), walk.variables)


class _Walk:
    def __init__(self) -> None:
        self.notes: list[Any] = []
        self.variables: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}

    def parts_of(self, value: Any) -> list[Any] | None:
        """Notes what `value` is, and gives what it holds; None if that cannot be known."""
        if type(value) in _PLAIN or isinstance(value, (np.generic, np.dtype, *_TENSORFLOWS)):
            return self._note(value)
        if type(value) is not tuple:  # whether equal tuples are one object is chance
            if id(value) in self._seen:
                return self._note("again", self._seen[id(value)][0])
            self._seen[id(value)] = len(self._seen), value
        if isinstance(value, tf.Variable):
            self.variables.append(value)
            return self._note("variable", value.shape, value.dtype, value.trainable, value.device)
        if isinstance(value, np.ndarray) or internals.is_eager_tensor(value):
            array = np.asarray(value)
            content = hashlib.sha256(array.tobytes()).digest()
            return None if array.dtype == object else self._note(array.shape, array.dtype, content)
        if isinstance(value, MethodType):
            return self._note("method", parts=[value.__func__, value.__self__])
        if isinstance(value, ModuleType):
            return self._note(value.__name__) if value.__name__.startswith("keras.src.") else None
        if isinstance(value, tf.distribute.Strategy):
            return self._note("strategy") if value is tf.distribute.get_strategy() else None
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
        attributes = internals.traced_attributes(value)
        if attributes is None:
            return None
        return self._note(id(kind), *attributes, parts=list(attributes.values()))

    def _note(self, *words: Any, parts: list[Any] | None = None) -> list[Any]:
        self.notes.append((*words, len(parts or ())))
        return parts or []
