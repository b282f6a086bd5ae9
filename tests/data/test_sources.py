"""Tables as people have them: folders, streams, and files that have drifted apart."""

import io
import json
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

from cerebro.backend import SparkBackend
from cerebro.data import Images
from cerebro.data.loading import hive
from cerebro.data.sources import streams
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.errors import DataError
from cerebro.layout import Column
from cerebro.tune import Holdout
from tests.backend.dask_clusters import dask_frame
from tests.linear import linear
from tests.models import make_table, search
from tests.tables import prepared_rows, put


@pytest.fixture(params=["local", pytest.param("spark", marks=pytest.mark.slow)])
def reader(request, numpy_backend):
    """The backends that read a path each in its own way."""
    is_local = request.param == "local"
    return numpy_backend if is_local else SparkBackend(request.getfixturevalue("spark"), 2)


def files(folder, *names):
    """A file of two numbered rows for each name."""
    for number, name in enumerate(names):
        put(folder / name, {"n": [2 * number, 2 * number + 1]})
    return folder


@pytest.mark.filterwarnings("error:.*prepared on the driver")
@pytest.mark.parametrize(
    ("names", "strays"),
    [
        (["a.parquet", "late/b.parquet", "late/er/c [1].parquet"], []),
        (["_key=1/a.parquet", "_key=2/a.parquet"], ["_old/_temporary/0/a.parquet", ".a.parquet"]),
        (["k=1/a.parquet", "k=2/a.parquet"], ["_started_1", "_committed_1", "k=1/Thumbs.db"]),
        (["a.parquet"], [".b.parquet.crc", "late_$folder$"]),
    ],
)
def test_every_backend_reads_the_same_files(reader, store, tmp_path, names, strays):
    rows = prepared_rows(reader, store, files(tmp_path / "t", *names, *strays))
    assert sorted(rows["n"].to_pylist()) == list(range(2 * len(names)))
    assert rows.num_columns == 1 + ("=" in names[0])


def test_a_key_is_text_for_a_model_that_was_trained_on_text(store, tmp_path):
    table = files(tmp_path / "t", "zip=01234/a.parquet")
    trained = {"zip": Column("zip", "str", (), 0, 0, False)}
    with closing(open_rows(store, table, ColumnRequest(("zip",), False), trained)) as rows:
        assert next(rows.tables())["zip"].to_pylist() == ["01234"] * 2


def test_keys_have_the_same_values_on_every_backend(reader, store, tmp_path):
    table = files(tmp_path / "t", "day=2026-01-02/on=true/a", "day=2026-01-03/on=false/a")
    rows = prepared_rows(reader, store, table, "day", "on").sort_by("n").to_pylist()
    assert rows[1:3] == [
        {"n": 1, "day": "2026-01-02", "on": True},
        {"n": 2, "day": "2026-01-03", "on": False},
    ]


@pytest.mark.filterwarnings("error:.*prepared on the driver")
@pytest.mark.parametrize("texts", [("1.1", "1.10"), ("01234", "02115"), ("1000", "1e3")])
def test_keys_keep_their_spelling(reader, store, tmp_path, texts):
    table = files(tmp_path / "t", *(f"v={text}/a.parquet" for text in texts))
    assert set(prepared_rows(reader, store, table)["v"].to_pylist()) == set(texts)


def test_a_named_key_is_a_number_only_if_no_two_folders_merge():
    paths = ["month=01/v=07/a", "month=12/v=7/a"]
    assert hive.key_types(paths, lambda key: True) == {"month": "int64", "v": "string"}


@pytest.mark.filterwarnings("error:.*read as one")
def test_keys_among_text_keep_their_spelling(numpy_backend, store, tmp_path):
    table = files(tmp_path / "t", "v=1.1/m=01/a", "v=1.10/m=01/a", "v=beta/m=02/a")
    rows = prepared_rows(numpy_backend, store, table)
    assert set(rows["v"].to_pylist()) == {"1.1", "1.10", "beta"}


