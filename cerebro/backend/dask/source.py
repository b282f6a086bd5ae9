"""A Dask DataFrame as a `Source`."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import dask
import pyarrow as pa
from dask.base import get_scheduler
from distributed import Client, futures_of

from cerebro.backend.dask.cluster import Cluster
from cerebro.backend.dask.strings import columns_at_risk, without_printed_arrays
from cerebro.data.sources.parallel import ParallelSource
from cerebro.data.sources.source import ColumnRequest, Source
from cerebro.data.sources.tables import chosen_columns
from cerebro.storage.open_store import OpenStore

T = TypeVar("T")
R = TypeVar("R")

_TASK = "cerebro-prepare"
_START_TIMEOUT_S = 600


def source(
    store: OpenStore, frame: Any, column_request: ColumnRequest, cluster: Cluster | None = None
) -> Source:
    """Open `frame` to be prepared.

    Without a `cluster`, it runs wherever `frame.compute()` would.
    """
    chosen = chosen_columns([str(name) for name in frame.columns], column_request)
    taken = set(chosen)
    frame = frame[[name for name in frame.columns if str(name) in taken]]
    if cluster is None and isinstance(client := getattr(get_scheduler(), "__self__", 0), Client):
        cluster = Cluster(client, _START_TIMEOUT_S)
    check = partial(without_printed_arrays, columns_at_risk(column_request.deciding or chosen))
    parts = [_task(check, part) for part in frame.to_delayed()]
    return ParallelSource(store, _Pieces(store, parts, cluster), column_request)


class _Pieces:
    """A DataFrame's partitions, kept between the passes of a `ParallelSource`.

    A cluster keeps them, and spills them as it sees fit. Without one, they go in scratch files.
    """

    def __init__(self, store: OpenStore, parts: list[Any], cluster: Cluster | None) -> None:
        self._store = store
        self._parts = parts
        self._cluster = cluster
        self._kept = ExitStack()

    def __len__(self) -> int:
        return len(self._parts)

    def replace(self, function: Callable[[Any], pa.Table]) -> None:
        parts = [_task(function, part) for part in self._parts]
        if self._cluster is not None:
            self._parts = self._cluster.client.persist(parts)
            return
        with self._kept.pop_all():
            folder = self._kept.enter_context(self._store.scratch())
            files = [folder / str(number) for number in range(len(parts))]
            self._compute([_task(partial(_save, f), p) for f, p in zip(files, parts, strict=True)])
        self._parts = [_task(partial(_load, file)) for file in files]

    def gather(self, function: Callable[[pa.Table, T], R], items: Sequence[T]) -> list[R]:
        pairs = zip(self._parts, items, strict=True)
        return self._compute([_task(partial(_apply, function, item), p) for p, item in pairs])

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self._compute([_task(partial(function, item)) for item in items])

    def close(self) -> None:
        parts, self._parts = self._parts, []
        if self._cluster is not None:
            # The others are the user's, if the frame was persisted.
            self._cluster.cancel([f for f in futures_of(parts) if str(f.key).startswith(_TASK)])
        self._kept.close()

    def _compute(self, tasks: list[Any]) -> list[Any]:
        if self._cluster is None:
            return list(dask.compute(*tasks))
        return self._cluster.results(self._cluster.client.compute(tasks))


def _task(function: Callable[..., Any], *parts: Any) -> Any:
    """A delayed call of `function` on `parts`.

    All other arguments are bound to `function`, where Dask neither searches nor hashes them.
    """
    return dask.delayed(function, name="cerebro", pure=False)(
        *parts, dask_key_name=f"{_TASK}-{uuid.uuid4().hex}"
    )


def _apply(function: Callable[[pa.Table, T], R], item: T, table: pa.Table) -> R:
    return function(table, item)


def _save(file: Path, table: pa.Table) -> None:
    with pa.ipc.new_stream(str(file), table.schema) as writer:
        writer.write_table(table)


def _load(file: Path) -> pa.Table:
    with pa.OSFile(str(file)) as stream:
        return pa.ipc.open_stream(stream).read_all()
