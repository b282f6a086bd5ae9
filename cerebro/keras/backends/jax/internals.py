"""Every use of a private part of Keras that only JAX needs."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.utils import module_utils

_watching = threading.RLock()


@contextmanager
def hiding_tensorflow() -> Iterator[None]:
    """Within this, Keras takes TensorFlow for not installed.

    On any backend Keras imports TensorFlow if it can, to seed it or to test for its types.
    """
    modules = module_utils.tensorflow, module_utils.gfile
    before = [module._available for module in modules]
    for module in modules:
        module._available = False
    try:
        yield
    finally:
        for module, available in zip(modules, before, strict=True):
            module._available = available


def get_array(variable: Any) -> Any:
    """A variable's array, whatever scope is open."""
    return variable._value


def set_array(variable: Any, value: Any) -> None:
    """Assigns an array, without the checks that would take longer than a small step."""
    variable._value = value


@contextmanager
def setting_arrays(variables: Sequence[Any], values: Sequence[Any]) -> Iterator[None]:
    """Within this, the variables have these values.

    Keras's stateless scopes do not nest, so a trace must put its values in the variables.
    """
    before = [variable._value for variable in variables]
    try:
        for variable, value in zip(variables, values, strict=True):
            variable._value = value
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable._value = value


@contextmanager
def variables_beyond(known: Sequence[Any]) -> Iterator[list[Any]]:
    """Collects the other variables that this thread reads or assigns, and then restores them.

    One that was made meanwhile is left with None for its array.
    """
    kind, thread, seen = keras.Variable, threading.get_ident(), set(map(id, known))
    found: list[Any] = []
    before: list[Any] = []

    def noting(method: Any) -> Any:
        def noted(variable: Any, *arguments: Any) -> Any:
            if id(variable) not in seen and threading.get_ident() == thread:
                seen.add(id(variable))
                found.append(variable)
                before.append(getattr(variable, "_value", None))
            return method(variable, *arguments)

        return noted

    with _watching:
        value_property, assign = kind.value, kind._direct_assign
        kind.value, kind._direct_assign = property(noting(value_property.fget)), noting(assign)
        try:
            yield found
        finally:
            kind.value, kind._direct_assign = value_property, assign
            for variable, value in zip(found, before, strict=True):
                variable._value = value
