"""SciPy's and Optuna's distributions as dimensions, which need neither library."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from cerebro.errors import ConfigError
from cerebro.space.dimensions import (
    Choice,
    Range,
    hp_choice,
    hp_loguniform,
    hp_qloguniform,
    hp_quniform,
    hp_uniform,
)

QUANTILES = 4096
MAX_OPTIONS = 100_000


@dataclass(frozen=True, repr=False)
class Quantiles(Range):
    """A range whose scale is a table of evenly spaced quantiles.

    With a `q` of 1 it takes only the integers in the table. Otherwise it interpolates.
    """

    table: tuple[float, ...] = ()

    @property
    def size(self) -> float:
        return len(self.values()) if self.q else super().size

    def values(self) -> Sequence[float]:
        return sorted(set(self.table))

    def nearest(self, value: float) -> float:
        if self.q is None:
            return super().nearest(value)
        return min(self.values(), key=lambda each: abs(each - value))

    def at(self, unit: float) -> float:
        count = len(self.table)
        if self.q:
            return self.table[min(int(unit * count), count - 1)]
        return float(np.interp(unit * count - 0.5, np.arange(count), self.table))

    def unit_of(self, value: float) -> float:
        ends = bisect_left(self.table, value) + bisect_right(self.table, value)
        return ends / 2 / len(self.table)

    def __repr__(self) -> str:
        return f"<a distribution from {self.low:.3g} to {self.high:.3g}>"


def as_dimension(value: Any, path: str) -> Any:
    """The dimension that a library's distribution stands for. Any other value stays as it is."""
    modules = [kind.__module__ for kind in type(value).__mro__]
    try:
        if "optuna.distributions" in modules:
            return _of_optuna(value)
        if any(module.startswith("scipy.stats.") for module in modules):
            return _of_scipy(value)
    except ConfigError as error:
        raise ConfigError(f'The distribution of "{path}" cannot be searched: {error}') from None
    return value


def numbers(low: float, high: float, step: float | None = None, log: bool = False) -> Any:
    """The dimension of `low`, `low + step` and so on up to `high`; with no step, of all between."""
    if low == high:
        return low
    if step is None:
        return hp_loguniform(low=low, high=high) if log else hp_uniform(low, high)
    first, last, stride = (Decimal(repr(number)) for number in (low, high, step))
    if not first % stride:
        return hp_qloguniform(low=low, high=high, q=step) if log else hp_quniform(low, high, step)
    count = int((last - first) // stride) + 1
    if count > MAX_OPTIONS:
        raise ConfigError(
            f"It has {count:,} steps that are not multiples of {step!r}, and the limit is "
            f"{MAX_OPTIONS:,}. Start it at a multiple."
        )
    return hp_choice(type(low + step)(first + number * stride) for number in range(count))


def tabulated(quantile: Callable[[Any], Any], discrete: bool = False) -> Any:
    """The dimension of a quantile function. It leaves out a tail of 1 in 8,192 at each end."""
    found = np.asarray(quantile((np.arange(QUANTILES) + 0.5) / QUANTILES), float)
    if not np.isfinite(found).all():
        raise ConfigError("Its quantiles are not finite. Check its parameters.")
    if discrete and (found % 1).any():
        raise ConfigError("Its values are neither continuous nor integers. List them in hp_choice.")
    # The last digits differ between machines, and would change a search's fingerprint.
    table = tuple(int(value) if discrete else float(f"{value:.9g}") for value in found)
    if table[0] == table[-1]:
        return table[0]
    return Quantiles(table[0], table[-1], q=1 if discrete else None, table=table)


def _of_optuna(distribution: Any) -> Choice | Range | float:
    if hasattr(distribution, "choices"):
        return hp_choice(distribution.choices)
    found: Choice | Range | float = numbers(
        distribution.low, distribution.high, distribution.step, distribution.log
    )
    return found


def _of_scipy(distribution: Any) -> Any:
    quantile = getattr(distribution, "ppf", None) or getattr(distribution, "icdf", None)
    if quantile is None:
        return distribution
    family = getattr(distribution, "dist", distribution)
    try:
        if np.ndim(quantile(0.5)):
            raise ConfigError("Its parameters are arrays. Give each number its own distribution.")
    except TypeError:
        raise ConfigError("It lacks its parameters. Write, say, loguniform(1e-4, 1e-1).") from None
    low, high = (np.asarray(end).item() for end in distribution.support())
    name = getattr(family, "name", None)
    shifted = name in ("loguniform", "reciprocal") and not np.isclose(
        quantile(0.5) ** 2, low * high, atol=0
    )
    if name in ("uniform", "randint", "loguniform", "reciprocal") and low <= high and not shifted:
        if name == "randint":
            return numbers(int(low), int(high), 1)
        return numbers(float(low), float(high), log=name != "uniform")
    kinds = " ".join(kind.__name__ for kind in type(family).__mro__)
    return tabulated(quantile, "discrete" in kinds.lower())
