"""A search, and a trained model, as stages of a Spark ML pipeline."""

from collections.abc import Callable
from typing import Any, Self

from pyspark.ml import Estimator, Model
from pyspark.ml.param.shared import HasPredictionCol
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWritable,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWriter,
)
from pyspark.sql import functions as F
from pyspark.sql.utils import is_remote

from cerebro.backend.spark.sessions import find_cluster
from cerebro.backend.spark.transform import transform
from cerebro.checks import listed
from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictions import Prediction, list_predictions
from cerebro.models.saved import FORMAT, dump_model, load_model
from cerebro.storage.formats import require_format
from cerebro.training.serving.child_process import call_in_child
from cerebro.training.serving.standalone import make_standalone

_CHUNK = 8 << 20


class _PredictionParams(HasPredictionCol):
    """`predictionCol`, which both stages have. By default it is empty, and adds no column."""

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(predictionCol="")

    def setPredictionCol(self, value: str) -> Self:
        """Add the class, or else the output, as a column of doubles for Spark's evaluators."""
        return self._set(predictionCol=value)


class CerebroModel(Model, _PredictionParams, DefaultParamsWritable, MLReadable["CerebroModel"]):
    """A trained model as a Spark ML `Transformer`.

    It contains the whole model, so a saved pipeline does not need the store.

    Saved pipelines name this class and its module: neither may move.

    Attributes:
        result: If a pipeline's `fit` has just made it, the search's result. That is not saved.
    """

    result: Any = None

    def __init__(self, artifact: ModelArtifact, output_columns: list[str] | None) -> None:
        super().__init__()
        self._artifact = artifact
        self._output_columns = output_columns

    def _transform(self, dataset: Any) -> Any:
        predictions = list_predictions(self._artifact.card.signature, self._output_columns)
        predicted = transform(dataset, self._artifact, predictions)
        name = self.getPredictionCol()
        if not name:
            return predicted
        if name in predicted.columns:
            raise ConfigError(f'predictionCol is "{name}", but that column exists. Name another.')
        source = _find_lone_number(predictions).name.replace("`", "``")
        return predicted.withColumn(name, F.col(f"`{source}`").cast("double"))

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> "_Reader":
        return _Reader()


class CerebroSearch(Estimator[CerebroModel], _PredictionParams):
    """A search as a Spark ML `Estimator`, whose model is the best trial's."""

    def __init__(self, fit: Callable[[Any], Any]) -> None:
        super().__init__()
        self._search = fit

    def _fit(self, dataset: Any) -> CerebroModel:
        result = self._search(dataset)
        model: CerebroModel = result.to_spark()
        model.result = result
        return self._copyValues(model)


def _find_lone_number(predictions: list[Prediction]) -> Prediction:
    """The column that `predictionCol` repeats."""
    chosen = [each for each in predictions if each.output.labels] or predictions
    chosen = [each for each in chosen if bool(each.class_dtype) == each.output.classifies]
    if len(chosen) > 1 or chosen[0].rank:
        raise ConfigError(
            "predictionCol holds one number a row, but the model predicts more, in "
            f"{listed(each.name for each in chosen)}. Pick one with a SQLTransformer instead."
        )
    if chosen[0].class_dtype in ("str", "bytes"):
        raise ConfigError(
            f'predictionCol holds numbers, but the classes in "{chosen[0].name}" are text. Put a '
            "StringIndexer before the search, and train on its column, as Spark's evaluators need."
        )
    return chosen[0]


def _get_handle(user: MLReader[Any] | MLWriter) -> Any:
    """What reads and writes metadata: a context before Spark 4, and with Connect the session."""
    return user.sparkSession if is_remote() else user.sc


class _Writer(MLWriter):
    """Saves a `CerebroModel`: its metadata, and the parts that predict, in chunks as Parquet."""

    def __init__(self, stage: CerebroModel) -> None:
        super().__init__()
        self._stage = stage

    def saveImpl(self, path: str) -> None:
        stage, artifact = self._stage, self._stage._artifact
        if not artifact.members[0].is_standalone:
            artifact = call_in_child(make_standalone, artifact)
        contents, parts = dump_model(artifact)
        details = {"cerebro": contents | {"outputs": stage._output_columns}}
        DefaultParamsWriter.saveMetadata(stage, path, _get_handle(self), details)
        rows = [
            (name, start, content[start : start + _CHUNK])
            for name, content in parts.items()
            for start in range(0, len(content), _CHUNK)
        ]
        with find_cluster(self.sparkSession).drivers_python():
            frame = self.sparkSession.createDataFrame(
                rows, "part string, start long, content binary"
            )
        frame.write.parquet(f"{path}/data")


class _Reader(MLReader[CerebroModel]):
    """Loads what `_Writer` saved."""

    def load(self, path: str) -> CerebroModel:
        metadata = DefaultParamsReader.loadMetadata(path, _get_handle(self))
        details = metadata["cerebro"]
        require_format(path, details["format"], FORMAT)  # a later one may keep its data elsewhere
        parts: dict[str, bytes] = {}
        for name, _, content in sorted(self.sparkSession.read.parquet(f"{path}/data").collect()):
            parts[name] = parts.get(name, b"") + bytes(content)
        stage = CerebroModel(load_model(details, parts, f"{path}/data"), details["outputs"])
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage
