"""A file's content that lies in several places in memory."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any


class Pieces(io.RawIOBase):
    """A Python file that reads some views of bytes, one after another."""

    def __init__(self, pieces: Sequence[memoryview]) -> None:
        self._pieces = pieces
        self._starts = [0, *accumulate(map(len, pieces))]
        self._position = 0

    def __len__(self) -> int:
        return self._starts[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self._pieces)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self))[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        return b"".join(self._take(len(self) if size is None or size < 0 else size))

    def readinto(self, buffer: Any) -> int:
        filled = 0
        for part in self._take(len(buffer)):
            buffer[filled : filled + len(part)] = part
            filled += len(part)
        return filled

    def _take(self, size: int) -> Iterator[memoryview]:
        end = min(self._position + size, len(self))
        while self._position < end:
            number = bisect_right(self._starts, self._position) - 1
            start = self._starts[number]
            part = self._pieces[number][self._position - start : end - start]
            self._position += len(part)
            yield part
