"""A trained model, loaded only when it is needed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from cerebro.backend.engines import engine_of, spark_ml
from cerebro.data.opening import measure, open_rows
from cerebro.data.source import Wanted
from cerebro.data.tables import kind_of, to_arrow
from cerebro.keras.bundle import Bundle
from cerebro.keras.predictions import predictions_of
from cerebro.keras.quiet import quiet_import
from cerebro.storage.open_store import OpenStore


class TrainedModel:
    """One trial's model, with what it needs to predict a table's rows.

    Attributes:
        params: What the builder got.
    """

    def __init__(
        self,
        params: dict[str, Any],
        history: dict[str, list[Any]],
        load: Callable[[], Bundle],
        store: OpenStore,
    ) -> None:
        self._store = store
        self.params = params
        self._history = history
        self._load = load
        self._output_columns: list[str] | None = None

    def __repr__(self) -> str:
        return f"TrainedModel({self.params!r})"

    def keras(self) -> Any:
        """The `keras.Model`. Every call returns the same object."""
        return self._model

    def getHistory(self) -> dict[str, list[Any]]:
        """For each of "train_loss", "val_loss" and so on, a value an epoch."""
        return self._history

    def set_output_columns(self, names: str | Sequence[str]) -> Self:
        """Name the columns that `transform` would call `<label>__output`."""
        names = [names] if isinstance(names, str) else list(names)
        predictions_of(self._bundle.card.signature, names)
        self._output_columns = names
        return self

    def transform(self, data: Any) -> Any:
        """`data` with `<label>__output` and, for a classifier, `<label>__class` added.

        It returns the kind of table that it is given, and an Arrow table for a path. A Spark or
        Dask DataFrame stays lazy.
        """
        signature = self._bundle.card.signature
        predictions = predictions_of(signature, self._output_columns)
        if engine := engine_of(data):
            return engine.transform(data, self._portable, predictions)
        if (kind := kind_of(data)) == "path":
            return pa.concat_tables(self._transformed_parts(data))
        names = tuple(signature.input_columns)
        added = self._predictor.predict(to_arrow(data, Wanted(names, False)), predictions)
        if kind == "pandas":
            frame = added.to_pandas()
            return data.assign(**{name: frame[name].to_numpy() for name in frame})
        data = data.drop_columns([name for name in added.column_names if name in data.column_names])
        for name in added.column_names:
            data = data.append_column(name, added[name])
        return data

    def to_spark(self) -> Any:
        """A Spark ML `Transformer`, which a `PipelineModel` can hold, save and load."""
        return spark_ml().CerebroModel(self._portable, self._output_columns)

    def _transformed_parts(self, path: Any) -> Iterator[pa.Table]:
        """At least one table, and all of one schema."""
        signature = self._bundle.card.signature
        names = tuple(signature.input_columns)
        text = [name for name in names if signature.columns[name].is_text]
        wanted = Wanted(names, True)
        with closing(open_rows(self._store, path, wanted, text)) as rows:
            schema = measure(rows, wanted).schema
            for table in rows.tables():
                yield self.transform(table.cast(schema))

    @cached_property
    def _bundle(self) -> Bundle:
        return self._load()

    @cached_property
    def _portable(self) -> Bundle:
        """Made once, so that an engine's processes can tell that they have loaded it before."""
        bundle = self._bundle
        if bundle.rebuild is None:  # better to hear now that it needs one than from an executor
            _ = self._predictor
        return bundle.portable()

    @cached_property
    def _model(self) -> Any:
        bundle = self._bundle
        with quiet_import():
            from cerebro.keras.loading import load_model

        return load_model(bundle)

    @cached_property
    def _predictor(self) -> Any:
        with quiet_import():
            from cerebro.keras.predictor import Predictor

        return Predictor(self._bundle)
