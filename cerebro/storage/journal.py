"""The append-only record of a search: numbered segments of JSON lines."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cerebro import events, layout
from cerebro.errors import StoreError
from cerebro.events import Event
from cerebro.storage.files import GrowingFile
from cerebro.storage.formats import require_format
from cerebro.storage.open_store import OpenStore
from cerebro.storage.records import Codec

FORMAT = 1

_CODEC = Codec(events, layout)
_SEGMENT = re.compile(r"\d{8}\.jsonl")
_HEAD_BYTES = 100  # they include the time at which the search was created


@dataclass
class Bookmark:
    """How far a reader has got."""

    segment: int = 0
    offset: int = 0
    line: int = 0
    head: bytes = b""


class Journal:
    """Each writer starts a segment of its own, so it never appends to a torn record."""

    def __init__(self, store: OpenStore, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._segment: GrowingFile | None = None

    def exists(self) -> bool:
        return bool(self._segments())

    def read(self) -> Iterator[Event]:
        return self.read_on(Bookmark())

    def read_on(self, mark: Bookmark) -> Iterator[Event]:
        """The events after `mark`, which moves along with them."""
        for number, name in enumerate(self._segments()):
            if name != _name(number):
                raise StoreError(
                    f"The journal in {self._folder} lacks its segment {_name(number)}."
                )
            if number > mark.segment:
                mark.segment, mark.offset, mark.line = number, 0, 0
            if number == mark.segment:
                yield from self._read_segment(f"{self._folder}/{name}", mark)

    def holds(self, mark: Bookmark) -> bool:
        """Whether `mark` is of this journal, and not of one that a fresh start has replaced."""
        path = f"{self._folder}/{_name(0)}"
        return not mark.head or (
            self._store.exists(path) and self._store.open(path).read(0, len(mark.head)) == mark.head
        )

    def append(self, batch: Sequence[Event]) -> None:
        """The events are durable when this returns."""
        if not batch:
            return
        lines = b"".join(_CODEC.dumps(event) + b"\n" for event in batch)
        segment = self._segment
        if segment is None or segment.full:
            segment = GrowingFile(self._store, f"{self._folder}/{_name(len(self._segments()))}")
            lines = _CODEC.dumps({"format": FORMAT}) + b"\n" + lines
        segment.append(lines)
        self._segment = segment

    def clear(self) -> None:
        for name in reversed(self._segments()):
            self._store.delete(f"{self._folder}/{name}")
        self._segment = None

    def _segments(self) -> list[str]:
        return [name for name in self._store.files(self._folder) if _SEGMENT.fullmatch(name)]

    def _read_segment(self, path: str, mark: Bookmark) -> Iterator[Event]:
        content = self._store.read(path, mark.offset)
        mark.head = mark.head or content[:_HEAD_BYTES]
        *lines, _torn = content.split(b"\n")
        for number, line in enumerate(lines, mark.line + 1):
            try:
                record = _CODEC.loads(line)
                if not isinstance(record, dict if number == 1 else Event):
                    raise ValueError("not a journal record")
            except ValueError as error:
                raise StoreError(f"Line {number} of {path} is damaged: {error}.") from error
            if not isinstance(record, Event):
                require_format(path, record.get("format"), FORMAT)
            mark.offset, mark.line = mark.offset + len(line) + 1, number
            if isinstance(record, Event):
                yield record


def _name(number: int) -> str:
    return f"{number:08d}.jsonl"
