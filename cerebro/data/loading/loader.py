"""A worker's partitions, as a stream of arrays."""

import copy
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa

from cerebro.data.loading.disk_cache import DiskCache
from cerebro.data.loading.memory_cache import MemoryCache
from cerebro.data.loading.options import ReadOptions
from cerebro.data.loading.read_ahead import read_ahead
from cerebro.data.loading.reader import BLOCK_BYTES, ArrowReader, Span
from cerebro.data.prepare.shuffling import scramble
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.layout import Layout, Partition, SplitName
from cerebro.storage.open_store import OpenStore

WINDOW_BYTES = 16 << 20
_JOINED_WINDOWS = 2  # with fixed blocks, however many share them: each holds its own outputs

PartitionId = tuple[SplitName, int]
Shuffle = Callable[[Array], None]
Rows: TypeAlias = pa.Table | list[Array]
"""Some of a table's rows, or the arrays that refer to some of a data set's items."""


@dataclass(frozen=True)
class Block:
    """The arrays that a view keeps of `size` rows of a file, and a checksum of which it kept."""

    size: int
    arrays: list[Array]
    checksum: int
    span: Span


@dataclass(frozen=True)
class FixedBlock:
    """Rows that follow one another in a file, as an array for each wire.

    Which rows they are depends on no seed, cache or reader. Blocks with one `id` have the same
    rows, even under views with other wires.
    """

    id: Hashable
    arrays: list[Array]


@dataclass(frozen=True)
class Window:
    """Many batches of a partition: an array for each wire, and the order to take their rows in.

    `blocks`, if they were asked for, are where its rows come from: a slice of each, in turn.
    `order` names every row of the arrays, unless several readers were to share them.
    """

    arrays: list[Array]
    order: Array
    blocks: tuple[tuple[FixedBlock, slice], ...] = ()


@dataclass
class Reading:
    """What one pass over a partition has read: a checksum of its rows, and their number by span."""

    checksum: int = 0
    rows: Counter[Span] = field(default_factory=Counter)

    def count(self, block: Block) -> list[Array]:
        """Add a block's rows to the pass, and return its arrays."""
        self.checksum = (self.checksum + block.checksum) % 2**64
        self.rows[block.span] += len(block.arrays[0])
        return block.arrays


@dataclass(frozen=True)
class _Joined:
    """All the rows of a pass, in file order. `window` is None if the view keeps none."""

    window: Window | None
    reading: Reading