def test_keyed_and_plain_folders_may_mix(reader, store, tmp_path):
    rows = prepared_rows(reader, store, files(tmp_path / "t", "a", "k=1/a", "k=2/late/a"))
    assert rows.sort_by("n")["k"].to_pylist() == [None, None, 1, 1, 2, 2]


def test_other_metadata_beside_a_folder_named_data_is_no_iceberg(numpy_backend, store, tmp_path):
    table = files(tmp_path / "t", "data/a.parquet", "metadata")
    assert len(prepared_rows(numpy_backend, store, table / "data")) == 2


@pytest.mark.parametrize(
    "file", ["b._COPYING_", "k/b.tmp", "_temporary/0/b.parquet", ".b.parquet.Xy3kQa", "_started_7"]
)
def test_a_folder_that_is_unfinished_is_refused(numpy_backend, store, tmp_path, file):
    with pytest.raises(DataError, match=f'still being written.*"{file}"'):
        prepared_rows(numpy_backend, store, files(tmp_path / "t", "a", file))


@pytest.mark.filterwarnings("ignore:.*prepared on the driver")
@pytest.mark.parametrize("link", ["b.parquet", "late/b.parquet", "2026"])
def test_a_broken_link_is_named(reader, store, tmp_path, link):
    table = files(tmp_path / "t", "a.parquet", "late/a.parquet")
    for name in (link, ".#a.parquet", "_old"):
        (table / name).symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match=f'links to nothing: "{link}"\\.'):
        prepared_rows(reader, store, table)


@pytest.mark.parametrize("given", ["t", "t/out", "t/out/k=1"])
def test_a_streams_output_is_the_files_that_it_committed(numpy_backend, store, tmp_path, given):
    table = files(tmp_path / "t/out", "k=1/a.parquet", "k=1/failed.parquet")
    record = json.dumps({"path": f"file://{table}/k=1/a.parquet", "action": "add"})
    store.write(f"{table}/_spark_metadata/0", f"v1\n{record}".encode())
    assert sorted(prepared_rows(numpy_backend, store, tmp_path / given)["n"].to_pylist()) == [0, 1]


@pytest.mark.parametrize(
    ("mark", "given", "message"),
    [
        ("metadata/v1.metadata.json", "", "an Iceberg table.*pass that DataFrame"),
        ("metadata/v1.metadata.json", "data/k=1", "an Iceberg table"),
        (".hoodie/hoodie.properties", "", 'a Hudi table.*format\\("hudi"\\)'),
        ("data/_delta_log/0.json", "data/k=1", "a part of the Delta table"),
        ("data/_delta_log/0.json", "", "holds a Delta table. Pass that table's own path"),
    ],
)
def test_a_folder_whose_log_decides_its_rows_is_refused(
    numpy_backend, store, tmp_path, mark, given, message
):
    table = files(tmp_path / "t", "data/k=1/a.parquet", mark)
    with pytest.raises(DataError, match=message):
        prepared_rows(numpy_backend, store, table / given)


def test_sparks_timestamps_may_lie_far_ahead(reader, store, tmp_path):
    times = [datetime(2026, 1, 1), datetime(9999, 12, 31)]
    put(tmp_path / "t/0.parquet", {"until": times}, use_deprecated_int96_timestamps=True)
    reader.prepare_data(store, tmp_path / "t", 0.5)
    found = []
    for folder in (store.train_path, store.val_path):
        with closing(open_rows(store, folder, ColumnRequest(("until",), False))) as rows:
            found += pa.concat_tables(rows.tables())["until"].to_pylist()
    assert sorted(time.replace(tzinfo=None) for time in found) == times


