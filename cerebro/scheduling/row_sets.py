"""Putting the costs of trials that were validated on different rows on one scale."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence


def align_costs(costs: Sequence[float], row_sets: Sequence[str | None]) -> list[float]:
    """The costs themselves, if all are of one set of rows; or else each one's rank in its own.

    A rank runs from 0, the best, to 1. An infinite cost, which is a failure's, stays infinite.
    """
    if len(set(row_sets) - {None}) < 2:
        return list(costs)
    rivals = defaultdict[str | None, list[float]](list)
    for position in sorted(range(len(costs)), key=costs.__getitem__):
        rivals[row_sets[position]].append(costs[position])
    return [_rank(cost, rivals[rows]) for cost, rows in zip(costs, row_sets, strict=True)]


def _rank(cost: float, ordered: list[float]) -> float:
    if cost == math.inf:
        return cost
    return (bisect_left(ordered, cost) + bisect_right(ordered, cost)) / 2 / len(ordered)
