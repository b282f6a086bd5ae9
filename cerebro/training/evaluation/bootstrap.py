"""Intervals of any metrics, from units that are drawn again with replacement.

A *unit* is a set of rows that is independent of the others: one row, a group, or a block of time.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cerebro.data.tensors.decoding import Array, positions_in_lists

CONFIDENCE = 0.95
RESAMPLES = 1000
MAX_DRAWN = 50_000
"""Of more rows a resample draws about this many, and its distance from the value is scaled down."""

_LEAST_UNITS = 20  # in a resample, if there are so many, however large they are
_LEAST_RESAMPLES = 200
_FARTHEST = 2.2  # standard deviations, beyond which the resamples of few units seldom go

Statistic = Callable[[Sequence[Array]], dict[str, float]]
"""Values by name, from the numbers of the rows that were drawn in each sample."""


class Interval(NamedTuple):
    """A value, and the ends of its interval. They are NaN if too few resamples gave a number."""

    value: float
    low: float
    high: float


def intervals(
    statistic: Statistic, sizes: Sequence[int], seed: int, units: Array | None = None
) -> dict[str, Interval]:
    """Percentile intervals, widened as far as few units and a skewed metric call for.

    A resample on which a metric has no value, as AUC has none on one class, is left out for it.

    Args:
        sizes: The rows in each sample, such as a fold's.
        units: Each row's unit, numbered from 0 through all samples. By default each is its own.
    """
    units = np.arange(sum(sizes)) if units is None else units
    reach, found = _count_errors(units), {}
    resampled = _resample(statistic, sizes, units, seed)
    for name, (value, offsets) in resampled.items():
        below, above = _find_margin(-offsets, reach), _find_margin(offsets, reach)
        found[name] = Interval(value, value - below, value + above)
    return found


def find_jackknife_margin(by_sample: Array) -> float:
    """Finds how far the interval of a mean over samples, such as folds, reaches to each side.

    Args:
        by_sample: For each sample, its values without each of its equal blocks in turn.
    """
    samples, blocks = by_sample.shape
    error = math.sqrt((blocks - 1) * by_sample.var(axis=1).sum()) / samples
    return float(_find_students_t(samples * (blocks - 1)) * error)


def _find_students_t(freedom: float) -> float:
    """The bound that Student's t stays within at `CONFIDENCE`. SciPy is slow to import.

    With t = sqrt(freedom) * tan(angle), the angle has the density cos(angle) ** (freedom - 1).
    """
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)
    below = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * below[-1], below, edges[1:]))


def _count_errors(units: Array) -> float:
    """How many of the resamples' standard deviations an interval reaches to each side.

    It is 1.96 for many units. Units of unequal size count as fewer, by Kish's formula.
    """
    sizes = np.bincount(units).astype("float64")
    count = max(2, sizes.sum() ** 2 / (sizes**2).sum())
    return _find_students_t(count - 1) * math.sqrt(count / (count - 1))


def _find_margin(offsets: Array, reach: float) -> float:
    """How far above the value its interval ends.

    A sample that missed the rare large values also looks steadier than it is. So if the resamples
    lean upward, the end moves out by their skewness.
    """
    if offsets.std() > 0:
        reach += max(0, float(np.mean(((offsets - offsets.mean()) / offsets.std()) ** 3)))
    percentile = float(np.quantile(offsets, NormalDist().cdf(reach)))
    if reach < _FARTHEST:
        return percentile
    return max(percentile, reach * float(offsets.std()))


def _resample(
    statistic: Statistic, sizes: Sequence[int], units: Array, seed: int
) -> dict[str, tuple[float, Array]]:
    """Measures each value, and the resamples' offsets from it: one NaN, if most have no value."""
    values, count = statistic([np.arange(size) for size in sizes]), int(units.max()) + 1
    taken = min(count, max(_LEAST_UNITS, math.ceil(count * MAX_DRAWN / len(units))))
    affordable = RESAMPLES * MAX_DRAWN * count // (taken * len(units))
    resamples = min(RESAMPLES, max(_LEAST_RESAMPLES, affordable))
    spans = list(pairwise(accumulate(sizes, initial=0)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        draws = _draw_rows(units, taken, resamples, seed)
        drawn = [statistic(_split_by_sample(rows, spans)) for rows in draws]
    found = {}
    for name, value in values.items():
        own = [each[name] for each in drawn if math.isfinite(each.get(name, math.nan))]
        own = own if len(own) >= resamples / 2 and count > 1 else [math.nan]
        found[name] = value, (np.array(own) - value) * math.sqrt(taken / count)
    return found


def _split_by_sample(rows: Array, spans: list[tuple[int, int]]) -> list[Array]:
    if len(spans) == 1:
        return [rows]
    return [rows[(start <= rows) & (rows < stop)] - start for start, stop in spans]


def _draw_rows(units: Array, taken: int, resamples: int, seed: int) -> Iterator[Array]:
    """Draws the rows of so many units, for each resample."""
    rng, sizes, by_unit = np.random.default_rng(seed), np.bincount(units), np.argsort(units)
    starts = np.cumsum(sizes) - sizes
    for _ in range(resamples):
        chosen = rng.integers(len(sizes), size=taken)
        if len(sizes) < len(units):  # some units have several rows
            chosen = np.repeat(starts[chosen], sizes[chosen]) + positions_in_lists(sizes[chosen])
        yield by_unit.take(chosen)
