"""How a tensor comes from a row: a recipe that is part of a key, and can be run on other rows."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from cerebro.torch.frozen.parts import Part
from cerebro.torch.tensors import device


@dataclass(frozen=True, eq=False)
class Expression:
    """Expressions with equal keys give equal tensors for the same rows."""

    key: Hashable


@dataclass(frozen=True, eq=False)
class Input(Expression):
    """One of the batch's input tensors."""

    leaf: int


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    """A small tensor that is the same for all rows."""

    tensor: Any


@dataclass(frozen=True, eq=False)
class Operation(Expression):
    """A row-wise function of expressions and plain values."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    precision: Any


@dataclass(frozen=True, eq=False)
class Call(Expression):
    """A `Frozen` part's call. `leaves` are its flattened arguments, which `nesting` puts back."""

    part: Part = field(repr=False)
    leaves: tuple[Any, ...]
    nesting: Any
    precision: Any


@dataclass(frozen=True, eq=False)
class Output(Expression):
    """One of the tensors that a call returns."""

    call: Call
    number: int


def plain_key(value: Any) -> Hashable:
    """The key of an expression, or of plain data. Raises a TypeError for anything else."""
    if isinstance(value, Expression):
        return value.key
    if isinstance(value, list | tuple):
        return type(value).__name__, tuple(map(plain_key, value))
    if isinstance(value, dict):
        return tuple((name, plain_key(each)) for name, each in value.items())
    if isinstance(value, slice):
        return "slice", plain_key((value.start, value.stop, value.step))
    kinds = bool, int, float, str, torch.dtype, torch.memory_format
    if value is None or value is Ellipsis or isinstance(value, kinds):
        return repr(value)  # 1, 1.0 and True are equal, and promote differently
    raise TypeError(type(value).__name__)


def current_precision() -> Any:
    """The type that autocast computes in; None if it is off."""
    kind = device().type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def in_precision(precision: Any) -> AbstractContextManager[Any]:
    return torch.autocast(device().type, precision, enabled=precision is not None)  # type: ignore[no-any-return]
