"""Predicting a Spark DataFrame's rows on the executors."""

import os
import pickle
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import vector_to_array
from pyspark.sql import functions as F
from pyspark.sql import types
from pyspark.sql.pandas.types import from_arrow_type, to_arrow_schema

from cerebro.backend.predictors import predictor
from cerebro.backend.spark.cluster import drivers_python, package_root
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
    names = artifact.card.signature.input_columns
    require_columns(names, frame.columns)
    context, root, key = frame.sparkSession.sparkContext, package_root(), uuid.uuid4().hex
    packed = context.broadcast(pickle.dumps(artifact))
    setup = frameworks.setup_of([artifact.card.framework_name])

    def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        if root not in sys.path:
            sys.path.append(root)
        from cerebro.backend.spark.transform import predict_on_executor

        return predict_on_executor(key, packed, setup, names, predictions, batches)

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
    with drivers_python(context):
        if hasattr(F, "arrow_udf") and int(pa.__version__.partition(".")[0]) >= 18:
            result = F.arrow_udf(predict, schema)(features)
        else:  # before Spark 4.1, or beside Petastorm's pyarrow
            given = to_arrow_schema(frame.select(features.alias("all")).schema["all"].dataType)
            result = F.pandas_udf(predict_frames, schema)(features)  # type: ignore[attr-defined]
    columns = {p.name: F.col(f"{_RESULT}.p{n}") for n, p in enumerate(predictions)}
    return frame.withColumn(_RESULT, result).withColumns(columns).drop(_RESULT)


def predict_on_executor(
    key: str,
    packed: Any,
    setup: Setup,
    names: list[str],
    predictions: list[Prediction],
    batches: Iterator[Any],
) -> Iterator[Any]:
    threads = int(os.environ.get("OMP_NUM_THREADS", "1"))  # Spark sets it to the task's cores
    for batch in batches:
        with predictor(key, lambda: pickle.loads(packed.value), setup, threads, keep=1) as model:
            predicted = model.predict(pa.table(batch.flatten(), names), predictions)
        columns = [column.combine_chunks() for column in predicted.columns]
        yield pa.StructArray.from_arrays(columns, [f"p{n}" for n in range(len(columns))])


def _plain(name: str, kind: Any) -> Any:
    """The column as Arrow can take it: a Spark ML vector becomes an array."""
    column = F.col(f"`{name.replace('`', '``')}`")
    is_vector = type(kind).__name__ == "VectorUDT"
    return vector_to_array(column) if is_vector else column
