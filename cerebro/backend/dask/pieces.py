"""Running functions on a Dask DataFrame's partitions, which are computed only once."""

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

from cerebro.backend.dask.cluster import DaskCluster
from cerebro.storage.open_store import OpenStore

T = TypeVar("T")
R = TypeVar("R")

_TASK = "cerebro-prepare"
_START_TIMEOUT_S = 600


class FramePieces:
    """A DataFrame's partitions, kept between the passes that prepare it.

    A cluster keeps them, and spills them as it sees fit. Without one, they go in scratch files.
    """

    def __init__(
        self, store: OpenStore, frame: Any, check: Callable[[Any], Any], cluster: DaskCluster | None
    ) -> None:
        """Passes each partition through `check` before anything else sees it."""
        client = getattr(get_scheduler(), "__self__", None)
        if cluster is None and isinstance(client, Client):
            cluster = DaskCluster(client, _START_TIMEOUT_S)
        self._store = store
        self._parts = [_task(check, part) for part in frame.to_delayed()]
        self._cluster = cluster
        self._kept = ExitStack()

    def __len__(self) -> int:
        return len(self._parts)

    def replace(self, function: Callable[[Any], pa.Table]) -> None:
        """Makes each piece `function` of itself, and keeps the result until `close`."""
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
        """Calls `function` on each piece and its item."""
        pairs = zip(self._parts, items, strict=True)
        return self._compute([_task(partial(_apply, function, item), p) for p, item in pairs])

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Calls `function` on each item, in tasks that need no piece."""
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
