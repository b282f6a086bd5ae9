"""Following which of a step's tensors are provably a function of each row alone."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from cerebro.torch import internals
from cerebro.torch.frozen.expressions import (
    Constant,
    Expression,
    Operation,
    current_precision,
    plain_key,
)
from cerebro.torch.frozen.snapshots import Snapshot
from cerebro.torch.tensors import to_array

_LARGEST_CONSTANT = 4096
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"}
_COPIES = {"contiguous", "clone", "detach"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "true_divide", "neg", "pow", "abs", "clamp", "relu"}
_ELEMENTWISE |= {"__rsub__", "__rdiv__", "__rtruediv__", "log1p", "sqrt", "tanh"}
_ELEMENTWISE |= {"eq", "ne", "gt", "ge", "lt", "le", "__eq__"}
_OTHERS = {"permute", "transpose", "__getitem__", "repeat", "expand", "interpolate"}
_ROW_WISE = _RESHAPES | _CASTS | _COPIES | _ELEMENTWISE | _OTHERS

Constants = dict[int, tuple[Snapshot, Constant]]
"""Constants that have been read, by their addresses, since reading one waits for the device."""


class _Known(NamedTuple):
    """A tensor, which is held so that its id stays its own, with its values when it was made."""

    tensor: Any
    snapshot: Snapshot
    expression: Expression


class Tracer(TorchFunctionMode):  # type: ignore[misc]
    """The expressions of one batch's tensors. While it records, it follows row-wise operations."""

    def __init__(self, rows: int, constants: Constants) -> None:
        super().__init__()
        self._rows, self._constants = rows, constants
        self._known: dict[int, _Known] = {}
        self.recording = False

    def note(self, tensor: Any, expression: Expression) -> None:
        if type(tensor) is torch.Tensor and tensor.shape[:1] == (self._rows,):
            self._known[id(tensor)] = _Known(tensor, Snapshot(tensor), expression)

    def expression_of(self, tensor: Any) -> Expression | None:
        """None if it has none, or if it has been written to since."""
        known = self._known.get(id(tensor))
        if known is None or tensor.requires_grad or not known.snapshot.matches(tensor):
            return None
        return known.expression

    def start(self) -> None:
        self.__enter__()
        self.recording = True

    def stop(self) -> None:
        """Does nothing within a mode that the user's code has entered since."""
        if self.recording and internals.is_innermost(self):
            self.__exit__(None, None, None)
            self.recording = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Under any mode, torch gives up some of its fused kernels."""
        was = self.recording
        self.stop()
        try:
            yield
        finally:
            if was and not self.recording:
                self.start()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        if name not in _ROW_WISE or not any(id(each) in self._known for each in args):
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        fresh = type(result) is torch.Tensor and id(result) not in self._known
        if fresh and result.shape[:1] == (self._rows,):
            with suppress(TypeError):  # an argument that is neither known nor plain
                if step := self._step(name, func, args, kwargs, result):
                    function, given, options = step
                    precision = current_precision()
                    key = function, plain_key(given), plain_key(options), precision
                    self.note(result, Operation(key, function, given, options, precision))
        return result

    def _step(self, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """A function, arguments and keywords that do the same to any number of rows; or None."""
        if name in _ELEMENTWISE:
            return func, tuple(self._operand(each, result) for each in args), kwargs
        first, rest = args[0], args[1:]
        source = self.expression_of(first)
        if source is None or result.device != first.device:
            return None
        if name in _RESHAPES:
            return result.dtype == first.dtype and (_reshaped, (source, result.shape[1:]), {})
        if name in _CASTS or name in _COPIES:
            return _cast, (source, result.dtype, _memory_format(result)), {}
        if name == "expand":
            sizes = (-1, *result.shape[1:])
            return result.ndim == first.ndim and (torch.Tensor.expand, (source, sizes), {})
        kept = name == "interpolate" or (not kwargs and _keeps_rows(name, rest, first.ndim))
        return kept and (func, (source, *rest), kwargs)

    def _operand(self, value: Any, result: Any) -> Any:
        """An expression that lines up with the result's rows, a constant, or the value itself."""
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self._known:
            return self.expression_of(value) or value if value.ndim == result.ndim else value
        same_for_all = value.ndim < result.ndim or len(value) == 1
        if value.requires_grad or not same_for_all or value.numel() > _LARGEST_CONSTANT:
            return value
        read = self._constants.get(internals.address(value))
        if read is None or not read[0].has_memory_of(value):
            snapshot = Snapshot(value)
            key = value.dtype, value.shape, value.device, to_array(value).tobytes()
            read = self._constants[internals.address(value)] = (
                snapshot,
                Constant(key, snapshot.copy),
            )
        return read[1]


def _keeps_rows(name: str, rest: tuple[Any, ...], ndim: int) -> bool:
    """Whether these arguments leave the first axis as it is."""
    given = tuple(rest[0]) if len(rest) == 1 and isinstance(rest[0], list | tuple) else rest
    if name == "__getitem__":
        simple = all(type(each) in (int, slice, type(None), type(...)) for each in given)
        if not (simple and given) or isinstance(rest[0], list):
            return False
        axes = sum(each is not None for each in given[1:])
        return given[0] == slice(None) or (given[0] is ... and axes < ndim)
    if not all(type(each) is int for each in given):
        return False
    if name == "repeat":
        return len(given) == ndim and given[0] == 1
    return bool(given[0] % ndim == 0 if name == "permute" else all(n % ndim for n in given))


def _memory_format(tensor: Any) -> Any:
    formats = torch.contiguous_format, torch.channels_last
    found = (each for each in formats if tensor.is_contiguous(memory_format=each))
    return next(found, torch.preserve_format)


def _reshaped(tensor: Any, row_shape: tuple[int, ...]) -> Any:
    return tensor.reshape(len(tensor), *row_shape)


def _cast(tensor: Any, dtype: Any, memory_format: Any) -> Any:
    return tensor.to(dtype, copy=True, memory_format=memory_format)