BIG = 2**60 + 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (pa.array(["a"]).dictionary_encode(), ["b"], ["a", "b"]),
        (pa.array(["a"], pa.string_view()), ["b"], ["a", "b"]),
        (pa.array([7]).dictionary_encode(), [0.5], [7, 0.5]),
        ([BIG], [2.0], [BIG, 2]),
        ([[BIG]], [[2.0]], [[BIG], [2]]),
        ([True], [2], [1, 2]),
        (pa.nulls(1, pa.float64()), ["a"], [None, "a"]),
        ([[1]], pa.nulls(1, pa.float64()), [[1], None]),
        ([date(2026, 1, 2)], [datetime(2026, 1, 2, 3)], [datetime(2026, 1, 2, h) for h in (0, 3)]),
    ],
)
def test_types_that_have_drifted_are_joined(numpy_backend, store, tmp_path, one, other, expected):
    put(tmp_path / "t/0.parquet", {"n": [0], "x": one})
    put(tmp_path / "t/1.parquet", {"n": [1], "x": other})
    rows = prepared_rows(numpy_backend, store, tmp_path / "t", "x")
    assert rows.sort_by("n")["x"].to_pylist() == expected


@pytest.mark.parametrize(("one", "other"), [(BIG, 0.5), (1, "one")])
def test_values_that_share_no_type_are_left_out_or_are_refused_if_named(
    numpy_backend, store, tmp_path, one, other
):
    for n, value in enumerate((one, other)):
        put(tmp_path / f"t/{n}.parquet", {"n": [n], "x": [value]})
    with pytest.raises(DataError, match='files disagree on column "x"'):
        prepared_rows(numpy_backend, store, tmp_path / "t", "x")
    with pytest.warns(UserWarning, match="is left out"):
        assert prepared_rows(numpy_backend, store, tmp_path / "t").column_names == ["n"]


def test_a_used_column_of_numbers_and_text_is_refused(numpy_backend, store, tmp_path):
    for n, value in enumerate((1, "one")):
        put(tmp_path / f"t/{n}.parquet", {"x": [value]})
    with pytest.raises(DataError, match='column "x", whose types are "int64", "string"'):
        prepared_rows(numpy_backend, store, tmp_path / "t", "x")


def test_a_clusters_partitions_may_drift_too(numpy_backend, store):
    frame = dask_frame(pd.DataFrame({"n": [0, 1], "x": pd.Series([BIG, 2.0], dtype=object)}), 2)
    assert prepared_rows(numpy_backend, store, frame, "x").sort_by("n")["x"].to_pylist() == [BIG, 2]


TABLE = pa.table(make_table(60).assign(word="a"))
STREAMS = {
    "polars": lambda: pl.DataFrame(TABLE),
    "lazy": lambda: pl.DataFrame(TABLE).lazy(),
    "duckdb": lambda: duckdb.from_arrow(TABLE),
    "reader": lambda: TABLE.to_reader(7),
    "batch": lambda: TABLE.to_batches()[0],
}


@pytest.fixture(scope="module")
def result(numpy_backend, tmp_path_factory):
    return search(numpy_backend, tmp_path_factory.mktemp("store"), linear, data=TABLE, epochs=1)


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_is_the_same_table(numpy_backend, store, result, kind):
    make = STREAMS[kind]
    assert (
        search(numpy_backend, store, linear, data=make(), epochs=1).best_score == result.best_score
    )
    assert result.evaluate(make()).equals(result.evaluate(TABLE))
    scored = result.transform(make())
    assert type(scored) is {"polars": pl.DataFrame, "lazy": pl.LazyFrame}.get(kind, pa.Table)
    rows = pa.table(scored.collect() if kind == "lazy" else scored)
    assert rows.to_pydict() == result.transform(TABLE).to_pydict()


@pytest.mark.parametrize(
    ("values", "texts"), [((BIG, 0.5), [str(BIG), "0.5"]), ((["a"], "b"), ['["a"]', "b"])]
)
def test_transform_keeps_a_column_that_has_drifted_as_text(result, tmp_path, values, texts):
    for n, value in enumerate(values):
        put(tmp_path / f"{n}.parquet", TABLE[:1].append_column("x", [[value]]))
    assert result.transform(tmp_path)["x"].to_pylist() == texts


