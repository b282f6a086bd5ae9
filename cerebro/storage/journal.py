"""The append-only record of a search: numbered segments of JSON lines, each with a checksum."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cerebro import events, layout
from cerebro.errors import Damaged
from cerebro.events import Event
from cerebro.storage.checksums import require_sealed, sealed, unsealed
from cerebro.storage.formats import FORMAT, dump_header, from_newer_release, load_header
from cerebro.storage.migrations import journals
from cerebro.storage.open_store import OpenStore
from cerebro.storage.records import Codec, UnknownName
from cerebro.storage.segments import Chunk, Position, Segments, SegmentWriter
from cerebro.storage.volumes.base import Entry

_CODEC = Codec(events, layout)
_HEAD_BYTES = 120  # they include the time at which the search was created
_RESTART = re.compile(rb'\{"format":\d+,"restarts":(\d+),.*\n')
_REMEDY = "Restore the journal from a copy, or start the search under another name."


@dataclass
class Bookmark(Position):
    """How far a reader has got."""

    lines_before: int = 0  # in the segment before its own
    format: int = 0  # of its segment
    origin: int = 0  # the segment that it began with
    head: bytes = b""  # of that segment
    is_superseded: bool = False  # a later segment restarts the journal


class Journal:
    """Reads and appends a search's events.

    Each writer starts a segment of its own, so it never appends to a torn record. A segment's first
    line gives its format, and the number of lines in the segment before it. Or it says that the
    segment restarts the journal with so many bytes, as a migration's does. If it has them all, the
    segments before it no longer count, and if not, it does not.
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
            yield from journals.upgrade_history(self._read_events(mark))
        except Damaged as damage:
            raise Damaged(f"{damage} {_REMEDY}") from None

    def holds(self, mark: Bookmark) -> bool:
        """Whether `mark` is of this journal, and not of one that has since been replaced."""
        if not mark.head:
            return True
        head = self._segments.read_head(mark.origin, len(mark.head))
        return head == mark.head and not mark.is_superseded

    def append(self, batch: Sequence[Event]) -> None:
        """Adds the events, which are durable when this returns."""
        if not batch:
            return
        # An append that is cut short may or may not land, so its writer is never used again.
        writer, self._writer = self._writer, None
        lines = []
        if writer is None or writer.full:
            before = self._lines if writer else self._count_last_lines()
            writer, self._lines = self._segments.add(after=writer), 1
            lines.append(dump_header({"after": before}))
        lines += [sealed(_CODEC.dumps(event), n) for n, event in enumerate(batch, self._lines)]
        writer.append(b"\n".join([*lines, b""]))
        self._writer, self._lines = writer, self._lines + len(batch)

    def restart(self, history: Sequence[Event]) -> None:
        """Replace all events with these, in one write, which lands whole or not at all."""
        self.close()
        lines = [sealed(_CODEC.dumps(event), n) for n, event in enumerate(history, 1)]
        body = b"\n".join([*lines, b""])
        self._segments.add(after=None).append(dump_header({"restarts": len(body)}) + b"\n" + body)

    def close(self) -> None:
        """Ends this writer's segment, which makes it quicker to read from a remote store."""
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def list_joined_batches(self) -> list[Entry]:
        return self._segments.list_joined_batches()

    def clear(self) -> None:
        self._segments.clear()
        self._writer = None

    def _read_events(self, mark: Bookmark) -> Iterator[Event]:
        for chunk in self._segments.read(mark):
            if not mark.head and journals.is_earlier(chunk.content):
                mark.segment = mark.origin = self._find_origin()
                if mark.origin:
                    yield from self._read_events(mark)
                    return
            if chunk.segment == mark.origin or not _RESTART.match(chunk.content):
                yield from _parse_events(chunk, mark)
            elif _restarts(chunk.content, len(chunk.content)):
                mark.is_superseded = True
                return
            else:  # cut short, as a mounted bucket may leave the file of a process that is killed
                mark.enter(chunk)
                mark.lines = chunk.content.count(b"\n")

    def _find_origin(self) -> int:
        """The last segment that restarts the journal, or else the first."""
        for number, sizes in sorted(self._segments.listed().items(), reverse=True):
            head = self._segments.read_head(number, _HEAD_BYTES)
            if _restarts(head, sizes.get("jsonl", 0)):
                return number
            if journals.is_earlier(head):
                break
        return 0

    def _count_last_lines(self) -> int:
        last = Position(max(len(self._segments.listed()) - 1, 0))
        return sum(chunk.content.count(b"\n") for chunk in self._segments.read(last))


def _restarts(head: bytes, size: int) -> bool:
    """Whether a segment of this size, which starts with these bytes, is a complete restart."""
    header = _RESTART.match(head)
    return header is not None and size >= header.end() + int(header[1])


def _parse_events(chunk: Chunk, mark: Bookmark) -> Iterator[Event]:
    """The events on a chunk's whole lines. `mark` moves past each."""
    if chunk.segment > mark.segment:
        mark.lines_before, mark.lines = mark.lines, 0
    mark.enter(chunk)
    mark.head = mark.head or chunk.content[:_HEAD_BYTES]
    *lines, torn = chunk.content.split(b"\n")
    if torn and unsealed(torn[:-1], mark.lines + len(lines)):  # only its newline is damaged
        lines.append(torn[:-1])
    for line in lines:
        event = None
        if mark.lines:
            event = _parse_event(line, chunk.path, mark)
        else:
            _parse_header(line, chunk.path, mark)
        mark.offset, mark.lines = mark.offset + len(line) + 1, mark.lines + 1
        if event:
            yield event


def _parse_header(line: bytes, path: str, mark: Bookmark) -> None:
    header = load_header(path, line)
    if "format" not in header:
        raise Damaged(f"{path} is damaged: its first line does not give its format.")
    mark.format = header["format"]
    if mark.lines_before < header.get("after", 0):
        raise Damaged(
            f"Segment {mark.segment - 1:08d}.jsonl, before {path}, is damaged: it has "
            f"{mark.lines_before} of its {header['after']} lines."
        )


def _parse_event(line: bytes, path: str, mark: Bookmark) -> Event:
    try:
        if mark.format < FORMAT:
            event = journals.load_record(line, mark.lines, mark.format)
        else:
            event = _CODEC.loads(require_sealed(line, mark.lines))
        if isinstance(event, Event):
            return event
        raise ValueError("it is not a journal record")
    except UnknownName as unknown:
        raise from_newer_release(f"Line {mark.lines + 1} of {path}", unknown.args) from None
    except ValueError as error:
        raise Damaged(f"Line {mark.lines + 1} of {path} is damaged: {error}.") from None
