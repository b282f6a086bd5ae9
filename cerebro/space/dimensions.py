"""The five `hp_*` functions and the dimensions that they make."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any

from cerebro.checks import finite_number, positive_number
from cerebro.errors import ConfigError

MAX_OPTIONS = 100_000

_UNLIKELY_EXPONENT = 10


@dataclass(frozen=True)
class Choice:
    """The dimension that `hp_choice` makes: one of some options."""

    options: tuple[Any, ...]

    def at(self, unit: float) -> int:
        """The index that lies `unit` of the way through the options."""
        return min(int(unit * len(self.options)), len(self.options) - 1)

    def sample_value(self) -> Any:
        """One option, drawn with Python's global generator, as are dimensions inside it."""
        return _sample(random.choice(self.options))

    def __repr__(self) -> str:
        return f"hp_choice({list(self.options)!r})"


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`. Every searcher reaches them through `at`."""

    low: float
    high: float
    log: bool = False
    q: float | None = None

    @property
    def steps(self) -> range:
        """The factors k for which k * q lies within the bounds."""
        low, high, q = (Decimal(repr(number)) for number in (self.low, self.high, self.q))
        return range(math.ceil(low / q), math.floor(high / q) + 1)

    @property
    def size(self) -> float:
        """How many values it has."""
        return math.inf if self.q is None else self.steps.stop - self.steps.start

    def values(self) -> Sequence[float]:
        """The values of a range that has a `q`."""
        return [self.multiple(step) for step in self.steps]

    def multiple(self, step: int) -> float:
        if isinstance(self.q, int):
            return step * self.q
        return float(step * Decimal(repr(self.q)))  # 3 * 0.1 is 0.3 here

    def nearest(self, value: float) -> float:
        """The value of this range that is closest to `value`."""
        if self.q is None:
            return float(min(max(value, self.low), self.high))
        steps = self.steps
        return self.multiple(min(max(round(value / self.q), steps[0]), steps[-1]))

    def at(self, unit: float) -> float:
        """The value that lies `unit` of the way through the range, on its own scale."""
        start, end = self._ends()
        value = start + unit * (end - start)
        return self.nearest(math.exp(value) if self.log else value)

    def unit_of(self, value: float) -> float:
        """How far through the range `value` lies, from 0 to 1: the inverse of `at`."""
        start, end = self._ends()
        unit = ((math.log(value) if self.log else value) - start) / (end - start)
        return min(max(unit, 0.0), 1.0)

    def sample_value(self) -> float:
        """One value, drawn with Python's global generator."""
        return self.at(random.random())

    def _ends(self) -> tuple[float, float]:
        low, high = self.low, self.high
        if self.q is not None:  # the first and last multiples get a whole step's share too
            low, high = (self.steps[0] - 0.5) * self.q, (self.steps[-1] + 0.5) * self.q
        return (math.log(low), math.log(high)) if self.log else (low, high)

    def __repr__(self) -> str:
        name = f"hp_{'' if self.q is None else 'q'}{'log' if self.log else ''}uniform"
        low, high, q = ("low=", "high=", "q=") if self.log else ("", "", "")
        step = "" if self.q is None else f", {q}{self.q!r}"
        return f"{name}({low}{self.low!r}, {high}{self.high!r}{step})"


def hp_choice(options: Iterable[Any]) -> Choice:
    """One of `options`, each as likely as the next. An option may hold further `hp_*`.

    >>> hp_choice([16, 64])
    >>> hp_choice([{"name": "adam"}, {"name": "sgd", "momentum": hp_uniform(0.5, 0.99)}])
    """
    if hasattr(options, "tolist"):
        options = options.tolist()
    if isinstance(options, str | bytes | Set | Mapping) or not isinstance(options, Iterable):
        raise ConfigError(
            f"hp_choice takes a list of options, in a fixed order; got {options!r}. "
            "Write, for example, hp_choice([16, 64])."
        )
    choice = Choice(tuple(islice(options, MAX_OPTIONS + 1)))
    if len(choice.options) > MAX_OPTIONS:
        raise ConfigError(
            f"hp_choice got over {MAX_OPTIONS:,} options, which is the limit. For a range of "
            "integers, write hp_quniform(low, high, 1)."
        )
    if not choice.options:
        raise ConfigError("hp_choice got no options. Give it at least one.")
    return choice


def hp_uniform(min: float, max: float) -> Range:
    """A float from `min` to `max`.

    >>> hp_uniform(0.0, 0.5)
    """
    return _range("hp_uniform", min, max)


def hp_quniform(min: float, max: float, q: float) -> Range:
    """A multiple of `q` from `min` to `max`, both included; an int if `q` is one.

    >>> hp_quniform(16, 256, 16)
    """
    return _range("hp_quniform", min, max, q=positive_number("hp_quniform's q", q))


def hp_loguniform(
    min: float | None = None,
    max: float | None = None,
    *,
    low: float | None = None,
    high: float | None = None,
) -> Range:
    """A float from `low` to `high`, uniform in its logarithm.

    `min` and `max` give the bounds as base-10 exponents instead, and are refused if they could as
    well be the bounds themselves, as 0.5 and 2 could. These two are the same:

    >>> hp_loguniform(low=1e-4, high=1e-1)
    >>> hp_loguniform(-4, -1)
    """
    return _range("hp_loguniform", *_bounds("hp_loguniform", min, max, low, high), log=True)


def hp_qloguniform(
    min: float | None = None,
    max: float | None = None,
    q: float | None = None,
    *,
    low: float | None = None,
    high: float | None = None,
) -> Range:
    """Like `hp_loguniform`, but a multiple of `q`; an int if `q` is one.

    >>> hp_qloguniform(low=16, high=1024, q=16)
    """
    q = positive_number("hp_qloguniform's q", q)
    bounds = _bounds("hp_qloguniform", min, max, low, high, q)
    return _range("hp_qloguniform", *bounds, log=True, q=q)


def _range(name: str, low: Any, high: Any, log: bool = False, q: float | None = None) -> Range:
    low = finite_number(f"{name}'s lower bound", low)
    high = finite_number(f"{name}'s upper bound", high)
    if low >= high:
        raise ConfigError(
            f"{name} needs its lower bound below its upper bound; got {low!r} and {high!r}. "
            "Put the smaller first, or write a constant in the space."
        )
    dimension = Range(low, high, log, q)
    if q is not None and not dimension.steps:
        raise ConfigError(f"{dimension!r} holds no multiple of {q!r}. Use a smaller q.")
    return dimension


def _bounds(
    name: str, first: Any, second: Any, low: Any, high: Any, q: float | None = None
) -> tuple[float, float]:
    """A logarithmic range's bounds, from two exponents or from `low` and `high`."""
    if first is None and second is None:
        return positive_number(f"{name}'s low", low), positive_number(f"{name}'s high", high)
    if low is not None or high is not None:
        raise ConfigError(
            f"{name} takes either two exponents, or low= and high=; got some of each."
        )
    first, second = finite_number(f"{name}'s min", first), finite_number(f"{name}'s max", second)
    step = "" if q is None else f", q={q!r}"
    refusal = (
        f"{name}({first!r}, {second!r}) would draw from 10**{first!r} to 10**{second!r}, "
        "because positional arguments are base-10 exponents. To give the bounds themselves, "
        f"write {name}(low={first if first > 0 else '...'}, high={second!r}{step})."
    )
    if max(first, second) >= _UNLIKELY_EXPONENT:
        raise ConfigError(refusal)
    low, high = (float(Decimal(10) ** Decimal(repr(each))) for each in (first, second))
    if _may_be_bounds(first, second, q):
        raise ConfigError(
            f"{refusal} If you mean those powers, write {name}(low={low!r}, high={high!r}{step})."
        )
    if _is_natural_log(first) and _is_natural_log(second):
        raise ConfigError(
            f"{name}({first!r}, {second!r}) has natural logarithms, but positional arguments are "
            f"base-10 exponents. Write {name}(low={math.exp(first):g}, "
            f"high={math.exp(second):g}{step})."
        )
    return low, high


def _may_be_bounds(first: float, second: float, q: float | None) -> bool:
    """Whether two exponents could as well be the bounds of a range."""
    low, high = sorted((first, second))
    if q is not None:
        return low > 0 and Range(low, high, q=q).size > 1
    return low > 0 or (low == 0 and high < 1)


def _is_natural_log(exponent: float) -> bool:
    """Whether it is the natural logarithm of a round number, as Hyperopt's bounds are."""
    power = math.exp(exponent)
    return power > 0 and math.isclose(power, float(f"{power:.3g}"), rel_tol=1e-12)


def _sample(node: Any) -> Any:
    if isinstance(node, Choice | Range):
        return node.sample_value()
    if type(node) is dict:
        return {key: _sample(value) for key, value in node.items()}
    return type(node)(map(_sample, node)) if type(node) in (list, tuple) else node
