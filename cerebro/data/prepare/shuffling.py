"""A seeded permutation of more rows than fit in memory."""

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.seeds import derive_seed

_ROUNDS = 8


def scramble(numbers: Array) -> Array:
    """Mixes the bits of each number, as SplitMix64 does."""
    x = numbers.astype("uint64") + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def shuffle_positions(rows: Array, count: int, seed: int) -> Array:
    """Where these rows go in a seeded permutation of `count`, which is never built whole.

    A Feistel network permutes a power of four. What lands beyond `count` goes round again.
    """
    bits = np.uint64(max(2, ((count - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, turn) << 32) for turn in range(_ROUNDS)]
    positions, pending = rows.astype("uint64"), np.arange(len(rows))
    while len(pending):
        left, right = positions[pending] >> bits, positions[pending] & mask
        for key in keys:
            left, right = right, left ^ (scramble(right ^ key) & mask)
        positions[pending] = (left << bits) | right
        pending = pending[positions[pending] >= count]
    return positions.astype("int64")
