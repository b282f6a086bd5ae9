"""A model's floats as inputs of its traced step, so that trials which differ in them share it.

Keras keeps a dropout rate or a beta as a Python float, which a trace would bake in. So for the
length of a trace, each is replaced by a `Number`. Its value can reach the graph in only two ways:
as an input, which each trial fills in for itself; or through Python, as in `if rate > 0`, and
then only trials that give the same answer may use the graph.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

MOST_INPUTS = 64
"""The most numbers that a step takes. Any more are baked in."""
MOST_SHARED = 32

_REALS = (float, np.float32, np.float64)
_OPERANDS = (*_REALS, int, bool)

Formula = tuple[Any, ...]
"""How to work a value out: `(place,)` among a trial's numbers, or `(function, *operands)`."""
Item = TypeVar("Item")


@dataclass
class Usage:
    """What a trace has done with the numbers: the inputs that it takes, and what Python learned."""

    inputs: list[Formula] = field(default_factory=list)
    answers: dict[Formula, str] = field(default_factory=dict)

    def fits(self, values: Sequence[Any]) -> bool:
        """Whether a trial with these numbers would have traced the same graph."""
        with suppress(ArithmeticError, TypeError, ValueError):  # as its own trace will say
            self.fill(values)
            return all(repr(_evaluate(f, values)) == answer for f, answer in self.answers.items())
        return False

    def fill(self, values: Sequence[Any]) -> list[float]:
        """Works out the step's inputs for a trial with these numbers."""
        filled = [float(_evaluate(formula, values)) for formula in self.inputs]
        return filled + [0.0] * (MOST_INPUTS - len(filled))

    def copy(self) -> "Usage":
        return Usage(list(self.inputs), dict(self.answers))


class Number:
    """Stands for a float in a trace. Each Keras backend's subclass converts it to a tensor.

    Arithmetic with other numbers stays in Python, so it rounds as it does without a stand-in.
    """

    __slots__ = ("_formula", "_usage", "_value", "source")

    def __init__(self, value: Any, formula: Formula, usage: Usage, source: Any) -> None:
        """`source` is where the backend's trace finds its inputs."""
        self._value, self._formula, self._usage, self.source = value, formula, usage, source

    def claim_input(self) -> int | None:
        """Gives its place among the step's inputs; None if they are all taken."""
        inputs = self._usage.inputs
        if self._formula not in inputs and len(inputs) < MOST_INPUTS:
            inputs.append(self._formula)
        return inputs.index(self._formula) if self._formula in inputs else None

    def reveal(self) -> Any:
        """Gives its value to Python, which ties the graph to that value."""
        self._usage.answers[self._formula] = repr(self._value)
        return self._value

    def meet(self, tensor: Any) -> Any:
        """Gives what to use in its place in an operation with something that is no number."""
        return self.reveal()

    @property
    def kind(self) -> type:
        return type(self._value)

    def _apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        others = [each for each in operands if each is not self]
        is_traced = [isinstance(each, Number) and each._usage is self._usage for each in others]
        if others and not (any(is_traced) or type(others[0]) in _OPERANDS):
            return function(*(self.meet(others[0]) if each is self else each for each in operands))
        value = function(*(o._value if isinstance(o, Number) else o for o in operands))
        parts = (o._formula if isinstance(o, Number) else (type(o), o) for o in operands)
        result = type(self)(value, (function, *parts), self._usage, self.source)
        return result if type(value) in _REALS else result.reveal()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(float, name):
            raise AttributeError(name)
        return getattr(self.reveal(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.reveal(), dtype)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and len(operands) <= 2 and not options:
            return self._apply(function, *operands)
        plain = [each.reveal() if isinstance(each, Number) else each for each in operands]
        return getattr(function, method)(*plain, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.kind, (float(self),)


def _define_operators() -> None:
    def make_plain(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *others: self._apply(function, self, *others)

    def make_reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: self._apply(function, other, self)

    def make_revealing(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *others: function(self.reveal(), *others)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        setattr(Number, f"__r{name}__", make_reflected(getattr(operator, name)))
        setattr(Number, f"__{name}__", make_plain(getattr(operator, name)))
    for name in ("lt", "le", "eq", "ne", "ge", "gt", "neg", "pos", "abs"):
        setattr(Number, f"__{name}__", make_plain(getattr(operator, name)))
    Number.__bool__ = make_plain(bool)  # type: ignore[attr-defined]
    revealing: list[Any] = [float, int, round, hash, str, repr, format, math.trunc]
    for function in revealing:
        setattr(Number, f"__{function.__name__}__", make_revealing(function))


_define_operators()


def _evaluate(formula: Formula, values: Sequence[Any]) -> Any:
    head, *operands = formula
    if not operands:
        return values[head]
    return head(*(_evaluate(each, values) if type(each) is tuple else each for each in operands))


class Numbers:
    """The floats that some dicts and lists hold, with the `values` that they have now."""

    def __init__(self, holders: Iterable[Any] = ()) -> None:
        self._holders = list({id(holder): holder for holder in holders}.values())
        self._places = [
            (holder, key)
            for holder in self._holders
            for key, value in _list_items(holder)
            if type(value) in _REALS
        ]
        self.values = [holder[key] for holder, key in self._places]

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Within this, each number tells only its place and its type, as for a graph's key."""
        with self._replaced([f"number {n}, {type(v)}" for n, v in enumerate(self.values)]):
            yield

    @contextmanager
    def traced(self, cls: type[Number], usage: Usage, source: Any) -> Iterator[None]:
        """Within this, each is a `Number`, and `usage` records what becomes of them."""
        with self._replaced([cls(v, (n,), usage, source) for n, v in enumerate(self.values)]):
            yield

    @contextmanager
    def _replaced(self, stand_ins: list[Any]) -> Iterator[None]:
        before = [holder[key] for holder, key in self._places]
        for (holder, key), stand_in in zip(self._places, stand_ins, strict=True):
            holder[key] = stand_in
        try:
            yield
        finally:
            for (holder, key), stand_in, value in zip(self._places, stand_ins, before, strict=True):
                if holder[key] is stand_in:
                    holder[key] = value
            for holder in self._holders:  # in which a user's layer may have left a result
                for key, value in _list_items(holder):
                    if isinstance(value, Number):
                        holder[key] = value.reveal()


def _list_items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


class Shelf(Generic[Item]):
    """What a process has lately traced or compiled, for the next trial that it fits."""

    def __init__(self) -> None:
        self.entries: list[tuple[Hashable, Usage, Item]] = []

    def find(self, key: Hashable, values: Sequence[Any] = ()) -> Item | None:
        for place, (other, usage, item) in enumerate(self.entries):
            if other == key and usage.fits(values):
                self.entries.append(self.entries.pop(place))
                return item
        return None

    def add(self, key: Hashable, usage: Usage, item: Item) -> None:
        self.entries.append((key, usage, item))
        del self.entries[:-MOST_SHARED]
