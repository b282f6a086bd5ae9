"""A `datasets.Dataset` that a builder names, or that has a transform."""

import shutil

import datasets
import pytest
import torch

from cerebro.errors import DataError
from cerebro.usercode import arrow_datasets
from cerebro.usercode.digest import Digest
from cerebro.usercode.shipping import pack, unpack
from tests.torch.items.test_datasets import X, Y, grid

ROWS = {"ids": [[1, 2], [], None, [3]] * 5, "chat": [[{"role": "user", "text": "é"}]] * 20}


def test_its_digest_is_of_its_rows_wherever_they_lie(tmp_path):
    held = datasets.Dataset.from_dict(ROWS)
    held.save_to_disk(tmp_path, num_shards=3)
    mapped = datasets.load_from_disk(tmp_path)
    assert Digest(held).text == Digest(mapped).text
    assert Digest(held.select([1, 0])).text == Digest(mapped.select([5, 4])).text
    changed = held.map(lambda row: {"ids": row["ids"] and row["ids"][::-1]})
    others = [held, changed, held.shuffle(seed=0), held.with_format("torch")]
    others += [held.with_transform(lambda rows: rows), held.with_transform(lambda rows: {})]
    assert len({Digest(each).text for each in others}) == len(others)


def test_it_reaches_a_machine_that_lacks_its_files(tmp_path):
    datasets.Dataset.from_dict(ROWS).save_to_disk(tmp_path / "cache")
    mapped = datasets.load_from_disk(tmp_path / "cache").shuffle(seed=0).remove_columns("chat")
    packed, rows = pack(mapped), mapped.to_list()
    assert unpack(packed).cache_files == mapped.cache_files
    shutil.rmtree(tmp_path / "cache")
    one, other = unpack(packed), unpack(packed)
    assert one.to_list() == rows
    assert one.data is other.data


def test_the_rows_that_are_shipped_are_bounded_over_all_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_datasets, "_MOST_SHIPPED_BYTES", 30_000)
    datasets.Dataset.from_dict({"n": range(20_000)}).save_to_disk(tmp_path / "cache", num_shards=8)
    packed = pack(datasets.load_from_disk(tmp_path / "cache"))
    assert len(packed) < 40_000
    assert unpack(packed)[-1] == {"n": 19_999}
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(DataError, match="HF_DATASETS_CACHE"):
        unpack(packed)


def test_one_with_a_transform_is_read_lazily(backend, store):
    def look_up(rows):
        return {"features": list(X[rows["n"]]), "label": list(Y[rows["n"]])}

    data = datasets.Dataset.from_dict({"n": range(len(X))}).with_transform(look_up)
    result = grid(backend, store).fit(data)
    found = torch.tensor(result.transform(data)["label__output"].to_pylist())
    torch.testing.assert_close(found, result.torch()(X))
