"""Drawing the dropout mask of a padded tensor, without the tensor."""

import math
from functools import cache
from typing import Any

import torch

_BITS = 53
_CHUNK = 1 << 16  # numbers, which stay in the processor's cache


def draw_mask(shape: Any, p: float) -> Any:
    """Draw what dropout would for a tensor of this shape: 1 where it keeps a number, or else 0."""
    if _bits_agree():
        return _draw_from_bits(math.prod(shape), 1 - p, None).view(shape)
    return torch.empty(shape, dtype=torch.uint8).bernoulli_(1 - p)


def _draw_from_bits(count: int, chance: float, generator: Any) -> Any:
    """Do as `bernoulli_` does in builds without MKL's sampler, in half the time."""
    mask, bits = torch.empty(count, dtype=torch.bool), torch.empty(_CHUNK, dtype=torch.int64)
    for part in mask.split(_CHUNK):
        drawn = bits[: len(part)].random_(-(2**63), None, generator=generator)
        torch.lt(drawn.bitwise_and_(2**_BITS - 1), math.ceil(chance * 2**_BITS), out=part)
    return mask.view(torch.uint8)


@cache
def _bits_agree() -> bool:
    ours, torchs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = torch.empty(1000, dtype=torch.uint8).bernoulli_(0.7, generator=torchs)
    agree = torch.equal(_draw_from_bits(1000, 0.7, ours), expected)
    return bool(agree and torch.equal(ours.get_state(), torchs.get_state()))
