"""Percentile intervals of any metrics, from rows that are drawn again with replacement."""

import math
import warnings
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from cerebro.data.tensors.decoding import Array

CONFIDENCE = 0.95
RESAMPLES = 1000
MAX_DRAWN = 50_000
"""Of more rows a resample draws only this many, and its distance from the value is scaled down."""

_QUICK = 60, 10_000  # resamples, and the rows in each

Statistic = Callable[[Sequence[Array]], dict[str, float]]
"""Values by name, from the numbers of the rows that were drawn in each sample."""


class Interval(NamedTuple):
    """A value, and the ends of its interval. They are NaN if too few resamples gave a number."""

    value: float
    low: float
    high: float


def intervals(statistic: Statistic, sizes: Sequence[int], seed: int) -> dict[str, Interval]:
    """Each sample, such as a fold's rows, is resampled within itself.

    A resample on which a metric has no value, as AUC has none on one class, is left out for it.
    """
    found = {}
    for name, (value, offsets) in _resampled(statistic, sizes, seed, RESAMPLES, MAX_DRAWN).items():
        ends = value + np.quantile(offsets, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        found[name] = Interval(value, *ends.tolist())
    return found


def quick_interval(
    statistic: Callable[[Sequence[Array]], float], sizes: Sequence[int], seed: int
) -> Interval:
    """A normal interval, which needs only a few small resamples to find its width."""
    value, offsets = _resampled(lambda rows: {"": statistic(rows)}, sizes, seed, *_QUICK)[""]
    margin = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * float(offsets.std())
    return Interval(value, value - margin, value + margin)


def _resampled(
    statistic: Statistic, sizes: Sequence[int], seed: int, resamples: int, most_rows: int
) -> dict[str, tuple[float, Array]]:
    """Each value, and how far from it the resamples' are; one NaN if most of them have none."""
    values, rng = statistic([np.arange(size) for size in sizes]), np.random.default_rng(seed)
    share = min(1, most_rows / sum(sizes))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        drawn = [
            statistic([rng.integers(size, size=math.ceil(size * share)) for size in sizes])
            for _ in range(resamples)
        ]
    found = {}
    for name, value in values.items():
        own = [each[name] for each in drawn if math.isfinite(each.get(name, math.nan))]
        own = own if len(own) >= resamples / 2 and max(sizes) > 1 else [math.nan]
        found[name] = value, (np.array(own) - value) * math.sqrt(share)
    return found
