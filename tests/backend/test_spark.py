import os
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml import PipelineModel
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from cerebro.backend import SparkBackend
from cerebro.backend.spark import transform
from cerebro.errors import ConfigError, DataError
from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.storage.store import opened
from cerebro.tune import TPESearch, hp_choice, hp_loguniform
from tests.backend.gpu_spy import GpuSpy
from tests.faults import still_alive
from tests.linear import linear
from tests.models import features, make_table, search, tiny
from tests.tables import partitions

NAMES = ["t0", "t 1", "t.2", "t3"]


@pytest.fixture
def frame(spark):
    table = make_table()
    columns = dict(zip(NAMES, features(table).astype("float64").T, strict=True))
    rows = pa.table({"n": range(len(table)), **columns, "label": table["label"].astype("float64")})
    odd = {
        "map": F.create_map(F.lit("k"), "n"),
        "void": F.lit(None),
        "when": F.current_timestamp(),
        "span": F.expr("make_interval(0, 1)"),
    }
    return spark.createDataFrame(rows).withColumns(odd)


def named_input(params):
    import keras

    inputs = keras.Input((4,), name="input_layer")
    doubled = keras.layers.Lambda(lambda x: 2 * x)(inputs)  # executors must rebuild this
    return tiny(params, model=keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(doubled)))


@pytest.mark.slow
def test_double_columns_feed_one_input_and_the_model_joins_a_pipeline(
    backend, spark, frame, store, tmp_path
):
    result = search(backend, store, named_input, data=frame, feature_columns=NAMES)
    expected = result.keras().predict(features(make_table()), verbose=0)[:, 0]
    assembler = VectorAssembler(inputCols=["t0", "t3"], outputCol="vector")
    PipelineModel([assembler, result.get_best_model().to_spark()]).save(str(tmp_path / "saved"))
    store.delete(store.prefix_path)

    predicted = PipelineModel.load(str(tmp_path / "saved")).transform(frame)
    assert predicted.columns == [*frame.columns, "vector", "label__output", "label__class"]
    rows = predicted.select("n", "label__output", "label__class").orderBy("n").collect()
    np.testing.assert_allclose([row[1] for row in rows], expected, rtol=1e-5)
    assert [repr(row[2]) for row in rows] == [repr(float(p > 0.5)) for p in expected]
    with pytest.raises(DataError, match='no column "t0"'):
        result.transform(frame.drop("t0"))


@pytest.mark.slow
def test_the_split_ignores_how_spark_partitioned_the_table(spark, frame, tmp_path):
    stores = [opened(LocalStore(tmp_path / name)) for name in "ab"]
    for store, count in zip(stores, (1, 5), strict=True):
        SparkBackend(spark).prepare_data(store, frame.drop("when").repartition(count), 0.25)
    one, other = (pd.concat(partitions(store.train_path)) for store in stores)
    assert one["n"].tolist() == other["n"].tolist()
    assert list(one) == ["n", *NAMES, "label", "map"]


@pytest.mark.slow
def test_a_script_in_cerebro_dls_style_runs(spark, store, tmp_path):
    rng, lines = np.random.default_rng(0), []
    for label in rng.integers(0, 2, 80):
        indices = sorted(rng.choice(10, 4, replace=False) + 1 + 10 * label)
        lines.append(f"{label} " + " ".join(f"{index}:1" for index in indices))
    (tmp_path / "rows.txt").write_text("\n".join(lines))
    df = spark.read.format("libsvm").option("numFeatures", 20).load(str(tmp_path / "rows.txt"))

    def estimator_gen_fn(params):
        import keras

        model = keras.Sequential([keras.Input((20,), name="features"), keras.layers.Dense(1)])
        return Estimator(
            model=model,
            optimizer=keras.optimizers.Adam(params["lr"]),
            loss=keras.losses.BinaryCrossentropy(from_logits=True),
            batch_size=params["batch_size"],
            transformation_fn=lambda ds: ds.shuffle(100),
        )

    backend = SparkBackend(spark_context=spark.sparkContext, num_workers=3)
    space = {"lr": hp_loguniform(-1, -0.5), "batch_size": hp_choice([4, 8])}
    tpe = TPESearch(backend, store, estimator_gen_fn, space, 4, 3, "loss", 0.25, ["label"])
    with pytest.warns(UserWarning, match="num_workers is 3, but Spark has 2 task slot"):
        model = tpe.fit(df)

    tracker = spark.sparkContext.statusTracker()
    assert not any(job.status == "RUNNING" for job in map(tracker.getJobInfo, range(999)) if job)
    rows = model.set_output_columns(["label_predicted"]).transform(df).collect()
    dense = np.array([row.features.toArray() for row in rows])
    expected = model.keras().predict(dense, verbose=0)[:, 0]
    np.testing.assert_allclose([row.label_predicted for row in rows], expected, atol=1e-5)
    assert [row.label__class for row in rows] == [row.label for row in rows]


@pytest.mark.slow
def test_spark_reads_a_parquet_path_with_dense_and_sparse_vectors(spark, store, tmp_path):
    backend = SparkBackend(spark)
    assembled = VectorAssembler(inputCols=list("abcd"), outputCol="features").transform(
        spark.range(8).selectExpr("id", *(f"id % 2 * id AS {c}" for c in "abc"), "1 AS d")
    )
    assembled.write.parquet(str(tmp_path / "table"))
    backend.prepare_data(store, tmp_path / "table", 0.25)
    back = spark.read.parquet(store.train_path, store.val_path).orderBy("id").collect()
    assert [row.features for row in back[:2]] == [Vectors.sparse(4, {3: 1}), Vectors.dense([1] * 4)]
    with pytest.raises(DataError, match="no file or folder"):
        backend.prepare_data(store, tmp_path / "absent", 0.25)


@pytest.mark.slow
def test_a_reused_process_predicts_on_each_tasks_own_gpu(
    numpy_backend, prepared, tmp_path, monkeypatch
):
    result, table = search(numpy_backend, prepared, linear), make_table(5)
    spy, rows = GpuSpy(result, tmp_path), pa.table(table[["features"]]).to_struct_array().chunk(0)
    request = transform._Request("key", {"numpy": {}}, ["features"], spy.predictions)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    for address in "001":
        monkeypatch.setattr(transform, "read_task_gpus", lambda address=address: (address,))
        (predicted,) = transform.predict_on_executor(request, lambda: pickle.dumps(spy), [rows])
        assert predicted.field(1).to_pylist() == result.transform(table)["label__class"].tolist()
    transform._gpu_process.stop()

    pids, gpus = zip(*spy.loads(), strict=True)
    assert gpus == ("1", "2")
    assert len({*pids, os.getpid()}) == 3
    assert still_alive(pids) == []


def test_bad_arguments_are_refused(spark):
    with pytest.raises(ConfigError, match="needs a SparkContext"):
        SparkBackend("local[2]")
    with pytest.raises(ConfigError, match="no such interface"):
        SparkBackend(spark, nics=["absent0"])
    with pytest.raises(ConfigError, match="num_workers must be an integer"):
        SparkBackend(spark, 0)
