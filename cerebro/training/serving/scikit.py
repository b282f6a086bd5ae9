"""A trained model as an estimator of scikit-learn. Pickles name this module, so it may not move."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from cerebro.checks import listed
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import is_instance, to_arrow
from cerebro.data.tensors.decoding import Array, decode, flat_rows, nested
from cerebro.errors import ConfigError, DataError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictions import list_classes, list_predictions
from cerebro.models.predictor import Predictor
from cerebro.models.saved import dump_model, load_model
from cerebro.training.serving.members import find_serving, load_predictor
from cerebro.training.serving.standalone import make_standalone


def wrap_model(artifact: ModelArtifact, load: Callable[[], Predictor]) -> "TrainedEstimator":
    artifact.card.require_columns("to_sklearn")
    outputs, classes = artifact.card.signature.outputs, list_classes(artifact.card.signature)
    is_flat = len(outputs) == 1 and len(outputs[0].shape) < 2 and not outputs[0].padded_axes
    if not is_flat or (outputs[0].classifies and not classes):
        raise ConfigError(
            "to_sklearn needs a model with one output: a class for each row, or a row of numbers. "
            "Use transform."
        )
    estimator = Classifier() if classes else Regressor()
    estimator.attach(artifact, load)
    return estimator


class TrainedEstimator(BaseEstimator):  # type: ignore[misc]
    """A model that stays as it was trained, as one in scikit-learn's `FrozenEstimator` does.

    It takes a table with the feature columns, or a matrix in which they lie side by side.
    """

    def attach(self, artifact: ModelArtifact, load: Callable[[], Predictor]) -> None:
        self._artifact, self._load, self._signature = artifact, load, artifact.card.signature
        features = self._signature.features
        self.n_features_in_ = sum(math.prod(column.shape) for column in features)
        if not any(column.shape for column in features):
            self.feature_names_in_ = np.array(self._signature.input_columns, object)
        for classes in list_classes(self._signature).values():
            self.classes_ = np.array(classes)

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Trains nothing. It is for tools that fit around a model, as calibration does."""
        return self

    def __sklearn_clone__(self) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Keeps only what predicts, as a model for MLflow does."""
        if not all(member.is_standalone for member in self._artifact.members):
            self._artifact = make_standalone(self._artifact)
        return dict(zip(("contents", "files"), dump_model(self._artifact), strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        artifact = load_model(state["contents"], state["files"], "The pickled model")
        find_serving(artifact).prefer(artifact.card)
        predictor = load_predictor(artifact)
        self.attach(artifact, lambda: predictor)

    def _compute_outputs(self, X: Any) -> Array:
        """Gives a row of outputs for each row, with NaN for one that is dropped for a gap."""
        wanted = [each for each in list_predictions(self._signature) if not each.class_dtype]
        table = self._load().predict(self._make_table(X), wanted)
        cells = [decode(each.name, table[each.name]) for each in wanted]
        return np.hstack([flat_rows(each.dense(each.shape, math.nan)) for each in cells])

    def _make_table(self, X: Any) -> pa.Table:
        names, features = self._signature.input_columns, self._signature.features
        is_frame = is_instance(X, "pandas", "DataFrame") or is_instance(X, "polars", "DataFrame")
        is_one_array = len(features) == 1 and features[0].shape
        if isinstance(X, pa.Table) or (is_frame and (names[0] in X.columns or not is_one_array)):
            return to_arrow(X, ColumnRequest(tuple(names), False))
        if len(features) == 1 and (features[0].ragged or features[0].is_text):
            cells = list(X) if features[0].ragged else np.asarray(X, object).reshape(len(X))
            return to_arrow(pd.DataFrame({names[0]: cells}), ColumnRequest(tuple(names), False))
        matrix, columns = flat_rows(np.asarray(X)), {}
        if matrix.shape[1] != self.n_features_in_:
            raise DataError(
                f"X has {matrix.shape[1]} values in a row, but the model takes "
                f"{self.n_features_in_}: {listed(names)}."
            )
        for column in features:
            values, matrix = np.split(matrix, [math.prod(column.shape)], axis=1)
            leaves = pa.array(values.ravel(), from_pandas=True)
            columns[column.name] = nested(leaves, len(values), column.shape)
        return pa.table(columns)


class Regressor(RegressorMixin, TrainedEstimator):  # type: ignore[misc]
    """A trained model whose outputs are amounts."""

    def predict(self, X: Any) -> Array:
        outputs = self._compute_outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs


class Classifier(ClassifierMixin, TrainedEstimator):  # type: ignore[misc]
    """A trained model that picks one of its `classes_` for each row."""

    def predict_proba(self, X: Any) -> Any:
        outputs, from_logits = self._compute_outputs(X), self._signature.outputs[0].from_logits
        if outputs.shape[1] == 1:
            chances = expit(outputs) if from_logits else outputs
            return np.hstack([1 - chances, chances])
        return softmax(outputs, axis=1) if from_logits else outputs / outputs.sum(1, keepdims=True)

    def predict(self, X: Any) -> Any:
        chances = self.predict_proba(X)
        if np.isnan(chances).any():
            raise DataError("Some rows lack a value, and so have no class. Fill or remove them.")
        return self.classes_[chances.argmax(axis=1)]
