"""Moving checkpoints between a worker and the store, in the background where that pays."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from cerebro.errors import StoreError
from cerebro.events import Checkpoint, Hop
from cerebro.storage import checkpoint_files
from cerebro.storage.checkpoint_files import (
    read_checkpoint_file,
    read_variables,
    write_checkpoint_file,
)
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.volumes.pieces import Pieces
from cerebro.training.trainer import Trainer
from cerebro.worker.messages import Prefetch, RunGroup

Fetched = dict[str, bytes | memoryview]


class _Fetch(NamedTuple):
    checkpoint: Checkpoint
    files: Future[Fetched]


class Transfers:
    """A thread that writes the last hop's files, and then reads those of the likely next.

    It has at most one write and one read at a time, which bounds the states in memory.
    """

    def __init__(self, folder: SearchFolder, trainer: Trainer) -> None:
        self._folder = folder
        self._trainer = trainer
        self._thread = ThreadPoolExecutor(1, "cerebro-transfers")
        self._write: Future[None] | None = None
        self._lock = threading.Lock()  # of what follows
        self._attempt: str | None = None  # the latest group's
        self._hint: Prefetch | None = None
        self._fetch: _Fetch | None = None

    def close(self) -> None:
        with self._lock:
            self._attempt = None
        self._thread.shutdown(wait=False, cancel_futures=True)

    def open_files(self, order: RunGroup) -> list["HopFiles"]:
        """Open the files of each hop of a group that begins now, with any fetched for it."""
        fetches = {}
        with self._lock:
            self._attempt = order.group[0].attempt
            for hop in order.group:
                if self._fetch and self._fetch.checkpoint == hop.checkpoint:
                    if not self._fetch.files.cancel():  # if it has not begun, it waits for a write
                        fetches[hop.key] = self._fetch.files
                    self._fetch = None
            self._follow_hint()
        return [HopFiles(self._folder, hop, order, fetches.get(hop.key)) for hop in order.group]

    def prefetch(self, hint: Prefetch) -> None:
        with self._lock:
            self._hint = hint
            self._follow_hint()

    def wait_for_write(self) -> None:
        if self._write:
            self._write.result()

    def start_write(self, write: Callable[[], None]) -> None:
        self._write = self._thread.submit(write)

    def _follow_hint(self) -> None:
        """A hint that overtakes its hop waits, or it would displace what that hop is to use."""
        hint = self._hint
        if hint is None or hint.during != self._attempt:
            return
        self._hint = None
        if self._fetch and self._fetch.checkpoint == hint.checkpoint:
            return
        if self._fetch:
            self._fetch.files.cancel()
        self._fetch = _Fetch(hint.checkpoint, self._thread.submit(self._read, hint))

    def _read(self, hint: Prefetch) -> Fetched:
        """The files that can be read. A hop tries the others again, and reports what it finds."""
        fetched: Fetched = {}
        with suppress(StoreError, MemoryError):
            for file in self._trainer.lacks(hint.model, hint.checkpoint):
                fetched[file] = _read(self._folder, hint.checkpoint, file, {})
        return fetched


class HopFiles:
    """The store as one hop sees it, overlaid with files that travel through the driver instead.

    What the hop writes stays in memory until `store`.
    """

    def __init__(
        self, folder: SearchFolder, hop: Hop, order: RunGroup, fetch: Future[Fetched] | None
    ) -> None:
        within_epoch = hop.kind == "train" or (hop.kind == "validate" and not hop.last)
        self._folder = folder
        self._durable = order.stores and (order.store_every_hop or not within_epoch)
        self._given = order.files
        self._fetch = fetch
        self._made: dict[str, bytes | Pieces] = {}

    def read(self, checkpoint: Checkpoint, file: str) -> bytes | memoryview:
        content = self._fetch.result().pop(file, None) if self._fetch else None
        if content is None:
            content = _read(self._folder, checkpoint, file, self._given)
        return content

    def write(self, file: str, content: bytes | Pieces) -> None:
        self._made[file] = content

    def finish(self, checkpoint: Checkpoint) -> dict[str, bytes]:
        """Return the new files that the driver must keep in memory.

        A durable hop has none. It is also to store the given files that `checkpoint` still uses.
        """
        given, self._given, self._fetch = self._given, {}, None
        if self._durable:
            self._made |= {file: given[file] for file in checkpoint.checksums if file in given}
            return {}
        made, self._made = self._made, {}
        return {file: bytes(content) for file, content in made.items()}

    @property
    def are_large(self) -> bool:
        """Whether there is enough to store for the background to be worth its messages."""
        size = sum(map(len, self._made.values()))
        return size >= checkpoint_files.LARGE_BYTES

    def store(self) -> None:
        made, self._made = self._made, {}
        for file, content in made.items():
            write_checkpoint_file(self._folder, file, content)


def _read(
    folder: SearchFolder, checkpoint: Checkpoint, file: str, given: dict[str, bytes]
) -> bytes | memoryview:
    if file == checkpoint.variables:
        return read_variables(folder, checkpoint, given)
    return read_checkpoint_file(folder, checkpoint, file, given)
