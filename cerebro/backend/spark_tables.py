"""Spark as an `Engine`."""

from cerebro.backend import spark_source, spark_transform

source = spark_source.SparkSource
transform = spark_transform.transform
