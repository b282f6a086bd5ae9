"""Reading and writing large local files past the page cache, where the file system allows it.

A checkpoint is written once and read once. Through the cache, the core that should be training
copies it into new pages; this way the disk does the work, and the thread only waits.
"""

import errno
import fcntl
import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

_O_DIRECT: int = getattr(os, "O_DIRECT", 0)
_BLOCK = 4096  # direct transfers are in whole blocks, of memory and of the file
_CHUNK = 4 << 20


def write(descriptor: int, content: io.RawIOBase) -> None:
    """Writes to an empty file. The caller still has to sync it."""
    buffer, size = _allocate_aligned(_CHUNK), 0
    _try_direct(descriptor)
    while count := content.readinto(buffer):
        padded, done = _round_to_blocks(count), 0
        buffer[count:padded] = bytes(padded - count)
        while done < padded:
            done += _transfer(os.pwritev, descriptor, buffer[done:padded], size + done)
        size += count
    os.ftruncate(descriptor, size)


def read(path: str, size: int) -> memoryview:
    """A file's first `size` bytes, or as many as it has."""
    buffer, done = _allocate_aligned(_round_to_blocks(size)), 0
    with Path(path).open("rb", buffering=0) as file:
        _try_direct(file.fileno())
        while done < size and (count := _transfer(os.preadv, file.fileno(), buffer[done:], done)):
            done += count
    return buffer[: min(done, size)]


def _try_direct(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | _O_DIRECT)


def _transfer(
    call: Callable[[int, list[memoryview], int], int], descriptor: int, part: memoryview, at: int
) -> int:
    """Goes back to the cache if the file system refuses, as one with larger blocks does."""
    part = part[: 1 << 30]  # macOS takes no more than 2 GB at once
    try:
        return call(descriptor, [part], at)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~_O_DIRECT)
    return call(descriptor, [part], at)


def _round_to_blocks(size: int) -> int:
    return size + -size % _BLOCK


def _allocate_aligned(size: int) -> memoryview:
    """NumPy's memory, which is not zeroed, and comes in huge pages."""
    memory = np.empty(size + _BLOCK, "u1")
    start = -memory.ctypes.data % _BLOCK
    return memory[start : start + size].data
