"""`transform` on Spark against batched Keras on the same cores, on a million rows.

Each way has a fresh process, so that its first call is truly the first. Spark's own start is not
timed, nor is Keras's import where it predicts in that process itself.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import rounds
from benchmarks.workloads import build_model

ROWS, WARM_CALLS = 1_000_000, 2


def build(params):
    from cerebro.keras import Estimator

    return Estimator(model=build_model("A", params), batch_size=params["batch"])


def prepare(folder, rows):
    from cerebro.backend import LocalBackend
    from cerebro.tune import GridSearch

    x = np.random.default_rng(0).normal(size=(rows, 64)).astype("float32")
    table = pa.table(
        {"features": pa.FixedSizeListArray.from_arrays(x.ravel(), 64), "label": x[:, :10].argmax(1)}
    )
    pq.write_table(table, f"{folder}/rows.parquet", row_group_size=50_000)
    space = {"lr": 1e-3, "width": 256, "batch": 256}
    GridSearch(LocalBackend(1), folder, build, space, 1, verbose=0, name="one").fit(table[:5000])


def result_in(folder):
    from cerebro.tune import load_result

    return load_result(folder, "one", build)


def on_spark(folder, predicted):
    from pyspark.sql import SparkSession

    quiet = {"spark.log.level": "ERROR", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master("local[2]").config(map=quiet).getOrCreate()
    frame = spark.read.parquet(f"{folder}/rows.parquet")
    return lambda: predicted(frame).drop("features").write.format("noop").mode("overwrite").save()


def transform(folder):
    return on_spark(folder, result_in(folder).transform)


def idle_udf(folder, imports_keras=False):
    """What Spark takes to hand the rows to Python, with no model. It bounds `transform`."""
    from pyspark.sql.functions import arrow_udf

    def lengths(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        if imports_keras:
            import keras  # noqa: F401
        for batch in batches:
            yield batch.value_lengths()

    return on_spark(folder, lambda f: f.withColumn("n", arrow_udf(lengths, "int")("features")))


def batched_keras(folder, size):
    model = result_in(folder).keras()

    def predict():
        column = pq.read_table(f"{folder}/rows.parquet", columns=["features"])["features"]
        model.predict(column.combine_chunks().flatten().to_numpy().reshape(-1, 64), size, verbose=0)

    return predict


WAYS = {
    "transform": transform,
    "keras-4096": partial(batched_keras, size=4096),
    "keras-256": partial(batched_keras, size=256),
    "udf-idle": idle_udf,
    "udf-imports-keras": partial(idle_udf, imports_keras=True),
}


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def first_and_warm(way, folder):
    command = [sys.executable, "-m", "benchmarks.transform", "--child", way, folder]
    settings = os.environ | rounds.LOOPBACK_ONLY | {"PYSPARK_PYTHON": sys.executable}
    done = subprocess.run(command, capture_output=True, text=True, env=settings)
    if done.returncode:
        sys.exit(f"{way} failed:\n{done.stderr[-3000:]}")
    first, *warm = json.loads(done.stdout.splitlines()[-1])
    return first, statistics.median(warm)


def compare(given):
    ways = given.only or list(WAYS)
    rounds.compile_cerebro()
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder, given.rows or ROWS)
        times = [[first_and_warm(way, folder) for way in ways] for _ in range(given.repeats)]
    medians = np.median(times, axis=0)
    for way, (first, warm) in zip(ways, medians, strict=True):
        print(
            f"{way:18} {first:5.1f} s at first, {warm:4.1f} s warm; {ways[0]} takes "
            f"{medians[0][0] / first:.2f} and {medians[0][1] / warm:.2f} times those"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        call = WAYS[sys.argv[2]](sys.argv[3])
        print("\n" + json.dumps([timed(call) for _ in range(1 + WARM_CALLS)]))
    else:
        compare(rounds.parser_of(__doc__, WAYS).parse_args())
