"""Greedy ensemble selection with replacement (Caruana et al., 2004), stopped by held-out rows."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from cerebro.data.tensors.decoding import Array

Cost = Callable[[Counter[int], Array], float]
"""Measures the mean of candidates, each taken so many times, on the rows of these numbers."""

MOST_STEPS = 16


def select(cost: Cost, candidates: int, units: Array, size: int | None) -> Counter[int]:
    """Counts how often each candidate is taken. Rows of one unit are held out together.

    Each half of the rows makes a selection, and the other half tells after which step it began to
    fit noise. The selection from all rows then takes so many steps.
    """
    halves = [np.flatnonzero(units % 2 == side) for side in (0, 1)]
    steps = max(MOST_STEPS, size or 0)
    if all(map(len, halves)):
        paths = [_climb(cost, candidates, half, steps, size) for half in halves]
        held_out = [
            [cost(taken, half) for taken in path]
            for path, half in zip(paths, halves[::-1], strict=True)
        ]
        steps = int(np.argmin(np.sum(held_out, axis=0))) + 1
    return _climb(cost, candidates, np.arange(len(units)), steps, size)[-1]


def _climb(
    cost: Cost, candidates: int, rows: Array, steps: int, size: int | None
) -> list[Counter[int]]:
    """Lists the selection after each step, which adds the candidate that costs least."""
    path = [Counter[int]()]
    for _ in range(steps):
        taken = path[-1]
        allowed = sorted(taken) if len(taken) == size else range(candidates)
        path.append(min((taken + Counter([n]) for n in allowed), key=lambda c: cost(c, rows)))
    return path[1:]
