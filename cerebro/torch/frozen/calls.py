"""A `Frozen` part's call, and where each of its arguments comes from."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from cerebro.torch.frozen.parts import Part


@dataclass(frozen=True, eq=False)
class Call:
    """A part's call, which can be made again on other rows.

    Attributes:
        key: Equal for calls that give equal outputs for the same rows.
        leaves: The flattened arguments, with an `ArgumentSource` for each tensor. `nesting` puts
            them back.
        precision: The type that autocast computes in; None if it is off.
    """

    key: Hashable
    part: Part
    leaves: tuple[Any, ...]
    nesting: Any
    precision: Any


@dataclass(frozen=True, eq=False)
class ArgumentSource:
    """The tensor of this number among the outputs of a `call`, or else among a batch's inputs."""

    key: Hashable
    number: int
    call: Call | None = None


def make_key(leaf: Any) -> Hashable:
    """Makes the key of a source or a plain value. Raises a TypeError for anything else."""
    if isinstance(leaf, ArgumentSource):
        return leaf.key
    if leaf is None or isinstance(leaf, bool | int | float | str | torch.dtype):
        return repr(leaf)  # 1, 1.0 and True are equal, and promote differently
    raise TypeError(type(leaf).__name__)