def test_a_lazy_result_can_be_queried(result):
    scored = result.transform(pl.DataFrame(TABLE).lazy())
    ones = scored.filter(pl.col("label__class") == 1).select(pl.len()).collect().item()
    assert ones == sum(result.transform(TABLE)["label__class"].to_pylist())
    with pytest.raises(DataError, match='no column "features"'):
        result.transform(pl.LazyFrame({"x": [1]}))


def test_a_stream_that_fails_or_is_spent_says_so(numpy_backend, store):
    reader = TABLE.to_reader()
    prepared_rows(numpy_backend, store, reader)
    with pytest.raises(DataError, match="can be read only once"):
        prepared_rows(numpy_backend, store, reader)
    with pytest.raises(DataError, match=r"Reading the table failed: .*conversion"):
        prepared_rows(numpy_backend, store, pl.LazyFrame({"x": ["a"]}).cast(int))


def test_the_types_of_polars(numpy_backend, store):
    columns = {
        "n": pl.Series([0, 1], dtype=pl.Int128),
        "category": pl.Series(["a", None], dtype=pl.Categorical),
        "enum": pl.Series(["a", "b"], dtype=pl.Enum(["b", "a"])),
        "tags": pl.Series([["a"], ["b", "a"]], dtype=pl.List(pl.Categorical)),
        "words": pl.Series([["a"], []]),
        "bytes": pl.Series([b"a", b"b"]),
        "array": pl.Series(np.ones((2, 2, 3))),
        "decimal": pl.Series([Decimal("1.5"), None]),
        "struct": pl.Series([{"a": "x"}, {"a": "y"}]),
        "null": pl.Series([None, None]),
    }
    frame = pl.DataFrame(columns | {"object": pl.Series([object()] * 2, dtype=pl.Object)})
    rows = prepared_rows(numpy_backend, store, frame, *columns)
    assert rows.sort_by("n").to_pylist() == frame.drop("object").to_dicts()


def test_the_types_of_duckdb(numpy_backend, store):
    query = """select n, sum(n) total, 'a'::enum('a', 'b') kind, [n, 1]::float[2] pair, uuid() id,
        interval 1 day span, map([1], ['a']) lookup, union_value(a := 1) either
        from range(2) t(n) group by n"""
    rows = prepared_rows(numpy_backend, store, duckdb.sql(query), "total", "kind", "pair")
    last = rows.sort_by("n").select(["total", "kind", "pair"]).to_pylist()[-1]
    assert last == {"total": 1, "kind": "a", "pair": [1, 1]}


def test_bins_and_sparse_dummies_are_columns_like_any(numpy_backend, store, monkeypatch):
    monkeypatch.setattr(streams, "_SPARSE_CELLS_AT_ONCE", 50)
    table = make_table(60).assign(bin=pd.cut(np.arange(60), [-1, 29, 59]))
    table["month"] = pd.Categorical(pd.period_range("2026-01", periods=60, freq="M"))
    names, table["half"] = ["a", "b", "c"], 0.5
    options = {"feature_columns": [*names, "half"], "validation": Holdout(0.2, stratify="bin")}
    dense, sparse = (
        table.join(pd.get_dummies(names * 20, sparse=sparse)) for sparse in (False, True)
    )
    one, other = (search(numpy_backend, store, linear, data=t, **options) for t in (dense, sparse))
    assert one.best_score == other.best_score
    assert other.transform(sparse)["label__output"].equals(one.transform(dense)["label__output"])
    assert set(prepared_rows(numpy_backend, store, table)["bin"].to_pylist()) == {
        "(-1, 29]",
        "(29, 59]",
    }


