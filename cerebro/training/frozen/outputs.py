"""The outputs of frozen layers, which a worker computes once for each row and keeps."""

import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np

from cerebro.data.loading.loader import FixedBlock, Window, window_rows
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.layout import Layout

_LEAST_OPERATIONS = 50_000  # for a row; a block of cheaper ones costs less than handling it
_OPERATIONS_A_BYTE = 8  # that take about as long as keeping one, and gathering it into a batch
_MOST_WINDOW_BYTES = 1 << 30


def block_rows(batch_size: int) -> int:
    """The rows in a fixed block. It is one for most trials, so that they can share its outputs.

    A very small batch suggests that rows take much memory.
    """
    return 64 if batch_size >= 16 else 4


def largest_window(layout: Layout, view: View, batch_size: int) -> int:
    """The most rows whose outputs a trial holds at once."""
    splits = *layout.train.in_batches(batch_size).epochs, layout.val
    longest = max(split.rows_in(n) for split in splits for n in range(len(split.partitions)))
    return min(longest, window_rows(view, batch_size))


def worth_keeping(operations: float, row_bytes: int, window: int) -> bool:
    """Whether to keep an output that takes so many multiplications, and bytes, for each row.

    `window` is the trial's `largest_window`. It goes by no clock, since the choice changes how a
    trial rounds.
    """
    cheap = operations < max(_LEAST_OPERATIONS, _OPERATIONS_A_BYTE * row_bytes)
    return not cheap and not too_large(row_bytes, window)


def too_large(row_bytes: int, window: int) -> bool:
    """Whether a window of such outputs would take too much memory."""
    return row_bytes * window > _MOST_WINDOW_BYTES


def for_window(window: Window, outputs_of: Callable[[FixedBlock], list[Array]]) -> list[Array]:
    """The outputs of a window's blocks, row for row with `window.arrays`."""
    joined: list[Array] = []
    start, rows = 0, len(window.order)
    for block, part in window.blocks:
        outputs = [output[part] for output in outputs_of(block)]
        joined = joined or [np.empty((rows, *each.shape[1:]), each.dtype) for each in outputs]
        for whole, output in zip(joined, outputs, strict=True):
            whole[start : start + len(output)] = output
        start += part.stop - part.start
    return joined


class _Spilled(NamedTuple):
    """Where an array lies in its file."""

    offset: int
    shape: tuple[int, ...]
    dtype: Any


@dataclass
class _Kept:
    """One key's outputs, by block."""

    in_memory: dict[Hashable, list[Array]] = field(default_factory=dict)
    on_disk: dict[Hashable, list[_Spilled]] = field(default_factory=dict)
    memory_bytes: int = 0
    disk_bytes: int = 0
    file: IO[bytes] | None = None


class KeptOutputs:
    """Arrays for each key and fixed block: in memory, and then on this machine's disk.

    A key must cover all that the outputs depend on, other than which rows the block has. When both
    budgets are spent, it drops the keys that no trial wants, and then keeps what it has: epochs go
    in cycles, so evicting would never hit.
    """

    def __init__(
        self, memory_bytes: int, disk_bytes: int, scratch_file: Callable[[], IO[bytes]]
    ) -> None:
        self._memory_bytes, self._disk_bytes = memory_bytes, disk_bytes
        self._scratch_file = scratch_file
        self._kept: dict[Hashable, _Kept] = {}
        self._wanted = weakref.WeakKeyDictionary[object, frozenset[Hashable]]()

    def want(self, user: object, keys: Iterable[Hashable]) -> None:
        """Notes the keys that `user` needs, until it is freed or names others."""
        self._wanted[user] = frozenset(keys)

    def wanted(self) -> set[Hashable]:
        return {key for keys in self._wanted.values() for key in keys}

    def get(self, key: Hashable, block: FixedBlock) -> list[Array] | None:
        """The arrays that were put, which must not be written to; None if they were not kept."""
        kept = self._kept.get(key)
        if kept is None or block.id not in kept.on_disk:
            return kept.in_memory.get(block.id) if kept else None
        assert kept.file is not None
        arrays = [np.empty(shape, dtype) for _, shape, dtype in kept.on_disk[block.id]]
        for array, spilled in zip(arrays, kept.on_disk[block.id], strict=True):
            into = [array.reshape(-1).view("uint8").data]
            if os.preadv(kept.file.fileno(), into, spilled.offset) != array.nbytes:
                return None
        return arrays

    def put(self, key: Hashable, block: FixedBlock, arrays: list[Array]) -> None:
        """Keeps arrays of numbers, which nothing else may write to, if there is room."""
        size = sum(array.nbytes for array in arrays)
        if not self._fits_memory(size) and not self._fits_disk(size):
            wanted = {key, *self.wanted()}
            self._kept = {each: kept for each, kept in self._kept.items() if each in wanted}
        kept = self._kept.setdefault(key, _Kept())
        if self._fits_memory(size):
            kept.in_memory[block.id] = arrays
            kept.memory_bytes += size
        elif self._fits_disk(size):
            try:
                kept.on_disk[block.id] = [self._spill(kept, array) for array in arrays]
            except OSError as error:
                self._disk_bytes = 0
                warnings.warn(f"The disk takes no more frozen outputs: {error}.", stacklevel=1)
        else:
            warnings.warn(
                "Frozen layers' outputs fill the worker's caches, so some are computed at every "
                "hop. Raise the backend's disk_cache_size_gb.",
                stacklevel=1,
            )

    def _spill(self, kept: _Kept, array: Array) -> _Spilled:
        if kept.file is None:
            kept.file = self._scratch_file()
            weakref.finalize(kept, kept.file.close)
        offset, content = kept.disk_bytes, array.tobytes()
        if os.pwrite(kept.file.fileno(), content, offset) < len(content):
            raise OSError("it is full")
        kept.disk_bytes += len(content)
        return _Spilled(offset, array.shape, array.dtype)

    def _fits_memory(self, size: int) -> bool:
        return sum(kept.memory_bytes for kept in self._kept.values()) + size <= self._memory_bytes

    def _fits_disk(self, size: int) -> bool:
        return sum(kept.disk_bytes for kept in self._kept.values()) + size <= self._disk_bytes
