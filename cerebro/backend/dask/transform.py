"""Predicting a Dask DataFrame's rows, a partition at a time."""

import hashlib
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import dask
import pandas as pd
import pyarrow as pa
from distributed import get_worker

from cerebro.backend.dask.strings import columns_at_risk, refuse_printed_arrays
from cerebro.backend.predictors import predictor
from cerebro.data.sources.extending import refuse_existing
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import require_columns, to_arrow
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictions import Prediction
from cerebro.training import frameworks
from cerebro.training.frameworks import Setup

_MODELS_KEPT = 4  # Dask interleaves the tasks of the frames that it computes together


def transform(frame: Any, artifact: ModelArtifact, predictions: list[Prediction]) -> Any:
    """`frame` with the predictions added, lazily."""
    signature = artifact.card.signature
    require_columns(signature.input_columns, [str(name) for name in frame.columns])
    refuse_existing(frame.columns, [each.name for each in predictions])
    packed = pickle.dumps(artifact)
    key = f"cerebro-model-{hashlib.sha256(packed).hexdigest()[:32]}"
    columns = {column.name: column for column in signature.features}
    scorer = _Scorer(
        key,
        frameworks.read_setup([artifact.card.framework]),
        tuple(signature.columns_read(frame.columns)),
        predictions,
        at_risk=columns_at_risk([n for n, c in columns.items() if c.dtype not in ("str", "bytes")]),
        nullable=any(column.drop for column in columns.values()),
    )
    model = dask.delayed(packed, name=key, traverse=False)  # once in the graph, not in each task
    return frame.map_partitions(scorer.score, model, meta=scorer.score(frame._meta, packed))


class _Scorer:
    """Adds a model's predictions to one partition at a time.

    With `nullable`, rows may lack a prediction, and every partition gets types that allow it.
    """

    def __init__(
        self,
        key: str,
        setup: Setup,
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
        self._setup = setup

    def score(self, part: pd.DataFrame, packed: bytes) -> pd.DataFrame:
        added = pa.schema((p.name, p.arrow_type) for p in self._predictions).empty_table()
        if len(part):
            rows = to_arrow(
                refuse_printed_arrays(self._at_risk, part), ColumnRequest(self._names, False)
            )
            load = partial(pickle.loads, packed)
            with predictor(self._key, load, self._setup, self._threads(), _MODELS_KEPT) as model:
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
