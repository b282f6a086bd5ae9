"""Copies of tensors that cost no memory until one side is written to.

Torch copies such memory on any write, even through `.data` or NumPy, which no version counter
sees. So one trial cannot change another, and an unchanged tensor is known by its address.
"""

from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from cerebro.data.tensors.decoding import Array
from cerebro.models.frozen import digest_weight
from cerebro.torch import internals
from cerebro.torch.tensors import as_array, to_array

_TAKEN = WeakValueDictionary[int, "Snapshot"]()  # by address


class Snapshot:
    """A tensor's values at one moment. It is a full copy if the memory is not torch's own."""

    def __init__(self, tensor: Any) -> None:
        lazy = internals.can_copy_on_write(tensor)
        self.copy = internals.lazy_copy(tensor) if lazy else tensor.detach().clone()

    @classmethod
    def take(cls, tensor: Any) -> "Snapshot":
        """Gives the snapshot whose memory the tensor still shares, or else a new one."""
        known = _TAKEN.get(internals.address(tensor))
        if known is None or not known.shares_memory_with(tensor):
            known = _TAKEN[internals.address(tensor)] = cls(tensor)
        return known

    @classmethod
    def find_digest(cls, tensor: Any) -> str:
        """Gives the digest of a tensor's values, which it reads only if no snapshot has them."""
        return cls.take(tensor).digest if fills_own_memory(tensor) else digest_weight(peek(tensor))

    @cached_property
    def digest(self) -> str:
        return digest_weight(peek(self.copy))

    def shares_memory_with(self, tensor: Any) -> bool:
        """Whether the tensor is certainly unchanged. It reads no values."""
        return bool(
            internals.address(tensor) == internals.address(self.copy)
            and _form(tensor) == _form(self.copy)
        )

    def matches(self, tensor: Any) -> bool:
        """Whether the tensor has these values. A few operations copy a tensor just to read it."""
        if self.shares_memory_with(tensor):
            return True
        same = _form(tensor)[:3] == _form(self.copy)[:3] and torch.equal(tensor, self.copy)
        if same:
            self.lend_to(tensor)
        return bool(same)

    def lend_to(self, tensor: Any) -> None:
        """Has a tensor with the same values use this memory, unless that would lose it an alias."""
        alike = fills_own_memory(tensor) and _form(tensor) == _form(self.copy)
        if alike and not internals.has_aliases(tensor):
            tensor.data = internals.lazy_copy(self.copy)


def fills_own_memory(tensor: Any) -> bool:
    """Whether its memory is torch's own and holds nothing else, and so can be replaced."""
    return bool(
        internals.can_copy_on_write(tensor) and tensor.untyped_storage().nbytes() == tensor.nbytes
    )


def peek(tensor: Any) -> Array:
    """Gives a tensor's values only to read, with no copy if they lie in order on the host."""
    if not tensor.untyped_storage().resizable():
        return as_array(tensor)
    if not (
        tensor.is_cpu and tensor.nbytes and tensor.is_contiguous() and fills_own_memory(tensor)
    ):
        return to_array(tensor)
    dtype = as_array(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype
    return np.frombuffer(internals.view_memory(tensor), dtype).reshape(tensor.shape)


def _form(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.stride(), tensor.storage_offset()
