"""Memory for a group's program: each storage once for each member, one row above another."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cerebro.torch.fused.program import Program, Slot

_ALIGNMENT = 64  # as torch allocates

Runs = tuple[tuple[int, ...], ...]
"""Storages that are to lie side by side in a row, so that one operation can go over them all."""


class _Place(NamedTuple):
    block: Any
    start: int


class Stacks:
    """The storages of `count` members. One that the step has done with serves a later one."""

    def __init__(self, program: Program, count: int, runs: Runs) -> None:
        self.count, self._sizes = count, program.sizes
        self._places: dict[int, _Place] = {}
        self._views: dict[Slot, Any] = {}
        self._rows: dict[Slot, Sequence[Any]] = {}
        lasting = program.given | program.wanted
        for run in [*runs, *((storage,) for storage in sorted(lasting))]:
            if run[0] not in self._places:
                self._place(run, self._allocate(run))
        used = [each.list_storages() for each in program.instructions]
        last_use = {storage: number for number, own in enumerate(used) for storage in own}
        free: dict[int, list[Any]] = defaultdict(list)
        for number, storages in enumerate(used):
            for storage in (each for each in storages if each not in self._places):
                spare = free[self._pad(storage)]
                self._place([storage], spare.pop() if spare else self._allocate([storage]))
            for storage in storages:
                if last_use[storage] == number and storage not in lasting:
                    free[self._pad(storage)].append(self._places[storage].block)

    @property
    def nbytes(self) -> int:
        return sum({id(block): block.nbytes for block, _ in self._places.values()}.values())

    def view(self, slot: Slot) -> Any:
        """View all members' tensors as one, whose first axis is the members."""
        if slot not in self._views:
            block, start = self._places[slot.storage]
            numbers, offset = block.view(slot.dtype), start // slot.dtype.itemsize + slot.offset
            shape, stride = (self.count, *slot.shape), (numbers.shape[1], *slot.stride)
            self._views[slot] = numbers.as_strided(shape, stride, offset)
        return self._views[slot]

    def view_rows(self, slot: Slot) -> Sequence[Any]:
        """View each member's tensor, which has the strides that it has in the plain loop."""
        if slot not in self._rows:
            self._rows[slot] = self.view(slot).unbind()
        return self._rows[slot]

    def view_bytes(self, storage: int) -> Any:
        block, start = self._places[storage]
        return block[:, start : start + self._sizes[storage]]

    def view_run(self, storage: int, dtype: Any) -> Any:
        """View the whole run that a storage is in, with a row for each member."""
        return self._places[storage].block.view(dtype)

    def find_start(self, slot: Slot) -> int:
        """Find how many numbers come before a slot in its run."""
        return int(self._places[slot.storage].start // slot.dtype.itemsize + slot.offset)

    def _pad(self, storage: int) -> int:
        return max(1, -(-self._sizes[storage] // _ALIGNMENT)) * _ALIGNMENT

    def _allocate(self, run: Sequence[int]) -> Any:
        return torch.zeros(self.count, sum(map(self._pad, run)), dtype=torch.uint8)

    def _place(self, run: Sequence[int], block: Any) -> None:
        start = 0
        for storage in run:
            self._places[storage] = _Place(block, start)
            start += self._pad(storage)
