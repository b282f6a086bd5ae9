"""The arithmetic of each mode, on flat arrays.

`c` is the central model, `x` a worker's copy, and `x0` that copy at its last exchange.
"""

from collections.abc import Sequence

import numpy as np

from cerebro.data.tensors.decoding import Array


def average(copies: Sequence[Array], rows: Sequence[float]) -> Array:
    """The copies' mean, weighted by rows."""
    total = sum(rows)
    shares = [float(count / total) if total else 1 / len(rows) for count in rows]
    mean: Array = np.asarray(sum(share * x for share, x in zip(shares, copies, strict=True)))
    return mean


def add_change(c: Array, x: Array, x0: Array, rate: float = 1) -> Array:
    """The next c under `async`; and under `hogwild`, the next x of a copy that is sent c."""
    return apply_change(c, x - x0, rate)


def apply_change(c: Array, change: Array, rate: float) -> Array:
    """The next c under `hogwild`, where the server is sent only the change."""
    moved: Array = c + rate * change
    return moved


def sgd(c: Array, gradient: Array, velocity: Array, rate: float, momentum: float) -> list[Array]:
    """A step of `downpour`'s optimizer: the next c and velocity."""
    velocity = momentum * velocity - rate * gradient
    return [c + velocity, velocity]


def adam(
    c: Array, gradient: Array, moments: Sequence[Array], rate: float, momentum: float
) -> list[Array]:
    """The same with Adam: c, the two moments and the count of steps."""
    mean = momentum * moments[0] + (1 - momentum) * gradient
    square = 0.999 * moments[1] + 0.001 * gradient**2
    steps = int(moments[2]) + 1
    step = mean / (1 - momentum**steps) / (np.sqrt(square / (1 - 0.999**steps)) + 1e-7)
    return [c - rate * step, mean, square, np.array(steps)]


def easgd(c: Array, x: Array, alpha: float) -> tuple[Array, Array]:
    """c and x, drawn towards each other."""
    pull = alpha * (x - c)
    return c + pull, x - pull


def gem(
    c: Array, x: Array, x0: Array, m: Array, kappa: float, momentum: float
) -> tuple[Array, Array]:
    """c and the worker's momentum m (Hermans and Louppe's gradient energy matching).

    A copy starts from the central model, so `x0` is also c at the worker's last pull.
    """
    u = x - x0
    m = momentum * m + u
    pi = np.clip((kappa * np.abs(m) - np.abs(c - x0)) / (np.abs(u) + 1e-12), 0, 5)
    return c + pi * u, m
