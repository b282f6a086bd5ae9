"""The engines that hold tables of their own. Another is a module like theirs, and a line here."""

import importlib
import sys
from typing import Any, Protocol, cast

from cerebro.data.source import Source, Wanted
from cerebro.errors import ConfigError
from cerebro.keras.bundle import Bundle
from cerebro.keras.predictions import Prediction
from cerebro.storage.open_store import OpenStore

# By the module that has the engine's DataFrame. Whoever has made one has imported that.
_ENGINES = {
    "pyspark.sql": "cerebro.backend.spark_tables",
    "dask.dataframe": "cerebro.backend.dask_tables",
}


class Engine(Protocol):
    """What an engine's module does with its DataFrames, on any backend."""

    def source(self, store: OpenStore, frame: Any, wanted: Wanted) -> Source: ...

    def transform(self, frame: Any, bundle: Bundle, predictions: list[Prediction]) -> Any:
        """`frame` with the predictions added. The bundle is portable."""


def engine_of(data: Any) -> Engine | None:
    for home, module in _ENGINES.items():
        if isinstance(data, getattr(sys.modules.get(home), "DataFrame", ())):
            return cast(Engine, importlib.import_module(module))
    return None


def spark_ml() -> Any:
    """The module of the stages for Spark ML pipelines."""
    try:
        return importlib.import_module("cerebro.backend.spark_ml")
    except ImportError as error:
        raise ConfigError(
            f'to_spark needs an extra: pip install "cerebro-hopper[spark]" ({error})'
        ) from error
