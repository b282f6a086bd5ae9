"""How often the 95% intervals of `evaluate` and `compare` hold the truth, on simulated errors.

Each row's error has a variance of 1. Half of that is its group's, or it follows the error before.
"""

import argparse
from collections.abc import Callable, Sequence

import numpy as np
from scipy.signal import lfilter

from cerebro.data.tensors.decoding import Array
from cerebro.training.evaluation.bootstrap import intervals
from cerebro.tune.judging.units import cut_into_blocks

Draw = Callable[[np.random.Generator], tuple[Array, Array]]
"""Gives each row's error and its unit."""

TRUTH = {"difference": 0.0, "MSE": 1.0, "accuracy": 0.6827}


def groups(count: int, spread: float = 0) -> Draw:
    """Groups of 20 rows, or of sizes whose logarithms have that standard deviation."""

    def draw(rng: np.random.Generator) -> tuple[Array, Array]:
        sizes = np.ceil(20 * rng.lognormal(0, spread, count)).astype(int)
        units = np.repeat(np.arange(count), sizes)
        return (rng.normal(size=count)[units] + rng.normal(size=len(units))) / 2**0.5, units

    return draw


def series(rows: int, correlation: float) -> Draw:
    def draw(rng: np.random.Generator) -> tuple[Array, Array]:
        shocks = rng.normal(size=rows) * (1 - correlation**2) ** 0.5
        shocks[0] = rng.normal()
        return lfilter([1], [1, -correlation], shocks), cut_into_blocks(np.arange(rows))

    return draw


CASES = {
    "30 independent rows": lambda rng: (rng.normal(size=30), np.arange(30)),
    "3 groups": groups(3),
    "5 groups": groups(5),
    "10 groups": groups(10),
    "40 groups": groups(40),
    "40 groups of unequal size": groups(40, 1),
    "250 steps, correlation 0.5": series(250, 0.5),
    "250 steps, correlation 0.9": series(250, 0.9),
    "2,000 steps, correlation 0.9": series(2000, 0.9),
}


def coverage(draw: Draw, repeats: int) -> dict[str, float]:
    """For each metric, the share of the intervals that hold its true value."""
    rng, held = np.random.default_rng(0), dict.fromkeys(TRUTH, 0)
    for seed in range(repeats):
        errors, units = draw(rng)
        # Two models that are off by 0.5 to either side differ in squared error by twice the error.
        terms = np.stack([2 * errors, errors**2, abs(errors) < 1], axis=1)

        def statistic(rows: Sequence[Array], terms: Array = terms) -> dict[str, float]:
            return dict(zip(TRUTH, terms[rows[0]].mean(axis=0).tolist(), strict=True))

        found = intervals(statistic, [len(errors)], seed, units)
        for name, truth in TRUTH.items():
            held[name] += found[name].low <= truth <= found[name].high
    return {name: count / repeats for name, count in held.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=400)
    repeats = parser.parse_args().repeats
    for name, draw in CASES.items():
        shares = coverage(draw, repeats).items()
        print(
            f"{name}:", ", ".join(f"{metric} {share:.0%}" for metric, share in shares), flush=True
        )


if __name__ == "__main__":
    main()
