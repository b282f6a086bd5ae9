"""Runs in the second environment, which has Petastorm and the oldest supported Spark."""

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyspark.ml import PipelineModel
from pyspark.sql.types import IntegerType

from cerebro.backend import LocalBackend, SparkBackend
from cerebro.data.loading import petastorm_reader
from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.errors import StoreError
from cerebro.storage.open_store import OpenStore
from cerebro.tune import hp_choice
from tests import linear
from tests.models import features, make_table, search, stateful
from tests.reference import assert_sequential
from tests.tables import open_layout, put_both, rows_of, view_of


@pytest.fixture(autouse=True)
def this_python(spark, monkeypatch):
    import sys

    monkeypatch.setattr(spark.sparkContext, "pythonExec", sys.executable)


def frame_of(spark, table):
    rows = [(x.tolist(), int(y)) for x, y in zip(table["features"], table["label"], strict=True)]
    return spark.createDataFrame(rows, "features array<double>, label int")


def test_a_whole_search_on_spark(spark, store, tmp_path):
    backend, frame = SparkBackend(spark, 2, reader="petastorm"), frame_of(spark, make_table())
    backend.prepare_data(store, frame, 0.25)
    result = search(backend, store, stateful, {"lr": hp_choice([0.1, 0.01])}, missing="drop")
    assert_sequential(result, stateful, store)

    PipelineModel([result.to_spark()]).save(str(tmp_path / "saved"))
    frame = frame.union(spark.createDataFrame([(None, 0)], frame.schema))
    *rows, gap = PipelineModel.load(str(tmp_path / "saved")).transform(frame).collect()
    expected = result.keras().predict(features(make_table()), verbose=0)[:, 0]
    np.testing.assert_allclose([row.label__output for row in rows], expected, rtol=1e-5)
    assert [row.label__class for row in rows] == (expected > 0.5).tolist()
    assert (gap.label__output, gap.label__class) == (None, None)


def test_a_search_with_process_pools_leaves_nothing_behind(prepared, tmp_path):
    from tests.faults import wait_until

    prepared.temp_dir = str(tmp_path / "scratch")
    backend = LocalBackend(
        2, reader="petastorm", data_readers_pool_type="process", memory_cache_gb=0
    )
    linear.assert_sequential(search(backend, prepared, linear.linear), linear.linear, prepared)
    assert wait_until(lambda: not list(tmp_path.glob("scratch/*")), 10)


def test_this_spark_writes_to_a_remote_store_through_arrow(spark, store, monkeypatch):
    monkeypatch.setattr(OpenStore, "is_local", False)
    assert SparkBackend(spark, 2).prepare_data(store, frame_of(spark, make_table()), 0.25) == (
        150,
        50,
    )


def test_the_arrow_reader_decodes_what_petastorm_encodes(spark, store, tmp_path):
    from petastorm import codecs
    from petastorm.etl.dataset_metadata import materialize_dataset
    from petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row

    rng = np.random.default_rng(0)
    image = codecs.CompressedImageCodec("png")
    row = {
        "scalar": (np.int32(3), codecs.ScalarCodec(IntegerType())),
        "array": (rng.normal(size=(2, 3)), codecs.NdarrayCodec()),
        "packed": (rng.integers(0, 9, 4).astype("int16"), codecs.CompressedNdarrayCodec()),
        "colour": (rng.integers(0, 2**8, (3, 2, 3)).astype("uint8"), image),
        "deep": (rng.integers(0, 2**16, (3, 2, 3)).astype("uint16"), image),
        "grey": (rng.integers(0, 2**16, (3, 2)).astype("uint16"), image),
    }
    fields = [
        UnischemaField(n, v.dtype.type, v.shape, codec, False) for n, (v, codec) in row.items()
    ]
    schema, uri = Unischema("Rows", fields), (tmp_path / "set").as_uri()
    with materialize_dataset(spark, uri, schema, 1):
        encoded = dict_to_spark_row(schema, {name: value for name, (value, _) in row.items()})
        spark.createDataFrame([encoded], schema.as_spark_schema()).write.parquet(uri)
    table = pa.concat_tables(open_rows(store, uri, ColumnRequest((), True)).tables())
    assert table.to_pylist() == [{name: value.tolist() for name, (value, _) in row.items()}]


@pytest.mark.parametrize("silences", [2, 3])
def test_a_read_that_silently_gives_nothing_is_tried_again_and_never_trained_on(
    store, monkeypatch, silences
):
    put_both(store, {"n": range(9)})
    layout, faults = open_layout(store), list(range(silences))
    process = petastorm_reader.ArrowReaderWorker.process
    monkeypatch.setattr(
        petastorm_reader.ArrowReaderWorker,
        "process",
        lambda *a: faults.pop() if faults else process(*a),
    )
    loader, view = DataLoader(store, layout, ReadOptions("petastorm")), view_of(layout, "n")
    if silences == petastorm_reader.TRIES:
        with pytest.raises(StoreError, match="Petastorm gave 0 of the 9 rows"):
            rows_of(loader, view)
    assert rows_of(loader, view) == [list(range(9))]
    loader.close()


def test_a_reading_process_that_is_killed_is_replaced(store):
    put_both(store, {"n": range(9)})
    layout, before = open_layout(store), set(psutil.Process().children())
    loader = DataLoader(store, layout, ReadOptions("petastorm", 8, 1, 0, 0, "process"))
    rows_of(loader, view_of(layout, "n"))
    (process,) = set(psutil.Process().children()) - before
    process.kill()
    assert rows_of(loader, view_of(layout, "n")) == [list(range(9))]
    loader.close()
