"""Files in a store that are read in parts."""

import io
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

from cerebro.storage.retry import with_retries
from cerebro.storage.volumes.base import Handle, Volume

T = TypeVar("T")


class StoredFile:
    """A file to read at any offset, which threads may share.

    It is opened when first read, and again after an error.
    """

    def __init__(self, volume: Volume, path: str) -> None:
        self.path = path
        self._volume = volume
        self._handle: Handle | None = None

    @cached_property
    def size(self) -> int:
        return self._retry(lambda handle: handle.size())

    def read(self, offset: int, length: int) -> bytes:
        return self._retry(lambda handle: handle.read_at(length, offset))

    def _retry(self, use: Callable[[Handle], T]) -> T:
        def attempt() -> T:
            try:
                handle = self._handle = self._handle or self._volume.open(self.path)
                return use(handle)
            except OSError:
                self._handle = None
                raise

        return with_retries(f"read {self.path}", attempt, self.path)


class Cursor(io.RawIOBase):
    """A Python file over `read(offset, length)`, for libraries that want one."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = self._size - self._position
        size = left if size is None or size < 0 else min(size, left)
        content = self._read(self._position, size) if size > 0 else b""
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
