"""A trained model, loaded only when it is needed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from cerebro.backend.frames import find_library, spark_ml
from cerebro.checks import require_extra
from cerebro.data.datasets import as_dataset, is_dataset, is_frame, refuse_dataset
from cerebro.data.loading.stacking import stacked
from cerebro.data.sources.csv.rows import CSVRows
from cerebro.data.sources.drift import conform
from cerebro.data.sources.extending import refuse_existing, with_columns
from cerebro.data.sources.formats import Stored
from cerebro.data.sources.hugging_face.datasets import add_columns
from cerebro.data.sources.opening import measure, open_rows
from cerebro.data.sources.source import AS_WRITTEN, ColumnRequest
from cerebro.data.sources.tables import is_instance, kind_of
from cerebro.errors import ConfigError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictions import Prediction, list_classes, list_predictions
from cerebro.models.predictor import Predictor
from cerebro.models.stored_model import StoredModel
from cerebro.storage.open_store import OpenStore, PathLike
from cerebro.training import frameworks
from cerebro.training.datasets import list_rows, read_in_blocks
from cerebro.training.export.exporting import export, save_pretrained
from cerebro.training.serving import members


class TrainedModel:
    """A trial's model, with what it needs to predict a table's rows.

    Attributes:
        params: What the builder got.
    """

    def __init__(
        self,
        params: dict[str, Any],
        history: dict[str, list[Any]],
        load: Callable[[], ModelArtifact],
        open_folders: Callable[[], list[StoredModel]],
        store: OpenStore,
        val_folder: str,
    ) -> None:
        self._store = store
        self._val_folder = val_folder
        self.params = params
        self._history = history
        self._load = load
        self._open_folders = open_folders
        self._output_columns: list[str] | None = None

    def __repr__(self) -> str:
        return f"TrainedModel({self.params!r})"

    def keras(self) -> Any:
        """The `keras.Model`. Every call returns the same object."""
        self._require("keras")
        return self._native

    def torch(self) -> Any:
        """The `nn.Module`, in eval mode. It needs the builder. Every call returns the same one."""
        self._require("torch")
        return self._native

    def state_dict(self) -> dict[str, Any]:
        """A PyTorch model's tensors by name. It needs no builder, and unpickles nothing."""
        self._require("torch")
        serving: Any = members.find_serving(self._artifact)
        return dict(serving.load_state_dict(self._artifact))

    @property
    def classes(self) -> list[Any] | dict[str, list[Any]]:
        """The labels that the output's units stand for, in their order.

        One unit stands for the second of two. Several classifying outputs give a dict, by label.
        """
        found = list_classes(self._artifact.card.signature)
        if not found:
            raise ConfigError(
                "The model is no classifier of one class a row, so it has no classes."
            )
        return found if len(found) > 1 else next(iter(found.values()))

    def getHistory(self) -> dict[str, list[Any]]:
        """A dict with a value an epoch, for each of "train_loss", "val_loss" and so on."""
        return self._history

    def set_output_columns(self, names: str | Sequence[str]) -> Self:
        """Name the columns that `transform` would call `<label>__output`."""
        names = [names] if isinstance(names, str) else list(names)
        list_predictions(self._artifact.card.signature, names)
        self._output_columns = names
        return self

    def transform(self, data: Any) -> Any:
        """`data` with `<label>__output` and, for a classifier, `<label>__class` added.

        It returns a DataFrame or a `datasets.Dataset` of the kind that it is given, lazy if that
        is, and an Arrow table for any other table or a path. For a torch `Dataset`, that has only
        the added columns.
        """
        signature = self._artifact.card.signature
        predictions = list_predictions(signature, self._output_columns)
        library = find_library(data)
        if library or is_instance(data, "polars", "LazyFrame"):
            self._artifact.card.require_columns("A Spark, Dask or lazy DataFrame")
            self._artifact.card.require_stateless("a Spark, Dask or lazy DataFrame")
        if library:
            return library.transform(data, self._portable, predictions)
        if signature.items and not isinstance(data, str | os.PathLike | Stored):
            return self._transform_items(data, predictions)
        refuse_dataset(data)
        if kind_of(data) == "path":
            return pa.concat_tables(transform_file(self, data))
        return self._add_predictions(data, predictions, self._predictor.predict)

    def export(self, path: PathLike) -> None:
        """Write a model that runs without Cerebro: a SavedModel, or a `torch.export` archive.

        It takes the feature columns by name, and returns those that `transform` adds. It is checked
        against `transform` first. Only an earlier export at `path` is replaced.
        """
        rows = self._store.absolute(self._val_folder)
        export(self._artifact, self._output_columns, path, self._store, rows)

    def save_pretrained(self, path: PathLike) -> None:
        """Write a folder that Hugging Face's `from_pretrained` loads. It needs no builder.

        It has the tokenizer too, and of a peft model only the adapter.
        """
        save_pretrained(self._open_folders(), path)

    def to_spark(self) -> Any:
        """A Spark ML `Transformer`, which a `PipelineModel` can hold, save and load."""
        self._artifact.card.require_columns("Spark ML")
        self._artifact.card.require_stateless("Spark ML")
        return spark_ml().CerebroModel(self._portable, self._output_columns)

    def to_sklearn(self) -> Any:
        """A fitted classifier or regressor of scikit-learn, which can be pickled."""
        from cerebro.training.serving.scikit import wrap_model

        return wrap_model(self._artifact, lambda: self._predictor)

    def to_mlflow(self, path: PathLike) -> None:
        """Write a new folder that `mlflow.pyfunc.load_model` loads, and `log_artifacts` logs."""
        with require_extra("mlflow", "to_mlflow"):
            from cerebro.tracking import mlflow_model

        mlflow_model.save(self._artifact, os.fspath(path))

    def _transform_part(self, table: pa.Table) -> pa.Table:
        signature = self._artifact.card.signature
        predictions = list_predictions(signature, self._output_columns)
        if signature.items:
            return self._transform_items(table, predictions)
        return self._add_predictions(table, predictions, self._predictor.predict_part)

    def _add_predictions(
        self, data: Any, predictions: list[Prediction], predict: Callable[..., pa.Table]
    ) -> Any:
        signature = self._artifact.card.signature
        added = pa.schema((each.name, each.arrow_type) for each in predictions)
        names, in_order = tuple(signature.input_columns), bool(self._artifact.card.stateful)
        request = ColumnRequest(names, False, optional=signature.naming_columns, in_order=in_order)
        return with_columns(data, request, added, partial(predict, predictions=predictions))

    def _transform_items(self, data: Any, predictions: list[Prediction]) -> Any:
        rows = list_rows(as_dataset(self._store, data))
        self._predictor.require_room(len(rows[0]))
        blocks = read_in_blocks(rows, self._artifact.card)
        new = self._predictor.predict_items(blocks, predictions)
        if is_instance(data, "datasets", "Dataset") and not is_dataset(data):
            refuse_existing(data.column_names, new.column_names)
            return add_columns(data, new)
        if not is_frame(data):
            return new
        return with_columns(data, ColumnRequest((), False), new.schema, lambda _: new)

    def _require(self, framework: str) -> None:
        name = self._artifact.card.framework
        if name != framework:
            own = f".{name}()" if name in frameworks.BUILT_IN else "its transform"
            raise ConfigError(f'This is a model of "{name}", not of "{framework}". Use {own}.')

    @cached_property
    def _artifact(self) -> ModelArtifact:
        return self._load()

    @cached_property
    def _portable(self) -> ModelArtifact:
        """The artifact in the form that other processes can load.

        Made once, so that a cluster's processes can tell that they have loaded it before.
        """
        if self._artifact.members[0].rebuild is None:  # fail here, and not on an executor
            _ = self._predictor
        return members.make_portable(self._artifact)

    @cached_property
    def _native(self) -> Any:
        """The model as its framework's own object."""
        return members.load_native(self._artifact)

    @cached_property
    def _predictor(self) -> Predictor:
        return members.load_predictor(self._artifact)


