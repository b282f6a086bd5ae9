"""A worker's partitions, as a stream of arrays."""

import time
import zlib
from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from cerebro.data.loading.disk_cache import DiskCache
from cerebro.data.loading.memory_cache import MemoryCache
from cerebro.data.loading.options import ReadOptions
from cerebro.data.loading.read_ahead import read_ahead
from cerebro.data.loading.reader import BLOCK_BYTES, ArrowReader, Span
from cerebro.data.prepare.shuffling import scrambled
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.layout import Layout, SplitName
from cerebro.storage.open_store import OpenStore

WINDOW_BYTES = 16 << 20

PartitionId = tuple[SplitName, int]


@dataclass(frozen=True)
class Block:
    """What is left of `size` rows of a file, and a checksum of which those are."""

    size: int
    arrays: list[Array]
    checksum: int


@dataclass(frozen=True)
class Window:
    """An array for each wire, and the order in which to take their rows."""

    arrays: list[Array]
    order: Array


class DataLoader:
    """`waited` and `checksum` are of the latest pass over a partition."""

    def __init__(self, store: OpenStore, layout: Layout, reading: ReadOptions) -> None:
        self.layout = layout
        self.waited = 0.0
        self.checksum = 0
        self._reading = reading
        self._memory = MemoryCache[tuple[PartitionId, Span], list[Block]](reading.memory_bytes)
        self._held: Collection[PartitionId] = ()
        self._spans: dict[PartitionId, list[Span]] = {}
        self._readers = _readers(store, layout, reading)

    def keep_only(self, held: Collection[PartitionId]) -> None:
        if held != self._held:
            self._held = held
            self._memory.keep_only(lambda key: key[0] in held)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def window_rows(self, view: View, batch_size: int) -> int:
        return max(1, WINDOW_BYTES // view.row_bytes // batch_size) * batch_size

    def filter_names(self, view: View, held: PartitionId) -> list[str]:
        """Raises a DataError if the view's filter does not suit the table."""
        first = self.layout.split(held[0]).partitions[held[1]][0]
        return view.filter_names(self._readers[held[0]].schema(first.file))

    def windows(
        self, view: View, held: PartitionId, batch_size: int, seed: int | None
    ) -> Generator[Window, None, None]:
        """Each kept row once, in whole batches but for the last. With no seed, in file order.

        With one, the row groups come in a random order, and each window is shuffled. The order
        does not depend on what is cached or on which thread read it.
        """
        started, self.checksum = time.perf_counter(), 0
        rng, spans = np.random.default_rng(seed), self._spans_of(held)
        if seed is not None:
            spans = [spans[number] for number in rng.permutation(len(spans))]
        first = rows = self.window_rows(view, batch_size)
        if sum(span.rows for span in spans) > rows:  # nothing trains until this one is read
            first = max(1, rows // 4 // batch_size) * batch_size
        with closing(self._blocks(view, held, spans, first)) as blocks:
            for arrays in _regrouped(map(self._counted, blocks), first, rows):
                order = np.arange(len(arrays[0]), dtype="int32")
                if seed is not None:
                    rng.shuffle(order)
                self.waited += time.perf_counter() - started
                yield Window(arrays, order)
                started = time.perf_counter()
        self.waited += time.perf_counter() - started

    def sample(self, view: View, partition: int, rows: int) -> list[Array]:
        """A few training rows, from this partition unless the view keeps none of it."""
        others = range(len(self.layout.train.partitions))
        for held in (("train", number) for number in (partition, *others)):
            names = self.filter_names(view, held)
            for span in self._spans_of(held):
                cached = self._memory.get(view.key, (held, span))
                for block in cached or self._decoded(view, held, span, names):
                    if len(block.arrays[0]):
                        return [array[:rows] for array in block.arrays]
        return []

    def _spans_of(self, held: PartitionId) -> list[Span]:
        if held not in self._spans:
            pieces = self.layout.split(held[0]).partitions[held[1]]
            with ThreadPoolExecutor(self._reading.num_data_readers) as threads:
                found = threads.map(self._readers[held[0]].spans, pieces)
            self._spans[held] = [span for spans in found for span in spans]
        return self._spans[held]

    def _blocks(
        self, view: View, held: PartitionId, spans: list[Span], first: int
    ) -> Generator[Block, None, None]:
        cached = [self._memory.get(view.key, (held, span)) for span in spans]
        names = [] if all(cached) else self.filter_names(view, held)
        tasks = [
            (span.rows, partial(iter, hit) if hit else partial(self._kept, view, held, span, names))
            for span, hit in zip(spans, cached, strict=True)
        ]
        ahead = 0 if all(cached) else self._reading.prefetch * _block_rows(view)
        return read_ahead(tasks, ahead, self._reading.num_data_readers, first)

    def _kept(self, view: View, held: PartitionId, span: Span, names: list[str]) -> Iterator[Block]:
        """Decodes a span, and keeps it if there is room."""
        fits, blocks = self._memory.reserve(view.key, (held, span), span.rows * view.row_bytes), []
        for block in self._decoded(view, held, span, names):
            if fits:
                blocks.append(block)
            yield block
        if fits:
            rows = sum(len(block.arrays[0]) for block in blocks)
            self._memory.put(view.key, (held, span), blocks, rows * view.row_bytes)

    def _decoded(
        self, view: View, held: PartitionId, span: Span, names: list[str]
    ) -> Iterator[Block]:
        column_request = list(dict.fromkeys([*view.names, *names]))
        first = (zlib.crc32(f"{span.file} {span.group}".encode()) << 30) + span.start
        for table in self._readers[held[0]].read(span, column_request, _block_rows(view)):
            arrays, kept = view.convert(table, names)
            yield Block(len(table), arrays, int(scrambled(kept + first).sum()))
            first += len(table)

    def _counted(self, block: Block) -> list[Array]:
        self.checksum = (self.checksum + block.checksum) % 2**64
        return block.arrays


def _block_rows(view: View) -> int:
    return max(1, BLOCK_BYTES // view.row_bytes)


def _regrouped(blocks: Iterable[list[Array]], first: int, rows: int) -> Iterator[list[Array]]:
    pending: list[list[Array]] = []
    room = first
    for arrays in blocks:
        while count := min(room, len(arrays[0])):
            pending.append([array[:count] for array in arrays])
            arrays, room = [array[count:] for array in arrays], room - count
            if not room:
                yield _joined(pending)
                room = rows
    if pending:
        yield _joined(pending)


def _joined(pending: list[list[Array]]) -> list[Array]:
    """Empties `pending`, so that its blocks can be freed while the window is in use."""
    joined = [p[0] if len(p) == 1 else np.concatenate(p) for p in zip(*pending, strict=True)]
    pending.clear()
    return joined


def _readers(
    store: OpenStore, layout: Layout, reading: ReadOptions
) -> dict[SplitName, ArrowReader]:
    splits: tuple[SplitName, ...] = ("train", "val")
    if reading.reader == "petastorm":
        from cerebro.data.loading.petastorm_reader import PetastormReader, Pools

        pools = Pools(store, reading.data_readers_pool_type == "process", reading.disk_bytes)
        return {s: PetastormReader(store, layout.split(s), pools) for s in splits}
    cache = None
    if reading.disk_bytes and not store.is_local:
        cache = DiskCache(store.scratch_file(), reading.disk_bytes)
    return {s: ArrowReader.of(store, layout.split(s), cache) for s in splits}
