"""Keeping on this machine's disk the bytes that were fetched from a remote store."""

import bisect
import os
import threading
import warnings
import weakref
from typing import IO

from cerebro.storage.files import StoredFile

Extent = tuple[int, int, int]
"""Where some bytes start and stop in their file, and where they lie in the cache."""


class DiskCache:
    """Ranges of remote files, kept in one scratch file of at most `capacity` bytes.

    When full, it keeps what it has. Epochs read in cycles, so evicting would never hit.
    """

    def __init__(self, scratch: IO[bytes], capacity: int) -> None:
        self._descriptor = scratch.fileno()
        self._capacity = capacity
        self._used = 0
        self._extents: dict[str, list[Extent]] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, scratch.close)

    def read(self, file: StoredFile, offset: int, length: int) -> bytes:
        """Reads bytes of the file, and fetches only the parts that are not cached."""
        parts, end = [], offset + length
        while offset < end:
            with self._lock:
                extents = self._extents.setdefault(file.path, [])
                after = bisect.bisect_right(extents, offset, key=lambda extent: extent[0])
                start, stop, place = extents[after - 1] if after else (0, 0, 0)
                upcoming = extents[after][0] if after < len(extents) else end
            if offset < stop:
                part = os.pread(self._descriptor, min(stop, end) - offset, place + offset - start)
            else:
                part = file.read(offset, min(upcoming, end) - offset)
                self._keep(extents, offset, part)
            if not part:
                break
            parts.append(part)
            offset += len(part)
        return b"".join(parts)

    def _keep(self, extents: list[Extent], offset: int, content: bytes) -> None:
        with self._lock:
            if not content or self._used + len(content) > self._capacity:
                return
            try:
                if os.pwrite(self._descriptor, content, self._used) < len(content):
                    raise OSError("the disk is full")
            except OSError as error:
                self._capacity = 0
                warnings.warn(f"The disk cache takes no more data: {error}.", stacklevel=1)
                return
            bisect.insort(extents, (offset, offset + len(content), self._used))
            self._used += len(content)
