import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro.backend import LocalBackend
from cerebro.data.prepare.shuffling import shuffle_positions
from cerebro.data.sources import arrow, tables
from cerebro.data.sources.in_process import open_source
from cerebro.data.sources.source import ColumnRequest
from cerebro.storage import LocalStore
from cerebro.storage.store import opened
from tests.tables import partitions, put


@given(st.integers(1, 3000), st.integers(0, 2**31))
def test_places_are_a_permutation(count, seed):
    assert sorted(shuffle_positions(np.arange(count), count, seed)) == list(range(count))


def test_every_row_is_as_likely_to_land_in_every_place():
    places = np.array([shuffle_positions(np.arange(5), 5, seed) for seed in range(1000)])
    assert all(160 < count < 240 for row in places.T for count in np.bincount(row))


@pytest.mark.parametrize("validation", [0.3, "flag"])
def test_a_table_of_many_buckets_is_shuffled_as_one_of_a_single_bucket(
    tmp_path, monkeypatch, validation
):
    def prepared(name):
        store = opened(LocalStore(tmp_path / name))
        LocalBackend(3).prepare_data(store, table, validation, parquet_row_group_size_mb=0.01)
        return [p["n"].tolist() for f in (store.train_path, store.val_path) for p in partitions(f)]

    table = pa.table({"n": range(40_000), "flag": np.arange(40_000) % 9 == 0})
    whole = prepared("whole")
    monkeypatch.setattr(arrow, "BUCKET_BYTES", 1)
    monkeypatch.setattr(tables, "BLOCK_BYTES", 10_000)
    assert prepared("buckets") == whole
    assert sorted(np.concatenate(whole)) == list(range(40_000))
    assert abs(np.corrcoef(whole[0], range(len(whole[0])))[0, 1]) < 0.05


def test_files_of_differing_schemas_are_joined(store, tmp_path):
    put(tmp_path / "t/g=a/0.parquet", {"x": [1, 2]})
    put(tmp_path / "t/g=b/0.parquet", {"y": [7], "x": [0.5]})
    LocalBackend(1).prepare_data(store, tmp_path / "t", 0.3)
    rows = pd.concat(partitions(store.train_path) + partitions(store.val_path)).fillna(0)
    assert sorted(rows[["x", "y", "g"]].to_numpy().tolist()) == [
        [0.5, 7, "b"],
        [1, 0, "a"],
        [2, 0, "a"],
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([[1], [2, 3]], [[1, 2], [3]]),
        (["a", "bc"], ["ab", "c"]),
        ([0, 1], [None, 1]),
        (pa.array([0, 1], pa.date32()), pa.array([0, 2], pa.date32())),
        ([{"k": 1}, {"k": 1}], [{"k": 1}, {"k": 2}]),
    ],
)
def test_the_digest_follows_the_rows_and_not_their_buffers(store, one, other):
    def digest(column):
        return open_source(store, pa.table({"c": column}), ColumnRequest((), True)).digests.whole

    one = pa.array(one)
    assert digest(one) == digest(pa.chunked_array([one, one]).slice(2)) != digest(other)
