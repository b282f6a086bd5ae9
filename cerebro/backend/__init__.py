"""Where workers run. Spark and Dask are imported only when they are used."""

from cerebro.backend.dask.backend import DaskBackend
from cerebro.backend.local import LocalBackend
from cerebro.backend.spark.backend import SparkBackend

__all__ = ["DaskBackend", "LocalBackend", "SparkBackend"]
