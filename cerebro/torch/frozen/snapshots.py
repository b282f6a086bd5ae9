"""Copies of tensors that cost no memory until one side is written to.

Torch copies such memory on any write, even through `.data` or NumPy, which no version counter
sees. So one trial cannot change another, and an unchanged tensor is known by its address.
"""

from typing import Any

import torch

from cerebro.torch import internals


class Snapshot:
    """A tensor's values at one moment. It is a full copy if the memory is not torch's own."""

    def __init__(self, tensor: Any) -> None:
        lazy = internals.can_copy_on_write(tensor)
        self.copy = internals.lazy_copy(tensor) if lazy else tensor.detach().clone()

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


def _form(tensor: Any) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.stride(), tensor.storage_offset()
