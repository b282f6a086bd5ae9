"""A `datasets.Dataset` is the table of the rows that it shows."""

from contextlib import closing

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import Array2D, ClassLabel, Dataset, Features, Json, List, Value
from PIL import Image
from torch import nn

from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.tensors.records import list_values
from cerebro.errors import DataError
from tests.models import search
from tests.torch.plain import make_estimator

FEATURES = Features(
    n=Value("int64"),
    features=Array2D((2, 2), "float32"),
    ids=List(Value("int32")),
    messages=List(Json()),
    label=ClassLabel(names=["yes", "no"]),
)


def make_row(n):
    nested = {"features": [[n, 0], [0, 1]], "ids": [n] * (n % 3), "messages": [{f"k{n % 2}": n}]}
    return {"n": n, **nested, "label": n % 2}


@pytest.fixture(scope="module")
def dataset():
    return Dataset.from_list([make_row(n) for n in range(40)], features=FEATURES)


def read(store, data):
    with closing(open_rows(store, data, ColumnRequest((), True))) as rows:
        table = pa.concat_tables(rows.tables())
    assert "datasets" not in str(table.schema.remove_metadata())
    return {name: list_values(table[name]) for name in table.column_names}


VIEWS = {
    "whole": lambda data: data,
    "selected": lambda data: data.select([7, 3, 3]),
    "filtered": lambda data: data.shuffle(seed=1).filter(lambda row: row["n"] % 3),
    "split": lambda data: data.train_test_split(0.25, seed=0)["test"],
    "columns": lambda data: data.with_format(None, columns=["n", "label"]),
    "all columns": lambda data: data.with_format(None, columns=["n"], output_all_columns=True),
}


@pytest.mark.parametrize("view", VIEWS)
def test_its_rows_are_those_that_indexing_gives_also_once_saved(store, dataset, tmp_path, view):
    data = VIEWS[view](dataset)
    data.save_to_disk(tmp_path / "saved")
    assert read(store, data) == read(store, tmp_path / "saved") == data[:]


def test_a_stream_is_read_with_or_without_features(store, dataset):
    assert read(store, dataset.to_iterable_dataset(2)) == dataset[:]
    doubled = dataset.select_columns("n").to_iterable_dataset().map(lambda r: {"m": 2 * r["n"]})
    assert read(store, doubled)["m"] == list(range(0, 80, 2))


def test_a_class_of_minus_one_is_no_label(store):
    data = Dataset.from_dict({"label": [1, -1], "n": [1, -1]}).cast_column("label", ClassLabel(2))
    assert read(store, data) == {"label": [1, None], "n": [1, -1]}


def test_images_that_are_only_paths_are_read(store, tmp_path):
    Image.new("L", (2, 2)).save(path := tmp_path / "a.png")
    data = Dataset.from_dict({"image": [str(path)] * 2}).cast_column("image", datasets.Image())
    assert [each["bytes"] for each in read(store, data)["image"]] == [path.read_bytes()] * 2
    path.unlink()
    with pytest.raises(DataError, match=r'A file in "image" cannot be read.*a\.png'):
        read(store, data)


def test_several_splits_are_refused_by_name(store, dataset, tmp_path):
    splits = dataset.train_test_split(0.25, seed=0)
    splits.save_to_disk(tmp_path / "saved")
    for data in (splits, tmp_path / "saved"):
        with pytest.raises(DataError, match=r'DatasetDict, with the splits .*"train"'):
            read(store, data)


def build(params):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    return make_estimator(model, params, loss=nn.CrossEntropyLoss())


def test_it_is_searched_evaluated_and_given_back_with_predictions(backend, store, dataset):
    splits = dataset.with_format("torch").train_test_split(0.25, seed=0)
    result = search(backend, store, build, epochs=1, data=splits["train"], validation=0.2)
    held_out = splits["train"].select(range(24, 30))
    assert result.evaluate(held_out)["value"][0] == pytest.approx(result.best_score)

    scored = result.transform(splits["test"])
    with pytest.raises(DataError, match="already has"):
        result.transform(scored)
    assert scored.column_names == [*FEATURES, "label__output", "label__class"]
    assert (scored.features["label"], scored.format["type"]) == (FEATURES["label"], "torch")
    rows = scored.select_columns(["features", "label__output"])[:]
    expected = result.torch()(rows["features"]).detach()
    np.testing.assert_allclose(rows["label__output"], expected, rtol=1e-5)
    assert len(result.transform(dataset.select([]))) == 0
