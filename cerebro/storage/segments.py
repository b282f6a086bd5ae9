"""The files that hold a journal's segments. Nothing that a store has accepted is written again.

In a folder, segment 7 is the file `00000007.jsonl`, which grows. A remote store cannot append, so
there that file has the first batch of lines, and each later batch is a new object, from
`00000007.batches/001.jsonl` on. When the segment ends, `00000007.joined` is added: a copy of them
all, so that a reader needs one request. If that copy is not whole, the batches are read,
unless `cerebro gc` has deleted them.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from cerebro.errors import Damaged, StoreError
from cerebro.storage.checksums import checksum
from cerebro.storage.open_store import OpenStore
from cerebro.storage.volumes.base import Entry

T = TypeVar("T")
R = TypeVar("R")

BATCHES = 128
"""In a segment on a remote store, at most."""

_NAME = re.compile(r"(\d{8})\.(jsonl|batches|joined)")
_BATCH = re.compile(r"\d{3}\.jsonl")
_CLEARING = "clearing"
_JOINED = BATCHES + 1000  # the copy's number among a segment's files: nothing comes after it
_READERS = 16


class Chunk(NamedTuple):
    """What a file holds from the byte `start` on. `file` numbers it within its segment."""

    segment: int
    file: int
    start: int
    path: str
    content: bytes


@dataclass
class Position:
    """A byte of the journal, named as a `Chunk` names its first."""

    segment: int = 0
    file: int = 0
    offset: int = 0
    lines: int = 0  # before it, in its segment

    def enter(self, chunk: Chunk) -> None:
        self.segment, self.file, self.offset = chunk.segment, chunk.file, chunk.start


class SegmentWriter:
    """Appends to one new segment."""

    def __init__(self, store: OpenStore, folder: str, number: int) -> None:
        self.number = number
        self._store = store
        self._stem = f"{folder}/{number:08d}"
        self._appends = store.can_append(folder)
        self._size = 0
        self._batches: list[bytes] = []

    @property
    def full(self) -> bool:
        return len(self._batches) >= BATCHES

    def append(self, batch: bytes) -> None:
        """Adds a batch of lines, which is durable when this returns."""
        if self._appends:
            self._store.append(_name_file(self._stem, 0), self._size, batch)
        else:
            self._store.commit(_name_file(self._stem, len(self._batches)), batch)
            self._batches.append(batch)
        self._size += len(batch)

    def close(self) -> None:
        """Writes the joined copy, if the segment is several objects."""
        if len(self._batches) > 1:
            content = b"".join(self._batches)
            with suppress(StoreError):  # the batches are enough
                self._store.commit(
                    _name_file(self._stem, _JOINED), content + checksum(content).encode()
                )


class Segments:
    """The segments in one folder."""

    def __init__(self, store: OpenStore, folder: str) -> None:
        self._store = store
        self._folder = folder

    def listed(self) -> dict[int, dict[str, int]]:
        """For each segment, the endings of its names, with the size of each."""
        sizes = {entry.name: entry.size for entry in self._store.entries(self._folder)}
        found: dict[int, dict[str, int]] = {}
        for name in filter(None, map(_NAME.fullmatch, () if _CLEARING in sizes else sizes)):
            found.setdefault(int(name[1]), {})[name[2]] = sizes[name[0]]
        return found

    def add(self, after: SegmentWriter | None) -> SegmentWriter:
        """A writer of the next segment. `after` wrote the last one, if that was this process."""
        if after:
            after.close()
        elif self._store.exists(f"{self._folder}/{_CLEARING}"):
            self.clear()
        number = after.number + 1 if after else len(self.listed())
        return SegmentWriter(self._store, self._folder, number)

    def read_head(self, number: int, size: int) -> bytes:
        """The first bytes of a segment; none if it is missing."""
        with suppress(Damaged):
            return self._store.open(_name_file(self._stem(number), 0)).read(0, size)
        return b""

    def read(self, position: Position) -> Iterator[Chunk]:
        """All that follows `position`, in order."""
        listed, places = self.listed(), {position.segment: replace(position)}
        for number in set(range(len(listed))) - listed.keys():
            raise Damaged(f"The journal in {self._folder} lacks its segment {number:08d}.jsonl.")

        def joined(number: int) -> Chunk | None:
            return self._read_joined(number, listed[number], places.get(number, Position()))

        numbers = range(position.segment, len(listed))
        for number, chunk in zip(numbers, _fetch_all(joined, numbers), strict=True):
            if chunk:
                yield chunk
            else:
                several, place = "batches" in listed[number], places.get(number, Position())
                yield from self._batches(number, several, place.file, place.offset)

    def list_joined_batches(self) -> list[Entry]:
        """The batches that a whole joined copy makes needless, with names from this folder on."""
        found = []
        for number, sizes in self.listed().items():
            if "batches" in sizes and self._read_joined(number, sizes, Position()):
                batches = self._store.entries(f"{self._stem(number)}.batches")
                own = (each for each in batches if _BATCH.fullmatch(each.name))
                found += [replace(e, name=f"{number:08d}.batches/{e.name}") for e in own]
        return found

    def clear(self) -> None:
        """Deletes every segment.

        A mark stands while the files go, so that no reader takes a part of them for all.
        """
        names = [entry.name for entry in self._store.entries(self._folder)]
        mark = f"{self._folder}/{_CLEARING}"
        own = list(filter(_NAME.fullmatch, names))
        if own or _CLEARING in names:
            self._store.commit(mark, b"")
            for name in own:
                self._store.delete(f"{self._folder}/{name}")
            self._store.delete(mark)

    def _read_joined(self, number: int, sizes: dict[str, int], place: Position) -> Chunk | None:
        """What follows a place in a segment's joined copy; None if it has no whole one."""
        if "joined" not in sizes:
            return None
        path, offset = _name_file(self._stem(number), _JOINED), place.offset
        if place.file == _JOINED and offset >= sizes["joined"] - 16:
            return Chunk(number, _JOINED, offset, path, b"")
        stored = self._store.read(path)
        if checksum(stored[:-16]).encode() != stored[-16:]:
            if not self._store.files(f"{self._stem(number)}.batches"):
                raise Damaged(f"{path} is damaged: it does not match its checksum.")
            return None
        if place.file != _JOINED:  # the reader was among the batches
            offset = len(stored) - len(stored.split(b"\n", place.lines)[-1])
        return Chunk(number, _JOINED, offset, path, stored[offset:-16])

    def _batches(self, number: int, several: bool, first: int, offset: int) -> Iterator[Chunk]:
        stem = self._stem(number)
        names = self._store.files(f"{stem}.batches") if several else []
        last = max((int(name[:3]) for name in names if _BATCH.fullmatch(name)), default=0)

        def read(file: int) -> Chunk:
            path, start = _name_file(stem, file), offset if file == first else 0
            content = self._store.read(path, start)
            if file < last and not content.endswith(b"\n") and (content or not start):
                raise Damaged(f"{path} is damaged: its last line is not whole.")
            return Chunk(number, file, start, path, content)

        return _fetch_all(read, range(first, last + 1))

    def _stem(self, number: int) -> str:
        return f"{self._folder}/{number:08d}"


def _name_file(stem: str, file: int) -> str:
    if file == _JOINED:
        return f"{stem}.joined"
    return f"{stem}.batches/{file:03d}.jsonl" if file else f"{stem}.jsonl"


def _fetch_all(fetch: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`fetch` of each item, in order.

    They are fetched several at a time, after the first, which is all that some readers want.
    """
    yield from map(fetch, items[:1])
    for start in range(1, len(items), _READERS):
        with ThreadPoolExecutor(_READERS) as threads:
            found = list(threads.map(fetch, items[start : start + _READERS]))
        yield from found
