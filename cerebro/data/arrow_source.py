"""Preparing a table that this process can read."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.data import source
from cerebro.data.decoding import Array, decode
from cerebro.data.partitions import even_cuts
from cerebro.data.tables import to_arrow
from cerebro.seeds import derive_seed
from cerebro.storage.store import LocalStore


class ArrowSource(source.Source):
    def __init__(
        self, store: LocalStore, data: Any, required: Sequence[str], everything: bool
    ) -> None:
        self._store = store
        table = to_arrow(data, required, everything)
        kept = [field.name for field in table.schema if field.name in required or _storable(field)]
        self._table = table.select(kept)
        source.require_rows(table.num_rows)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in self._table.column_names:
            for start in range(0, self._table.num_rows, 8192):
                values, missing = decode(name, self._table[name].slice(start, 8192))
                digest.update(f"{name} {values.dtype} {values.shape}".encode())
                digest.update(values.tobytes() + missing.tobytes())
        return digest.hexdigest()[:16]

    def write(self, recipe: source.Recipe, train_folder: str, val_folder: str) -> None:
        table = self._table
        order = np.random.default_rng(derive_seed(recipe.seed, "split")).permutation(len(table))
        if isinstance(recipe.validation, str):
            held_out = self._flags(recipe.validation)[order]
        else:
            held_out = np.arange(len(table)) < source.validation_rows(len(table), recipe.validation)
        group_rows = max(1, recipe.row_group_bytes * len(table) // max(table.nbytes, 1))
        for folder, rows in ((train_folder, order[~held_out]), (val_folder, order[held_out])):
            for part, (start, stop) in enumerate(pairwise(even_cuts(len(rows), recipe.partitions))):
                sink = pa.BufferOutputStream()
                pq.write_table(table.take(rows[start:stop]), sink, row_group_size=group_rows)
                self._store.write(f"{folder}/{source.part_name(part)}", sink.getvalue())

    def _flags(self, name: str) -> Array:
        values, missing = decode(name, self._table[name])
        known = ~missing if values.ndim == 1 else np.zeros(len(values), bool)
        ones, zeros = int((values[known] == 1).sum()), int((values[known] == 0).sum())
        source.check_flags(name, len(values), ones, zeros)
        return np.asarray(values == 1)


def _storable(field: Any) -> bool:
    try:
        pq.write_table(pa.schema([field]).empty_table(), pa.BufferOutputStream())
    except pa.ArrowException:
        return False
    return True
