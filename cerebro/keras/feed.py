"""A worker's partitions, as tensors."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from cerebro.data.decoding import Array, decode, flat_rows
from cerebro.data.reader import read_partition
from cerebro.data.wiring import Wire
from cerebro.events import Hop, Settings
from cerebro.layout import Layout, SplitName
from cerebro.seeds import derive_seed
from cerebro.storage.store import LocalStore

Held = tuple[SplitName, int]


class Feed:
    """Each partition is decoded once, and trials that wire the same columns share the tensors."""

    def __init__(self, store: LocalStore, layout: Layout) -> None:
        self._store = store
        self._layout = layout
        self._tensors: dict[Held, dict[tuple[tuple[str, ...], str], Any]] = {}

    def keep_only(self, held: Collection[Held]) -> None:
        self._tensors = {key: value for key, value in self._tensors.items() if key in held}

    def chunks(
        self, hop: Hop, wires: tuple[Wire, ...], settings: Settings
    ) -> Iterator[tuple[list[Any], Array]]:
        """One tensor for each wire, and the order in which to take their rows."""
        rows = self._layout.split(hop.split).rows_in(hop.partition)
        order = np.arange(rows, dtype="int32")
        if settings.shuffle and hop.kind == "train":
            np.random.default_rng(hop_seed(settings, hop, "rows")).shuffle(order)
        yield self._whole(hop, wires), order

    def sample(self, hop: Hop, wires: tuple[Wire, ...], rows: int) -> list[Any]:
        return [tensor[:rows] for tensor in self._whole(hop, wires)]

    def _whole(self, hop: Hop, wires: tuple[Wire, ...]) -> list[Any]:
        cached = self._tensors.setdefault((hop.split, hop.partition), {})
        lacking = {(w.columns, w.dtype): w for w in wires if (w.columns, w.dtype) not in cached}
        with tf.device("/CPU:0"):
            if lacking:
                names = list(dict.fromkeys(n for wire in lacking.values() for n in wire.columns))
                split = self._layout.split(hop.split)
                parts: dict[Any, list[Array]] = {key: [] for key in lacking}
                for table in read_partition(self._store, split, hop.partition, names):
                    arrays = {name: decode(name, table[name])[0] for name in names}
                    for key, wire in lacking.items():
                        parts[key].append(flat_rows(wire.assemble(arrays)))
                for key in lacking:
                    cached[key] = tf.constant(np.concatenate(parts.pop(key)))
            return [tf.reshape(cached[w.columns, w.dtype], (-1, *w.shape)) for w in wires]


def hop_seed(settings: Settings, hop: Hop, purpose: str) -> int:
    """Validation draws alike for every trial and epoch, so that scores can be compared."""
    if hop.split == "val":
        return derive_seed(settings.seed, purpose, "val", hop.partition)
    return derive_seed(settings.seed, purpose, hop.trial, hop.epoch, hop.partition)
