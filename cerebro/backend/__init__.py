"""Where workers run. Spark is imported only when it is used."""

from cerebro.backend.local import LocalBackend
from cerebro.backend.spark import SparkBackend

__all__ = ["LocalBackend", "SparkBackend"]
