"""The tensor that a model's own code sees in place of a padded one."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from cerebro.errors import ConfigError
from cerebro.torch.packing import internals
from cerebro.torch.packing.rules import RULES
from cerebro.torch.packing.tokens import NeedsPadding, Tokens

_FACTS = frozenset(
    [
        *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
        *(getattr(torch.Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "is_nested")),
        *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__")),
        *(torch.Tensor.is_floating_point, torch.is_floating_point, torch.Tensor.is_contiguous),
    ]
)
_REQUIRES_GRAD = torch.Tensor.requires_grad.__get__
_UNFORESEEN = NeedsPadding, TypeError, AttributeError, LookupError, ValueError
"""What a rule raises for arguments that it does not take. The plain step shows a true fault."""

_steps: list[list[weakref.ref[Any]]] = []
"""For the step that is running, if any, all the packed tensors that it has made."""


class Packed(torch.Tensor):  # type: ignore[misc]
    """A tensor with the shape of a padded one, which has values only for the real `tokens`.

    A function with a rule gives what it would for the padded tensor. Any other raises
    `NeedsPadding`, so no result can depend on a value that was never computed.
    """

    tokens: Tokens

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function in _FACTS:
            with internals.ignoring_subclasses():
                return function(*args, **options)
        name = function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        try:
            return wrap(_apply(name, function, args, options))
        except NeedsPadding as error:
            raise _explain(str(error) or f"applies {name} to padded positions") from None

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:
        raise _explain(f"applies {function} to padded positions")


@contextmanager
def packing() -> Iterator[list[weakref.ref[Any]]]:
    """Run a step that catches `NeedsPadding`. Gives a list of the packed tensors that it makes."""
    _steps.append([])
    try:
        yield _steps[-1]
    finally:
        _steps.pop()


def wrap(value: Any) -> Any:
    """Put a `Packed` around some `Tokens`, or around each in a tuple."""
    if type(value) is tuple:
        return tuple(map(wrap, value))
    if type(value) is not Tokens:
        return value
    packed = internals.make_hollow(Packed, value.shape, value.empty)
    packed.tokens = value
    if _steps:
        _steps[-1].append(weakref.ref(packed))
    return packed


def _apply(name: str, function: Any, args: Any, options: dict[str, Any]) -> Any:
    found: list[Tokens] = []
    given = _swap((args, options), lambda packed: found.append(packed.tokens) or packed.tokens)  # type: ignore[func-returns-value]
    if internals.is_in_custom_function():
        raise NeedsPadding("passes padded positions to an autograd.Function")
    if any(each.region is not internals.get_saving_hook() for each in found):
        raise NeedsPadding("makes checkpoints of its own")
    if function == _REQUIRES_GRAD:
        return found[0].compute().requires_grad
    rule = RULES.get(name.strip("_") if name.startswith("__") else name)
    if rule and found:
        with suppress(*_UNFORESEEN):
            return rule(function, *given[0], **given[1])
    may_write = name.startswith(("__i", "__set")) or name.endswith("_") != name.endswith("__")
    if may_write or options.get("inplace") or {each.places.is_full for each in found} != {True}:
        raise NeedsPadding
    args, options = _swap((args, options), lambda packed: packed.tokens.pad())
    return function(*args, **options)  # these tensors have no padding


def _swap(value: Any, change: Callable[[Packed], Any]) -> Any:
    """Replace each packed tensor among some arguments."""
    if type(value) in (tuple, list):
        return type(value)([_swap(each, change) for each in value])
    if type(value) is dict:
        return {key: _swap(each, change) for key, each in value.items()}
    return change(value) if type(value) is Packed else value


def _explain(reason: str) -> BaseException:
    if _steps:
        return NeedsPadding(reason)
    return ConfigError(
        f"After a step that skipped its padding, the code {reason} of that step. Keep only the "
        "real tokens, as hidden[mask] does, or pass fuse=False to the search."
    )
