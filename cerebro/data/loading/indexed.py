"""Partitions of data sets. A row is an index and an `ItemSource`, until a batch reads its item."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc

from cerebro.data.loading.loader import Block, DataLoader, PartitionId, Rows
from cerebro.data.loading.options import ReadOptions
from cerebro.data.loading.reader import Span
from cerebro.data.prepare.shuffling import scramble, shuffle_positions
from cerebro.data.sources.tables import is_instance
from cerebro.data.splitting.indices import DATASETS
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.data.tensors.wiring import Wire
from cerebro.events import Settings
from cerebro.layout import Column, Layout, Piece, SplitName
from cerebro.seeds import derive_seed
from cerebro.storage.open_store import OpenStore

WIRES = Wire(("index",), (), "int64"), Wire(("source",), (), "object")
COLUMNS = {wire.columns[0]: Column(wire.columns[0], wire.dtype, (), 0, 0, True) for wire in WIRES}


class ItemSource:
    """A data set, as an entry of an array. NumPy would take the data set itself for a sequence."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @property
    def is_stored(self) -> bool:
        """Whether its items are there already, so that reading one runs none of the user's code."""
        if is_instance(self.dataset, "datasets", "Dataset"):
            return bool(self.dataset.format["type"] != "custom")
        return type(self.dataset) in (list, tuple)

    def refer_to(self, indices: Array) -> list[Array]:
        """The arrays of `WIRES` for these of its rows."""
        return [indices, np.full(len(indices), self, object)]

    def read(self, indices: list[int]) -> list[Any]:
        """Reads items as a `DataLoader` does. Dicts are copied, since collators pop their keys."""
        read_many = getattr(self.dataset, "__getitems__", None)
        items = read_many(indices) if read_many else [self.dataset[index] for index in indices]
        return [dict(item) if type(item) is dict else item for item in items]

    @cached_property
    def lengths(self) -> Array | None:
        """Each item's number of tokens, if its items have any."""
        dataset = self.dataset
        names = _list_token_keys(self.read([0])[0])
        if not names:
            return None
        if self.is_stored and is_instance(dataset, "datasets", "Dataset"):
            tables = dataset.with_format("arrow", columns=names).iter(4096)
            sums = [sum(pc.list_value_length(t[n]).to_numpy() for n in names) for t in tables]
            return np.concatenate(sums)
        items = (self.read([index])[0] for index in range(len(dataset)))
        return np.array([sum(len(item[name]) for name in names) for item in items])


def holds_items(arrays: list[Array]) -> bool:
    """Whether these are the arrays of `WIRES`."""
    return len(arrays) == 2 and isinstance(next(arrays[1].flat, None), ItemSource)


def read_items(arrays: list[Array]) -> list[Any]:
    """Reads the items of these rows, in their order."""
    items = []
    for source, rows in groupby(zip(*arrays, strict=True), lambda row: row[1]):
        items += source.read([int(index) for index, _ in rows])
    return items


def measure_items(arrays: list[Array], read: bool = False) -> Array | None:
    """Counts each row's tokens. Unless it may `read` all items once, only stored ones count."""
    indices, sources = arrays
    lengths = np.zeros(len(indices), "int64")
    for source in dict.fromkeys(sources):
        if not (read or source.is_stored) or source.lengths is None:
            return None
        own = sources == source
        lengths[own] = source.lengths[indices[own]]
    return lengths


def _list_token_keys(item: Any) -> list[str]:
    """Lists "input_ids", or else keys such as a preference's "chosen_ids" and "rejected_ids"."""
    if not isinstance(item, Mapping):
        return []
    names = ["input_ids"] if "input_ids" in item else [n for n in item if str(n).endswith("_ids")]
    return [name for name in names if _is_flat(item[name])]


def _is_flat(ids: Any) -> bool:
    """A multiple-choice item has a list for each choice, and `np.ndim` fails if those differ."""
    if isinstance(ids, list | tuple):
        return not ids or np.isscalar(ids[0])
    return bool(np.ndim(ids) == 1)


class IndexLoader(DataLoader):
    """Gives the rows of one trial's data sets as the arrays of `WIRES`. It reads no item."""

    def __init__(
        self, store: OpenStore, layout: Layout, sources: Sequence[ItemSource], settings: Settings
    ) -> None:
        super().__init__(store, layout, ReadOptions(memory_cache_gb=0, disk_cache_size_gb=0))
        self._sources = sources
        self._seed = None if settings.keeps_order else derive_seed(settings.seed, "split")
        self._readers = dict.fromkeys(self._readers, _Unread())  # type: ignore[arg-type]

    def filter_names(self, view: View, partition_id: PartitionId) -> list[str]:
        return []

    def read_rows(self, view: View, partition_id: PartitionId) -> Iterator[Rows]:
        for span in self._list_spans(partition_id):
            yield from (block.arrays for block in self._decode(view, partition_id, span, []))

    def list_rows(self, split: SplitName) -> list[Array]:
        blocks = self.scan(View(WIRES, COLUMNS), split)
        return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]

    def _decode(
        self, view: View, partition_id: PartitionId, span: Span, names: list[str]
    ) -> Iterator[Block]:
        number, indices = DATASETS.index(span.file), np.arange(span.start, span.stop)
        source = self._sources[number]
        if self._seed is not None:
            indices = shuffle_positions(indices, len(source.dataset), self._seed)
        checksum = int(scramble(indices * len(DATASETS) + number).sum())
        yield Block(span.rows, source.refer_to(indices), checksum, span)


class _Unread:
    """Stands in for the reader of files. Each piece is one span."""

    def spans(self, piece: Piece) -> list[Span]:
        return [Span(piece.file, 0, piece.start, piece.stop)]
