"""Knowing a Parquet file again: at the start of a run, and at every read of a worker."""

from collections.abc import Callable
from dataclasses import replace

import xxhash

from cerebro.errors import Damaged, DamagedData
from cerebro.layout import FileVersion
from cerebro.storage.checksums import checksum
from cerebro.storage.files import StoredFile
from cerebro.storage.open_store import OpenStore
from cerebro.storage.volumes.base import CHUNK

Read = Callable[[int, int], bytes]
"""From an offset and a length to a file's bytes."""

_SAMPLED_BYTES = 1 << 16


def read_ends(read: Read, size: int) -> bytes:
    """A Parquet file's first and last bytes, which include all of its footer."""
    footer = int.from_bytes(read(max(size - 8, 0), 4), "little")
    head, tail = min(size, _SAMPLED_BYTES), min(size, _SAMPLED_BYTES + footer)
    return read(0, head) + read(size - tail, tail)


def read_version(read: Read, size: int) -> FileVersion:
    """A file's size and checksums. It reads the whole file."""
    whole = xxhash.xxh3_64()
    for start in range(0, size, CHUNK):
        whole.update(read(start, min(CHUNK, size - start)))
    return FileVersion(size, checksum(read_ends(read, size)), whole.hexdigest())


def read_stored_version(store: OpenStore, path: str) -> FileVersion:
    """The version of a stored file. Its time is taken first, so a change meanwhile shows later."""
    entry, file = store.entry(path), store.open(path)
    if entry is None:
        raise changed(path)
    return replace(read_version(file.read, file.size), modified=entry.modified)


def changed(path: str) -> DamagedData:
    return DamagedData(
        f"{path} is no longer the file that this search began with: it is damaged, or has been "
        "replaced or deleted.",
        "To resume, put it back, or prepare the same rows again, as fit does itself. For other "
        "rows, use another name.",
    )


class PinnedFile(StoredFile):
    """Gives the bytes of one version of a file, or raises `DamagedData`.

    After each read it looks at the file's size and time. Only if those have changed does it read
    the whole file, to see whether the content has.
    """

    def __init__(self, store: OpenStore, path: str, version: FileVersion) -> None:
        super().__init__(store.volume, path)
        self.size = version.size
        self._store = store
        self._version = version
        if checksum(read_ends(self.read, version.size)) != version.ends:
            raise changed(path)

    def read(self, offset: int, length: int) -> bytes:
        try:
            while True:
                version, content = self._version, super().read(offset, length)
                if self._is_still(version):
                    return content
        except Damaged:
            raise changed(self.path) from None

    def check(self) -> None:
        """Raises if the file has changed. It is for after a library has read it by its path."""
        self._is_still(self._version)

    def _is_still(self, version: FileVersion) -> bool:
        """Whether the file is untouched; False if it was written again with the same content."""
        entry = self._store.entry(self.path)
        if entry and (entry.size, entry.modified) == (version.size, version.modified):
            return True
        if (now := read_stored_version(self._store, self.path)) != version:
            raise changed(self.path)
        self._version, self._handle = now, None
        return False