def picture(kind="PNG"):
    Image.new("RGB", (4, 3)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_images_are_a_table_of_their_files(numpy_backend, store, tmp_path):
    taken = {
        "cat/1.png": picture(),
        "cat/old/_2.JPG": picture("JPEG"),
        "_none/1.bmp": picture("BMP"),
        "train/scan": picture(),
    }
    strays = ["cat/Thumbs.db", "cat/._1.png", ".ipynb_checkpoints/1.png", "__MACOSX/cat/1.png"]
    for name, content in (taken | dict.fromkeys([*strays, "cat/a.txt", "README"], b"?")).items():
        store.write(f"{tmp_path}/pets/{name}", content)
    with pytest.warns(UserWarning, match=r'leaves out 2 files.*a\.txt", ".*README"\.'):
        rows = prepared_rows(numpy_backend, store, Images(tmp_path / "pets"))
    assert rows.sort_by("path").to_pylist() == [
        {"image": taken[name], "label": name.partition("/")[0], "path": f"{tmp_path}/pets/{name}"}
        for name in sorted(taken)
    ]
    with pytest.raises(DataError, match=r"holds images. Pass it as Images\(path\)"):
        prepared_rows(numpy_backend, store, tmp_path / "pets")


def test_a_broken_link_among_images_is_named(numpy_backend, store, tmp_path):
    store.write(f"{tmp_path}/pets/cat/1.png", picture())
    (tmp_path / "pets/cat/2.png").symlink_to("1.png")
    for name in ("cat/_3.png", "cat/.4.png", "dog"):
        (tmp_path / "pets" / name).symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match=r'links to nothing: "cat/_3.png", "dog"\.'):
        prepared_rows(numpy_backend, store, Images(tmp_path / "pets"))


def test_splits_are_not_taken_for_classes(numpy_backend, store, tmp_path):
    for name in ("train/cat/1.png", "Test/cat/1.png"):
        store.write(f"{tmp_path}/pets/{name}", picture())
    with pytest.raises(DataError, match="splits and not classes"):
        prepared_rows(numpy_backend, store, Images(tmp_path / "pets"))


def test_images_in_no_folder_have_no_label(numpy_backend, store, tmp_path):
    for name in ("a.png", "b.png"):
        store.write(f"{tmp_path}/new/{name}", picture())
    assert prepared_rows(numpy_backend, store, Images(tmp_path / "new"))["label"].null_count == 2


@pytest.mark.parametrize(
    ("content", "cause"), [(b"<html>", "format is unknown"), (b"", "is empty")]
)
def test_a_file_that_is_no_image_is_named(numpy_backend, store, tmp_path, content, cause):
    store.write(f"{tmp_path}/pets/cat/1.jpg", content)
    with pytest.raises(DataError, match=rf"cat/1\.jpg cannot be read as an image .*{cause}"):
        prepared_rows(numpy_backend, store, Images(tmp_path / "pets"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.png", "fox/1.heic"], r"fox/1\.heic cannot be read as an image"),
        (["train/cat/1.png", "test/cat/1.png", "models/a.txt"], "splits and not classes"),
        (["seg_train/cat/1.png", "samples/1.png"], "splits and not classes"),
        (["train/1.png", "val/1.png", "extra/1.png"], "splits and not classes"),
    ],
)
def test_images_are_refused_rather_than_left_out_or_mislabelled(
    numpy_backend, store, tmp_path, names, message
):
    for name in names:
        store.write(f"{tmp_path}/pets/{name}", picture() if name.endswith("png") else b"?")
    with pytest.raises(DataError, match=message):
        prepared_rows(numpy_backend, store, Images(tmp_path / "pets"))


@pytest.mark.parametrize("name", ["{}.csv", "{}-00000-of-00001.parquet", "{}/part-0.parquet"])
def test_a_folder_with_training_and_test_files_is_not_one_table(store, tmp_path, name):
    for split in ("train", "test"):
        store.write(f"{tmp_path}/both/{name.format(split)}", b"x\n1\n")
    with pytest.raises(DataError, match="which are splits"):
        open_rows(store, tmp_path / "both", ColumnRequest((), True))
