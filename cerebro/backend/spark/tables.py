"""Spark as a `FrameLibrary`."""

from cerebro.backend.spark.source import SparkSource
from cerebro.backend.spark.transform import transform as spark_transform

source = SparkSource
transform = spark_transform
