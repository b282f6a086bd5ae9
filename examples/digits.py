"""Search for a classifier of handwritten digits.

The data ships with scikit-learn: UCI's Optical Recognition of Handwritten Digits, by Alpaydin and
Kaynak. The search runs on Spark, or in local processes where there is no Java.
"""

import os
import subprocess
import tempfile

import pyarrow as pa
from sklearn.datasets import load_digits

from cerebro.backend import LocalBackend, SparkBackend
from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.tune import GridSearch, hp_choice


def build(params):
    import keras  # here, so that only the workers load it

    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(params["width"], "relu"),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    return Estimator(
        model=model,
        optimizer=keras.optimizers.Adam(params["lr"]),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )


def has_java():
    home = os.environ.get("JAVA_HOME")
    try:
        java = f"{home}/bin/java" if home else "java"
        return subprocess.run([java, "-version"], capture_output=True).returncode == 0
    except OSError:
        return False


digits = load_digits()
table = pa.table({"features": list(digits.data / 16), "label": digits.target})

if has_java():
    from pyspark.sql import SparkSession

    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    quiet = {"spark.log.level": "ERROR", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master("local[2]").config(map=quiet).getOrCreate()
    backend, table = SparkBackend(spark, num_workers=2), spark.createDataFrame(table)
else:
    print("There is no Java here, so this runs on LocalBackend and not on Spark.")
    backend = LocalBackend(num_workers=2)

with tempfile.TemporaryDirectory() as folder:
    space = {"lr": hp_choice([1e-2, 1e-3]), "width": hp_choice([16, 64])}
    search = GridSearch(
        backend, LocalStore(folder), build, space, num_epochs=5, evaluation_metric="accuracy"
    )
    result = search.fit(table)
    print(f"Winner: {result.best_params}, with validation accuracy {result.best_trial.score:.1%}")
