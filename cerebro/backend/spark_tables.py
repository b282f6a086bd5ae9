"""Spark as an `Engine`."""

from cerebro.backend.spark_source import SparkSource as source
from cerebro.backend.spark_transform import transform

__all__ = ["source", "transform"]
