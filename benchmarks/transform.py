"""`transform` on Spark against batched Keras on the same cores, both warm, on a million rows."""

import os
import statistics
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from benchmarks.workloads import model_of
from cerebro.backend import LocalBackend
from cerebro.keras import Estimator
from cerebro.tune import GridSearch

ROWS = 1_000_000


def build(params):
    return Estimator(model=model_of("A", params), batch_size=params["batch"])


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


if __name__ == "__main__":
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    x = np.random.default_rng(0).normal(size=(ROWS, 64)).astype("float32")
    table = pa.table(
        {"features": pa.FixedSizeListArray.from_arrays(x.ravel(), 64), "label": x[:, :10].argmax(1)}
    )
    quiet = {"spark.log.level": "ERROR", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master("local[2]").config(map=quiet).getOrCreate()
    with tempfile.TemporaryDirectory() as folder:
        space = {"lr": 1e-3, "width": 256, "batch": 256}
        result = GridSearch(LocalBackend(1), folder, build, space, 1, verbose=0).fit(table[:5000])
        pq.write_table(table, f"{folder}/rows.parquet", row_group_size=50_000)
        frame, model = spark.read.parquet(f"{folder}/rows.parquet"), result.keras()

        def read():
            column = pq.read_table(f"{folder}/rows.parquet", columns=["features"])["features"]
            return column.combine_chunks().flatten().to_numpy().reshape(-1, 64)

        def scan(frame):
            frame.write.format("noop").mode("overwrite").save()

        ways = {
            "transform on Spark": lambda: scan(result.transform(frame).drop("features")),
            "Spark's scan alone": lambda: scan(frame),
            "Keras from Parquet, batches of 256": lambda: model.predict(read(), 256, verbose=0),
            "Keras from Parquet, batches of 4,096": lambda: model.predict(read(), 4096, verbose=0),
        }
        rounds = [{name: timed(way) for name, way in ways.items()} for _ in range(4)]
    medians = {name: statistics.median(each[name] for each in rounds[1:]) for name in ways}
    for name, seconds in medians.items():
        ratio = medians["transform on Spark"] / seconds
        first = f"{rounds[0][name]:.1f} s at first"
        print(f"{name}: {seconds:.1f} s ({first}); transform takes {ratio:.2f} times that")
