"""Putting tables in a store, and reading them back as a worker does, without Keras."""

import math
import secrets
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.backend.base import get_engine
from cerebro.data.prepare.partitions import identified, in_threads, scan
from cerebro.data.profiling.missing import Missing
from cerebro.data.profiling.profiles import usable_columns
from cerebro.data.sources.source import ColumnRequest, PrepareOptions
from cerebro.data.tensors import wiring
from cerebro.data.tensors.view import View
from cerebro.driver.requirements import DataRequirements, check_columns, lay_out


def put(path, columns, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)


def put_both(store, columns, **options):
    """The same rows for training and for validation."""
    for folder in (store.train_path, store.val_path):
        put(f"{folder}/0.parquet", columns, **options)


def partitions(folder):
    return [pd.read_parquet(file) for file in sorted(Path(folder).glob("*.parquet"))]


def arrays(table):
    return np.stack(table["features"]).astype("float32"), table["label"].to_numpy()


def layout_of(store, features=("features",), labels=("label",), parts=2, missing="error", **needs):
    train, val = (
        identified(store, scan(store, folder, parts), {}, in_threads)
        for folder in (store.train_path, store.val_path)
    )
    needs = DataRequirements(features, labels, Missing.of(missing), **needs)
    layout = lay_out(store, (train, val), needs, in_threads)
    check_columns(store, layout, needs)
    return layout


def open_layout(store, parts=1, **needs):
    return layout_of(store, (), (), parts, **needs)


def view_of(layout, *names, row_filter=None):
    """A wire for each column, in its own type and shape."""
    columns = usable_columns(layout, names, row_filter is not None)
    wires = [wiring.Wire((n,), c.shape, wiring.natural_dtype([c])) for n, c in columns.items()]
    return View(tuple(wires), columns, row_filter)


def rows_of(loader, view, partition=0, seed=None, batch_size=7, split="train"):
    """For each wire, its rows in the order of training."""
    windows = loader.windows(view, (split, partition), batch_size, seed)
    ordered = [[array[window.order] for array in window.arrays] for window in windows]
    assert all(len(arrays[0]) % batch_size == 0 for arrays in ordered[:-1])
    return [np.concatenate(parts).tolist() for parts in zip(*ordered, strict=True)]


def rows_in(store, split, partition=None):
    """A split's rows, or those of one partition, in file order."""
    chosen = split.partitions if partition is None else [split.partitions[partition]]
    folder, pieces = store.absolute(split.folder), [piece for each in chosen for piece in each]
    parts = [pd.read_parquet(f"{folder}/{p.file}")[p.start : p.stop] for p in pieces]
    return pd.concat(parts, ignore_index=True)


def slice_of(tables, partition, epoch, epochs_per_pass, batch_size):
    """The rows of a small partition that an epoch covers: whole batches, and at last the rest."""
    table, number = tables[partition], epoch % epochs_per_pass
    full, lag = len(table) // batch_size, Fraction(partition, len(tables))
    start, stop = (
        math.ceil(Fraction(full * n, epochs_per_pass) - lag) for n in (number, number + 1)
    )
    return table[start * batch_size : stop * batch_size if number + 1 < epochs_per_pass else None]


def prepared_rows(backend, store, data, *required):
    """All rows of a table, as the backend prepares them."""
    folder = f"{store.prefix_path}/rows-{secrets.token_hex(4)}"
    with closing(get_engine(backend).source(store, data, ColumnRequest(required, True))) as source:
        (path,) = source.write(PrepareOptions(None, 0, 1), folder, folder)
    return pq.read_table(path)
