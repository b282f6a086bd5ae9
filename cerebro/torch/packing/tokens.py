"""A padded tensor's values at its real tokens, which are computed when they are asked for."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch

from cerebro.torch.internals import version
from cerebro.torch.packing.internals import get_saving_hook


class NeedsPadding(BaseException):
    """The code may depend on values at padded positions. No `except Exception` may hide that."""


class Places:
    """The positions of a batch that have values. Its tokens are numbered row by row.

    Attributes:
        real: A boolean tensor of (rows, steps).
        positions: Each token's position in the flattened batch.
        plans: What attention has worked out for these tokens as its queries.
    """

    def __init__(self, real: Any) -> None:
        self.real = real
        self.rows, self.steps = real.shape
        self.positions = real.flatten().nonzero()[:, 0]
        self.is_full = len(self.positions) == real.numel()
        self.plans: dict[Any, Any] = {}

    @cached_property
    def numbers(self) -> Any:
        """The number of the token at each position, or -1."""
        counted = self.real.flatten().cumsum(0).view_as(self.real) - 1
        return counted.masked_fill(~self.real, -1)


class Tokens:
    """A tensor of (rows, ..., steps, ...), held as (1, ..., tokens, ...).

    Attributes:
        axis: That of the steps. It is 0 where rows and steps have been flattened into one axis.
        empty: What it holds for no tokens, which tells its type and its other axes.
        shape: That of the padded tensor.
        is_dear: Whether the last part that was computed is worth keeping, as logits are.
    """

    def __init__(self, places: Places, axis: int, empty: Any) -> None:
        self.places, self.axis, self.empty = places, axis, empty
        self.region = get_saving_hook()
        shape = list(empty.shape)
        shape[0] = places.rows
        shape[axis] = places.steps if axis else places.rows * places.steps
        self.shape, self.ndim = tuple(shape), len(shape)
        self.is_dear = False
        self._values: Any = None
        self._part: tuple[Any, Any] | None = None
        self._recipe: _Recipe | None = None
        self._source: tuple[Tokens, Any] | None = None

    @classmethod
    def hold(cls, places: Places, axis: int, values: Any) -> "Tokens":
        """Wrap values that have been computed."""
        tokens = cls(places, axis, values.new_empty(_resize(values.shape, axis, 0)))
        tokens._values = values
        return tokens

    @classmethod
    def pack(cls, places: Places, axis: int, padded: Any) -> "Tokens":
        """Take the real tokens of a padded tensor, whose rows or steps may be broadcast."""
        positions = places.positions
        if not axis:
            return cls.hold(places, 0, padded.index_select(0, positions))
        if padded.shape[0] < places.rows:
            positions = positions % places.steps
        elif padded.shape[axis] < places.steps:
            positions = positions // places.steps
        values = padded.movedim(axis, 1).flatten(0, 1).index_select(0, positions)
        return cls.hold(places, axis, values[None].movedim(1, axis))

    def then(
        self,
        function: Callable[..., Any],
        others: Sequence[Any] = (),
        axis: int | None = None,
        empty: Any = None,
    ) -> "Tokens":
        """Put off `function(self, *others)`, which must treat each token by itself."""
        operands = self, *others
        if empty is None:
            with torch.no_grad():
                empty = function(*(x.empty if type(x) is Tokens else x for x in operands))
        result = Tokens(self.places, self.axis if axis is None else axis, empty)
        result._recipe = _Recipe(function, operands)
        return result

    def narrow(self, numbers: Any) -> "Tokens":
        """Make the part of the batch whose positions have these numbers, as of a slice."""
        part = Tokens(Places(numbers >= 0), self.axis, self.empty)
        part._source = self, numbers[numbers >= 0]
        return part

    def compute(self, chosen: Any = None, known: dict[Any, Any] | None = None) -> Any:
        """Compute the values of the tokens with these numbers, or else of all, which are kept."""
        if self._values is not None and chosen is None:
            return self._values
        known = {} if known is None else known
        if (self, id(chosen)) in known:
            return known[self, id(chosen)][0]
        if self._values is not None:
            values = self._values.index_select(self.axis, chosen)
        elif self._part and chosen is not None and torch.equal(self._part[0], chosen):
            return self._part[1]
        elif self._source:
            whole, numbers = self._source
            return whole.compute(numbers if chosen is None else numbers[chosen], known)
        else:
            assert self._recipe
            values = self._recipe.follow(chosen, known)
            self._part = (chosen, values) if self.is_dear and chosen is not None else None
        if chosen is None:
            self._values, self._recipe = values, None
        else:
            known[self, id(chosen)] = values, chosen  # which keeps its id
        return values

    def pick(self, numbers: Any) -> Any:
        """Compute the tokens with these numbers, as (*numbers.shape, ...). None may be padding."""
        if (numbers < 0).any():
            raise NeedsPadding
        values = self._flatten(self.compute(numbers.flatten()))
        return values.reshape(*numbers.shape, *values.shape[1:])

    def list_all(self) -> Any:
        """Compute all tokens, as (tokens, ...)."""
        return self._flatten(self.compute())

    def pad(self) -> Any:
        """Make the padded tensor, with zeros for its padding."""
        places, values = self.places, self.list_all()
        if not places.is_full:
            zeros = values.new_zeros(places.real.numel(), *values.shape[1:])
            values = zeros.index_copy_(0, places.positions, values)
        if not self.axis:
            return values
        return values.unflatten(0, places.real.shape).movedim(1, self.axis)

    def _flatten(self, values: Any) -> Any:
        return values.squeeze(0).movedim(self.axis - 1, 0) if self.axis else values


class _Recipe:
    """A call that has been put off, with the modes under which it was made."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        self._function, self._operands = function, operands
        self._modes = torch.is_grad_enabled(), read_autocast()
        self._versions = self._list_versions()

    def follow(self, chosen: Any, known: dict[Any, Any]) -> Any:
        if self._list_versions() != self._versions:
            raise NeedsPadding("changes a tensor in place")
        has_grad, half = self._modes
        is_set = half == read_autocast()
        casting = nullcontext() if is_set else torch.autocast("cpu", half, bool(half))
        with torch.set_grad_enabled(has_grad), casting:
            values = [x.compute(chosen, known) if type(x) is Tokens else x for x in self._operands]
            return self._function(*values)

    def _list_versions(self) -> list[int]:
        tensors = (each for each in self._operands if isinstance(each, torch.Tensor))
        return [version(each) for each in tensors if not each.is_inference()]


def read_autocast() -> Any:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def _resize(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]
