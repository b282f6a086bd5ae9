"""Predicting a Spark DataFrame's rows on the executors."""

import os
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context, parent_process
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import vector_to_array
from pyspark.sql import functions as F
from pyspark.sql import types
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_schema

from cerebro.backend.predictors import predictor
from cerebro.backend.spark.cluster import portable_call
from cerebro.backend.spark.sessions import find_cluster
from cerebro.backend.spark.task import read_task_gpus
from cerebro.data.sources.extending import refuse_existing
from cerebro.data.sources.tables import require_columns
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictions import Prediction
from cerebro.training import frameworks
from cerebro.training.frameworks import Setup

_RESULT = "cerebro_predictions_"


def transform(frame: Any, artifact: ModelArtifact, predictions: list[Prediction]) -> Any:
    """`frame` with the predictions added, lazily.

    Only the feature columns pass through Python, so the others may have any type.
    """
    names = artifact.card.signature.columns_read(frame.columns)
    require_columns(names, frame.columns)
    added = {each.name.lower() for each in predictions}  # Spark's names ignore case
    refuse_existing(frame.columns, [name for name in frame.columns if name.lower() in added])
    cluster = find_cluster(frame.sparkSession)
    model = cluster.share(pickle.dumps(artifact))
    setup = frameworks.read_setup([artifact.card.framework])
    request = _Request(uuid.uuid4().hex, setup, names, predictions)
    answer = portable_call(partial(predict_on_executor, request))

    def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        return answer(model, batches)

    def predict_frames(frames: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        batches = (pa.RecordBatch.from_pandas(each, given, preserve_index=False) for each in frames)
        for predicted in predict(batch.to_struct_array() for batch in batches):
            yield pa.RecordBatch.from_struct_array(predicted).to_pandas(integer_object_nulls=True)

    schema = types.StructType(
        [
            types.StructField(f"p{n}", from_arrow_type(p.arrow_type))
            for n, p in enumerate(predictions)
        ]
    )
    kinds = {field.name: field.dataType for field in frame.schema}
    features = F.struct(*(_plain(name, kinds[name]).alias(f"c{n}") for n, name in enumerate(names)))
    with cluster.drivers_python():
        if hasattr(F, "arrow_udf") and int(pa.__version__.partition(".")[0]) >= 18:
            result = F.arrow_udf(predict, schema)(features)
        else:  # before Spark 4.1, or beside Petastorm's pyarrow
            given = to_arrow_schema(frame.select(features.alias("all")).schema["all"].dataType)
            result = F.pandas_udf(predict_frames, schema)(features)  # type: ignore[attr-defined]
    columns = {p.name: F.col(f"{_RESULT}.p{n}") for n, p in enumerate(predictions)}
    return frame.withColumn(_RESULT, result).withColumns(columns).drop(_RESULT)


@dataclass(frozen=True)
class _Request:
    """What to predict. `key` stands for the model, so that a process loads it only once."""

    key: str
    setup: Setup
    names: list[str]
    predictions: list[Prediction]

    def answer(self, model: Callable[[], bytes], rows: pa.Array, gpus: tuple[str, ...]) -> pa.Array:
        threads = int(os.environ.get("OMP_NUM_THREADS", "1"))  # Spark sets it to the task's cores
        with predictor(self.key, lambda: pickle.loads(model()), self.setup, threads, 1, gpus) as p:
            predicted = p.predict(pa.table(rows.flatten(), self.names), self.predictions)
        columns = [column.combine_chunks() for column in predicted.columns]
        return pa.StructArray.from_arrays(columns, [f"p{n}" for n in range(len(columns))])


class _GpuProcess:
    """A child process that predicts on a task's GPU.

    Spark reuses its Python process for tasks with other GPUs, but CUDA stays on the first that a
    process has seen. So the child is replaced when the GPU changes.
    """

    def __init__(self) -> None:
        self._child: ProcessPoolExecutor | None = None
        self._gpus: tuple[str, ...] = ()
        self._loaded: str | None = None

    def answer(
        self, request: _Request, model: Callable[[], bytes], rows: pa.Array, gpus: tuple[str, ...]
    ) -> pa.Array:
        if self._child is None or gpus != self._gpus:
            self.stop()
            self._child = ProcessPoolExecutor(1, get_context("spawn"), _end_with_parent)
            self._gpus = gpus
        content = partial(bytes, b"" if self._loaded == request.key else model())
        try:
            predicted = self._child.submit(request.answer, content, rows, gpus).result()
        except BaseException:
            self.stop()
            raise
        self._loaded = request.key
        return predicted

    def stop(self) -> None:
        if self._child is not None:
            self._child.shutdown()
        self._child = self._loaded = None


_gpu_process = _GpuProcess()


def predict_on_executor(
    request: _Request, model: Callable[[], bytes], batches: Iterator[pa.Array]
) -> Iterator[pa.Array]:
    gpus = read_task_gpus()
    answer = partial(_gpu_process.answer, request) if gpus else request.answer
    for batch in batches:
        yield answer(model, batch, gpus)


def _end_with_parent() -> None:
    def wait() -> None:
        parent = parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _plain(name: str, kind: Any) -> Any:
    """The column as Arrow can take it: a Spark ML vector becomes an array."""
    column = F.col(f"`{name.replace('`', '``')}`")
    is_vector = type(kind).__name__ == "VectorUDT"
    return vector_to_array(column) if is_vector else column