def get_artifact(model: TrainedModel) -> ModelArtifact:
    return model._artifact


def is_pretrained(model: TrainedModel) -> bool:
    """Whether the model has a folder for `from_pretrained`."""
    stored, *other_folds = model._open_folders()
    serving = frameworks.named(stored.card().framework).serving
    return serving.is_pretrained(stored) and not other_folds


def transform_file(model: TrainedModel, path: Any, as_text: bool = False) -> Iterator[pa.Table]:
    """Transforms a file a part at a time. There is at least one part, and all have one schema.

    With `as_text`, each of a CSV file's cells stays the text that it was.
    """
    card = model._artifact.card
    features = [] if card.signature.items else card.signature.features
    trained = {column.name: column for column in features}
    request = ColumnRequest(
        tuple(trained), True, in_order=bool(card.stateful), carries="text" if as_text else "values"
    )
    with closing(open_rows(model._store, path, request, trained)) as rows:
        schema = measure(rows, request).schema
        model._predictor.require_known_values(conform(table, schema) for table in rows.tables())
        tables: Iterator[pa.Table] = (conform(table, schema) for table in stacked(rows.tables()))
        if card.stateful:  # its state runs on through all rows
            tables = iter([pa.concat_tables(tables)])
        takes_gaps = all(column.drop or column.fill is not None for column in features)
        for table in tables:
            if isinstance(rows, CSVRows) and not (takes_gaps and features):
                yield _put_back_as_written(_transform_around_empty_rows(model, table))
            else:
                yield _put_back_as_written(model._transform_part(table))


def _transform_around_empty_rows(model: TrainedModel, table: pa.Table) -> pa.Table:
    """A spreadsheet's empty rows stay, with no prediction."""
    is_filled = np.zeros(len(table), bool)
    for column in table.columns:
        is_filled |= column.is_valid().to_numpy()
        if is_filled.all():
            return model._transform_part(table)
    scored = model._transform_part(table.filter(is_filled))
    return scored.take(pa.array(is_filled.cumsum() - 1, mask=~is_filled))


def _put_back_as_written(table: pa.Table) -> pa.Table:
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for copy in [name for name in columns if name.endswith(AS_WRITTEN)]:
        columns[copy.removesuffix(AS_WRITTEN)] = columns.pop(copy)
    return table if len(columns) == table.num_columns else pa.table(columns)
