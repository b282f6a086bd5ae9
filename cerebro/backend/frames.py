"""The libraries whose DataFrames span a cluster. To add one, write a module and list it here."""

import importlib
import sys
from typing import Any, Protocol, cast

from cerebro.checks import needing_extra
from cerebro.data.sources.source import ColumnRequest, Source
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictions import Prediction
from cerebro.storage.open_store import OpenStore

# By the module that has the library's DataFrame. Whoever has made one has imported that.
_LIBRARIES = {
    "pyspark.sql": "cerebro.backend.spark.tables",
    "pyspark.sql.connect.dataframe": "cerebro.backend.spark.tables",  # no subclass before Spark 4
    "dask.dataframe": "cerebro.backend.dask.tables",
}


class FrameLibrary(Protocol):
    """A module that prepares and predicts one library's DataFrames, on any backend."""

    def source(self, store: OpenStore, frame: Any, columns: ColumnRequest) -> Source: ...

    def transform(self, frame: Any, artifact: ModelArtifact, predictions: list[Prediction]) -> Any:
        """`frame` with the predictions added. The artifact is portable."""


def library_of(data: Any) -> FrameLibrary | None:
    """The module for a Spark or Dask DataFrame; None for any other table."""
    for home, module in _LIBRARIES.items():
        if isinstance(data, getattr(sys.modules.get(home), "DataFrame", ())):
            return cast(FrameLibrary, importlib.import_module(module))
    return None


def spark_ml() -> Any:
    """The module of the stages for Spark ML pipelines."""
    with needing_extra("spark", "to_spark"):
        return importlib.import_module("cerebro.backend.spark_ml")