class DataLoader:
    """Reads partitions as windows of arrays, with caching and reading ahead.

    `waited` adds up the seconds that all its passes have taken to give their windows.
    """

    def __init__(self, store: OpenStore, layout: Layout, options: ReadOptions) -> None:
        self.store, self.layout, self.options = store, layout, options
        self.waited = 0.0
        self._joined = WeakValueDictionary[Hashable, _Joined]()  # while a pass uses them
        self._memory = MemoryCache[tuple[PartitionId, Span], list[Block]](options.memory_bytes)
        self._owned: Collection[PartitionId] = ()
        self._spans: dict[tuple[SplitName, Partition], list[Span]] = {}
        self._readers = _readers(store, layout, options)
        self._folds: dict[int, DataLoader] = {}
        self._has_folds = layout.folds is not None

    @property
    def overflowed(self) -> bool:
        """Whether some rows have found no room in memory."""
        return self._memory.overflowed

    def of_fold(self, number: int | None) -> "DataLoader":
        """The loader of one fold's rows. All folds share one cache, since their rows overlap."""
        if number is not None and number not in self._folds:
            fold = self._folds[number] = copy.copy(self)
            fold.layout, fold._spans = self.layout.of_fold(number), {}
            fold._readers = dict.fromkeys(self._readers, self._readers["train"])
        return self if number is None else self._folds[number]

    def keep_only(self, owned: Collection[PartitionId]) -> None:
        """Drops from memory the rows of every partition but these."""
        if owned != self._owned:
            self._owned = owned
            self._memory.keep_only(lambda key: key[0] in owned)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def filter_names(self, view: View, partition_id: PartitionId) -> list[str]:
        """The columns that the view's filter reads. Raises a DataError if it does not suit them."""
        first = self._pieces(partition_id)[0]
        return view.filter_names(self._readers[partition_id[0]].schema(first.file))

    def windows(
        self,
        view: View,
        partition_id: PartitionId,
        batch_size: int,
        seed: int | None,
        block_rows: int | None = None,
        epoch: int | None = None,
        reading: Reading | None = None,
        sharers: int = 1,
    ) -> Generator[Window, None, None]:
        """Yields each kept row once, in full batches but the last. With no seed, in file order.

        With one, the row groups come in a random order, and each window is shuffled. The order
        does not depend on what is cached or on which thread read it. With `block_rows`, each window
        also names its `FixedBlock`s, which have up to that many rows. With `epoch`, it gives only
        the rows of that epoch's part of a pass. `reading` starts afresh, and counts this pass.

        `sharers` is how many passes go over these rows at the same time. Their windows have the
        same arrays, with all the rows, if those take no more memory than a window for each would.
        """
        started, reading = time.perf_counter(), reading or Reading()
        if epoch is None or partition_id[0] == "val":
            stored = self._list_spans(partition_id)
        else:
            pieces = self.layout.train.in_batches(batch_size).slice(partition_id[1], epoch)
            stored = self._find_spans("train", pieces)
        rng = np.random.default_rng(seed)
        spans, shuffle = stored, None
        if seed is not None:
            spans, shuffle = [stored[n] for n in rng.permutation(len(stored))], rng.shuffle
        total = sum(span.rows for span in spans)
        first = rows = window_rows(view, batch_size)
        if total > rows:  # nothing trains until this one is read
            first = max(1, rows // 4 // batch_size) * batch_size
        if total <= rows * (_JOINED_WINDOWS if block_rows else sharers):
            joined = self._join_spans(view, partition_id, stored, block_rows)
            reading.checksum, reading.rows = joined.reading.checksum, joined.reading.rows
            windows = _cut_windows(joined, spans, first, rows, shuffle)
        else:
            reading.checksum, reading.rows = 0, Counter()
            blocks = self._blocks(view, partition_id, spans, self.options.prefetch // sharers)
            source = self._home(partition_id), view.rows_key
            windows = _fill_windows(blocks, reading, first, rows, source, block_rows, shuffle)
        with closing(windows):
            for window in windows:
                self.waited += time.perf_counter() - started
                yield window
                started = time.perf_counter()
        self.waited += time.perf_counter() - started

    def sample(self, view: View, partition: int, rows: int) -> list[Array]:
        """A few training rows, from this partition unless the view keeps none of it."""
        others = range(len(self.layout.train.partitions))
        for partition_id in (("train", number) for number in (partition, *others)):
            names = self.filter_names(view, partition_id)
            for span in self._list_spans(partition_id):
                cached = self._memory.get(view.key, (self._home(partition_id), span))
                for block in cached or self._decode(view, partition_id, span, names):
                    if len(block.arrays[0]):
                        return [array[:rows] for array in block.arrays]
        return []

    def scan(self, view: View, split: SplitName) -> Iterator[list[Array]]:
        """The view's arrays over all of a split's partitions, a block at a time. It caches none."""
        for number in range(len(self.layout.split(split).partitions)):
            names = self.filter_names(view, (split, number))
            for span in self._list_spans((split, number)):
                yield from (b.arrays for b in self._decode(view, (split, number), span, names))

    def count_kept(self, view: View, pieces: Partition) -> int:
        """Counts how many of these training rows the view keeps. It reads them, and caches none."""
        partition_id: PartitionId = ("train", 0)
        names, spans = self.filter_names(view, partition_id), self._find_spans("train", pieces)
        blocks = (
            block for span in spans for block in self._decode(view, partition_id, span, names)
        )
        return sum(len(block.arrays[0]) for block in blocks)

    def read_rows(self, view: View, partition_id: PartitionId) -> Iterator[Rows]:
        """Reads the rows that the view keeps, with all of their columns as they are stored."""
        reader, names = self._readers[partition_id[0]], self.filter_names(view, partition_id)
        for span in self._list_spans(partition_id):
            for table in reader.read(span, reader.schema(span.file).names):
                yield table if view.keeps_all else table.take(view.convert(table, names)[1])

    def _home(self, partition_id: PartitionId) -> PartitionId:
        """Where a partition's rows are cached. One fold validates on rows that others train on."""
        return ("train", partition_id[1]) if self._has_folds else partition_id

    def _pieces(self, partition_id: PartitionId) -> Partition:
        split, number = partition_id
        return self.layout.split(split).partitions[number]

    def _list_spans(self, partition_id: PartitionId) -> list[Span]:
        """Lists the spans of a whole partition. They are cut as its slices are, as cache keys."""
        pieces = self._pieces(partition_id)
        if slicing := self.layout.split(self._home(partition_id)[0]).slicing:
            pieces = tuple(each for n in range(slicing.count) for each in slicing.slice(pieces, n))
        return self._find_spans(partition_id[0], pieces)

    def _find_spans(self, split: SplitName, pieces: Partition) -> list[Span]:
        if (split, pieces) not in self._spans:
            with ThreadPoolExecutor(self.options.num_data_readers) as threads:
                found = threads.map(self._readers[split].spans, pieces)
            self._spans[split, pieces] = [span for spans in found for span in spans]
        return self._spans[split, pieces]

    def _join_spans(
        self, view: View, partition_id: PartitionId, spans: list[Span], block_rows: int | None
    ) -> _Joined:
        """Read the spans as one window, unless another pass has that in use."""
        home = self._home(partition_id)
        key = view.key, home, tuple(spans), block_rows
        joined = self._joined.get(key)
        if joined is None:
            reading, rows = Reading(), sum(span.rows for span in spans)
            blocks = self._blocks(view, partition_id, spans, self.options.prefetch)
            windows = [
                *_fill_windows(blocks, reading, rows, rows, (home, view.rows_key), block_rows)
            ]
            joined = self._joined[key] = _Joined(windows[0] if windows else None, reading)
        return joined

    def _blocks(
        self, view: View, partition_id: PartitionId, spans: list[Span], prefetch: int
    ) -> Generator[Block, None, None]:
        cached = [self._memory.get(view.key, (self._home(partition_id), span)) for span in spans]
        names = [] if all(cached) else self.filter_names(view, partition_id)
        load = partial(self._load, view, partition_id)
        tasks = [
            (span.rows, partial(iter, hit) if hit else partial(load, span, names))
            for span, hit in zip(spans, cached, strict=True)
        ]
        ahead = 0 if all(cached) else prefetch * _block_rows(view)
        return read_ahead(tasks, ahead, self.options.num_data_readers)

    def _load(
        self, view: View, partition_id: PartitionId, span: Span, names: list[str]
    ) -> Iterator[Block]:
        """Decodes a span, and caches it if there is room."""
        key, blocks = (self._home(partition_id), span), []
        fits = self._memory.reserve(view.key, key, span.rows * view.row_bytes)
        for block in self._decode(view, partition_id, span, names):
            if fits:
                blocks.append(block)
            yield block
        if fits:
            rows = sum(len(block.arrays[0]) for block in blocks)
            self._memory.put(view.key, key, blocks, rows * view.row_bytes)

    def _decode(
        self, view: View, partition_id: PartitionId, span: Span, names: list[str]
    ) -> Iterator[Block]:
        wanted = list(dict.fromkeys([*view.wanted, *names]))
        first = (zlib.crc32(f"{span.file} {span.group}".encode()) << 30) + span.start
        for table in self._readers[partition_id[0]].read(span, wanted, _block_rows(view)):
            arrays, kept = view.convert(table, names)
            yield Block(len(table), arrays, int(scramble(kept + first).sum()), span)
            first += len(table)


def window_rows(view: View, batch_size: int) -> int:
    """The rows in a full window: whole batches, of about `WINDOW_BYTES` in all."""
    return max(1, WINDOW_BYTES // view.row_bytes // batch_size) * batch_size


def _fill_windows(
    blocks: Generator[Block, None, None],
    reading: Reading,
    first: int,
    rows: int,
    source: Hashable,
    block_rows: int | None,
    shuffle: Shuffle | None = None,
) -> Generator[Window, None, None]:
    """Copy the blocks' rows into one window of `first` rows, and then windows of `rows`."""
    with closing(blocks):
        stream: Iterable[list[Array]] = map(reading.count, blocks)
        unused: deque[tuple[FixedBlock, int]] = deque()
        if block_rows:
            stream = _cut_fixed_blocks(blocks, reading, source, block_rows, unused)
        for arrays in _regroup(stream, first, rows):
            order = np.arange(len(arrays[0]), dtype="int32")
            if shuffle:
                shuffle(order)
            yield Window(arrays, order, _take_parts(unused, len(order)))


def _cut_windows(
    joined: _Joined, spans: list[Span], first: int, rows: int, shuffle: Shuffle | None
) -> Generator[Window, None, None]:
    """Give the batches that `_fill_windows` would for spans in this order, without copying them.

    With fixed blocks they come as one window, whose outputs are then gathered and checked once.
    """
    if joined.window is None:
        return
    counts = joined.reading.rows
    by_span = np.split(joined.window.order, np.cumsum(list(counts.values()))[:-1])
    places = dict(zip(counts, by_span, strict=True))
    order = np.concatenate([places[span] for span in spans if span in places])
    parts = [part for (part,) in _regroup([[order]], first, rows)]  # views of `order`
    if shuffle:
        for part in parts:
            shuffle(part)
    for part in [order] if joined.window.blocks else parts:
        yield Window(joined.window.arrays, part, joined.window.blocks)


def _cut_fixed_blocks(
    blocks: Iterable[Block],
    reading: Reading,
    source: Hashable,
    rows: int,
    unused: deque[tuple[FixedBlock, int]],
) -> Iterator[list[Array]]:
    """Regroup rows in fixed blocks. Each joins `unused`, with its first unused row."""
    for span, parts in groupby(blocks, lambda block: block.span):
        for number, arrays in enumerate(_regroup(map(reading.count, parts), rows, rows)):
            unused.append((FixedBlock((source, span, rows, number), arrays), 0))
            yield arrays


def _take_parts(
    unused: deque[tuple[FixedBlock, int]], rows: int
) -> tuple[tuple[FixedBlock, slice], ...]:
    """The parts of blocks that hold the next so many rows, which then count as used."""
    taken = []
    while rows and unused:
        block, start = unused.popleft()
        stop = min(start + rows, len(block.arrays[0]))
        taken.append((block, slice(start, stop)))
        rows -= stop - start
        if stop < len(block.arrays[0]):
            unused.appendleft((block, stop))
    return tuple(taken)


def _block_rows(view: View) -> int:
    return max(1, BLOCK_BYTES // view.row_bytes)


def _regroup(blocks: Iterable[list[Array]], first: int, rows: int) -> Iterator[list[Array]]:
    """The blocks' rows as one window of `first` rows, and then windows of `rows`."""
    pending: list[list[Array]] = []
    room = first
    for arrays in blocks:
        while count := min(room, len(arrays[0])):
            pending.append([array[:count] for array in arrays])
            arrays, room = [array[count:] for array in arrays], room - count
            if not room:
                yield _join(pending)
                room = rows
    if pending:
        yield _join(pending)


def _join(pending: list[list[Array]]) -> list[Array]:
    """The blocks as one. It empties `pending`, so they can be freed while the window is in use."""
    joined = [p[0] if len(p) == 1 else np.concatenate(p) for p in zip(*pending, strict=True)]
    pending.clear()
    return joined


def _readers(
    store: OpenStore, layout: Layout, options: ReadOptions
) -> dict[SplitName, ArrowReader]:
    splits: tuple[SplitName, ...] = ("train", "val")
    if options.reader == "petastorm":
        from cerebro.data.loading.petastorm_reader import PetastormReader, Pools

        pools = Pools(store, options.data_readers_pool_type == "process", options.disk_bytes)
        return {s: PetastormReader(store, layout.split(s), pools) for s in splits}
    cache = None
    if options.disk_bytes and not store.is_local:
        cache = DiskCache(store.scratch_file(), options.disk_bytes)
    return {s: ArrowReader.of(store, layout.split(s), cache) for s in splits}
