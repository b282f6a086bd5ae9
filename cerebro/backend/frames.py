"""The libraries whose DataFrames span a cluster. To add one, write a package and list it here."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from cerebro.checks import require_extra
from cerebro.data.sources.source import ColumnRequest, Source
from cerebro.data.sources.tables import is_instance
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictions import Prediction
from cerebro.storage.open_store import OpenStore

# By the module that has the library's DataFrame. Whoever has made one has imported that.
_LIBRARIES = {
    "pyspark.sql": "cerebro.backend.spark",
    "pyspark.sql.connect.dataframe": "cerebro.backend.spark",  # no subclass before Spark 4
    "dask.dataframe": "cerebro.backend.dask",
}


class FrameLibrary(NamedTuple):
    """What prepares and predicts one library's DataFrames, on any backend.

    Attributes:
        source: `open_frame`, from the package's `source.py`.
        transform: From its `transform.py`. It adds a portable artifact's predictions to a frame.
    """

    source: Callable[[OpenStore, Any, ColumnRequest], Source]
    transform: Callable[[Any, ModelArtifact, list[Prediction]], Any]


def find_library(data: Any) -> FrameLibrary | None:
    """The functions for a Spark or Dask DataFrame; None for any other table."""
    for home, package in _LIBRARIES.items():
        if is_instance(data, home, "DataFrame"):
            source = importlib.import_module(f"{package}.source")
            transform = importlib.import_module(f"{package}.transform")
            return FrameLibrary(source.open_frame, transform.transform)
    return None


def spark_ml() -> Any:
    """The module of the stages for Spark ML pipelines."""
    with require_extra("spark", "to_spark"):
        return importlib.import_module("cerebro.backend.spark_ml")
