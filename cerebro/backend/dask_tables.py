"""Dask as an `Engine`: preparing its DataFrames, and predicting their rows."""

import hashlib
import os
import pickle
import re
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import dask
import pandas as pd
import pyarrow as pa
from dask.base import get_scheduler
from distributed import Client, futures_of, get_worker

from cerebro.backend.dask_cluster import Cluster
from cerebro.backend.predictors import predictor
from cerebro.data.parallel_source import ParallelSource
from cerebro.data.source import Source, Wanted
from cerebro.data.tables import chosen_columns, require_columns, to_arrow
from cerebro.errors import DataError
from cerebro.keras.bundle import Bundle
from cerebro.keras.engines.choice import chosen_backend
from cerebro.keras.predictions import Prediction
from cerebro.storage.open_store import OpenStore

T = TypeVar("T")
R = TypeVar("R")

_TASK = "cerebro-prepare"
_START_TIMEOUT_S = 600
_MODELS_KEPT = 4  # Dask interleaves the tasks of the frames that it computes together
_PRINTED_ARRAY = re.compile(r"\[[\[\s]*(-?(\d|nan|inf)|True|False|np\.|array\().*\]", re.DOTALL)


def source(store: OpenStore, frame: Any, wanted: Wanted, cluster: Cluster | None = None) -> Source:
    """Without a `cluster`, it runs wherever `frame.compute()` would."""
    chosen = chosen_columns([str(name) for name in frame.columns], wanted)
    frame = frame[[name for name in frame.columns if str(name) in chosen]]
    if cluster is None and isinstance(client := getattr(get_scheduler(), "__self__", 0), Client):
        cluster = Cluster(client, _START_TIMEOUT_S)
    check = partial(_without_printed_arrays, _at_risk(wanted.deciding or chosen))
    parts = [_task(check, part) for part in frame.to_delayed()]
    return ParallelSource(store, _Pieces(store, parts, cluster), wanted)


def transform(frame: Any, bundle: Bundle, predictions: list[Prediction]) -> Any:
    signature = bundle.card.signature
    require_columns(signature.input_columns, [str(name) for name in frame.columns])
    packed = pickle.dumps(bundle)
    key = f"cerebro-model-{hashlib.sha256(packed).hexdigest()[:32]}"
    columns = {name: signature.columns[name] for name in signature.input_columns}
    scorer = _Scorer(
        key,
        tuple(columns),
        predictions,
        at_risk=_at_risk([name for name, column in columns.items() if not column.is_text]),
        nullable=any(column.drop for column in columns.values()),
    )
    model = dask.delayed(packed, name=key, traverse=False)  # once in the graph, not in each task
    return frame.map_partitions(scorer.scored, model, meta=scorer.scored(frame._meta, packed))


class _Pieces:
    """A cluster keeps the pieces, and spills them as it sees fit. Without one, files do."""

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


class _Scorer:
    """With `nullable`, rows may lack a prediction, and every partition gets types that allow it."""

    def __init__(
        self,
        key: str,
        names: tuple[str, ...],
        predictions: list[Prediction],
        at_risk: Sequence[str],
        nullable: bool,
    ) -> None:
        self._key = key
        self._names = names
        self._predictions = predictions
        self._at_risk = at_risk
        self._nullable = nullable
        self._driver = os.getpid()
        self._backend = chosen_backend()

    def scored(self, part: pd.DataFrame, packed: bytes) -> pd.DataFrame:
        added = pa.schema((p.name, p.arrow_type) for p in self._predictions).empty_table()
        if len(part):
            rows = to_arrow(
                _without_printed_arrays(self._at_risk, part), Wanted(self._names, False)
            )
            load = partial(pickle.loads, packed)
            with predictor(self._key, load, self._backend, self._threads(), _MODELS_KEPT) as model:
                added = model.predict(rows, self._predictions)
        frame = added.to_pandas(types_mapper=_nullable if self._nullable else None)
        return part.assign(**{name: frame[name].array for name in frame})

    def _threads(self) -> int | None:
        with suppress(ValueError):  # outside a Dask worker
            return None if os.getpid() == self._driver else int(get_worker().state.nthreads)
        return None


def _nullable(kind: pa.DataType) -> Any:
    if pa.types.is_integer(kind):
        return pd.api.types.pandas_dtype(f"Int{kind.bit_width}")
    return pd.BooleanDtype() if pa.types.is_boolean(kind) else None


def _at_risk(names: Sequence[str]) -> Sequence[str]:
    return () if dask.config.get("dataframe.convert-string", None) is False else names


def _without_printed_arrays(names: Sequence[str], part: pd.DataFrame) -> pd.DataFrame:
    """Unless it is told not to, Dask turns every column of objects into text as it loads it."""
    for name, column in part.items():
        if str(name) in names and isinstance(column.dtype, pd.StringDtype):
            sample = column.head(100).dropna().tolist()
            if sample and all(map(_PRINTED_ARRAY.fullmatch, sample)):
                raise DataError(
                    f'Column "{name}" holds text such as {sample[0][:40]!r}, which is what Dask '
                    'makes of arrays. Call dask.config.set({"dataframe.convert-string": False}) '
                    "before you make the DataFrame."
                )
    return part


def _task(function: Callable[..., Any], *parts: Any) -> Any:
    """All other arguments are bound to `function`, where Dask neither searches nor hashes them."""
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
