"""The append-only record of a search: numbered segments of JSON lines, each with a checksum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cerebro import events, layout
from cerebro.errors import Damaged
from cerebro.events import Event
from cerebro.storage.checksums import sealed, unsealed
from cerebro.storage.formats import dump_header, from_newer_release, load_header
from cerebro.storage.open_store import OpenStore
from cerebro.storage.records import Codec, UnknownName
from cerebro.storage.segments import Chunk, Position, Segments, SegmentWriter

_CODEC = Codec(events, layout)
_HEAD_BYTES = 120  # they include the time at which the search was created
_REMEDY = "Restore the journal from a copy, or start the search under another name."


@dataclass
class Bookmark(Position):
    """How far a reader has got."""

    lines: int = 0  # in its segment
    lines_before: int = 0  # in the segment before that
    format: int = 0  # of its segment
    head: bytes = b""


class Journal:
    """Reads and appends a search's events.

    Each writer starts a segment of its own, so it never appends to a torn record. A segment's first
    line gives its format, and the number of lines in the segment before it.
    """

    def __init__(self, store: OpenStore, folder: str) -> None:
        self._segments = Segments(store, folder)
        self._writer: SegmentWriter | None = None
        self._lines = 0

    def exists(self) -> bool:
        return bool(self._segments.listed())

    def read(self) -> Iterator[Event]:
        return self.read_on(Bookmark())

    def read_on(self, mark: Bookmark) -> Iterator[Event]:
        """The events after `mark`, which moves along with them."""
        try:
            for chunk in self._segments.read(mark):
                yield from _events_in(chunk, mark)
        except Damaged as damage:
            raise Damaged(f"{damage} {_REMEDY}") from None

    def holds(self, mark: Bookmark) -> bool:
        """Whether `mark` is of this journal, and not of one that a fresh start has replaced."""
        return not mark.head or self._segments.start(len(mark.head)) == mark.head

    def append(self, batch: Sequence[Event]) -> None:
        """Adds the events, which are durable when this returns."""
        if not batch:
            return
        # An append that is cut short may or may not land, so its writer is never used again.
        writer, self._writer = self._writer, None
        lines = []
        if writer is None or writer.full:
            before = self._lines if writer else self._lines_of_last_segment()
            writer, self._lines = self._segments.add(after=writer), 1
            lines.append(dump_header({"after": before}))
        lines += [sealed(_CODEC.dumps(event), n) for n, event in enumerate(batch, self._lines)]
        writer.append(b"\n".join([*lines, b""]))
        self._writer, self._lines = writer, self._lines + len(batch)

    def close(self) -> None:
        """Ends this writer's segment, which makes it quicker to read from a remote store."""
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def clear(self) -> None:
        self._segments.clear()
        self._writer = None

    def _lines_of_last_segment(self) -> int:
        last = Position(max(len(self._segments.listed()) - 1, 0))
        return sum(chunk.content.count(b"\n") for chunk in self._segments.read(last))


def _events_in(chunk: Chunk, mark: Bookmark) -> Iterator[Event]:
    """The events on a chunk's whole lines. `mark` moves past each."""
    if chunk.segment > mark.segment:
        mark.lines_before, mark.lines = mark.lines, 0
    mark.enter(chunk)
    mark.head = mark.head or chunk.content[:_HEAD_BYTES]
    *lines, torn = chunk.content.split(b"\n")
    if torn and unsealed(torn[:-1], mark.lines + len(lines)):  # only its newline is damaged
        lines.append(torn[:-1])
    for line in lines:
        if not mark.lines:
            _header(line, chunk.path, mark)
        event = _event(line, chunk.path, mark) if mark.lines else None
        mark.offset, mark.lines = mark.offset + len(line) + 1, mark.lines + 1
        if event:
            yield event


def _header(line: bytes, path: str, mark: Bookmark) -> None:
    header = load_header(path, line)
    if "format" not in header:
        raise Damaged(f"{path} is damaged: its first line does not give its format.")
    mark.format = header["format"]
    if mark.lines_before < header.get("after", 0):
        raise Damaged(
            f"Segment {mark.segment - 1:08d}.jsonl, before {path}, is damaged: it has "
            f"{mark.lines_before} of its {header['after']} lines."
        )


def _event(line: bytes, path: str, mark: Bookmark) -> Event:
    record = line if mark.format == 1 else unsealed(line, mark.lines)
    try:
        if record is None:
            raise ValueError("it does not match its checksum")
        if isinstance(event := _CODEC.loads(record), Event):
            return event
        raise ValueError("it is not a journal record")
    except UnknownName as unknown:
        raise from_newer_release(f"Line {mark.lines + 1} of {path}", unknown.args) from None
    except ValueError as error:
        raise Damaged(f"Line {mark.lines + 1} of {path} is damaged: {error}.") from None
