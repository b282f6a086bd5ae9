"""Preparing a Dask DataFrame, beyond what the contract asks of every engine."""

import datetime
import decimal
import os
from contextlib import closing
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from cerebro.backend import DaskBackend, LocalBackend
from cerebro.backend.base import get_engine
from cerebro.backend.dask import source as dask_source
from cerebro.data.prepare.prepared import PreparedData
from cerebro.data.sources.source import ColumnRequest, PrepareOptions
from cerebro.errors import DataError
from cerebro.storage import LocalStore
from cerebro.storage.store import opened
from tests.backend.dask_clusters import dask_frame, is_idle, local_cluster
from tests.faults import wait_until
from tests.models import make_table
from tests.tables import partitions

EVERYTHING = ColumnRequest((), True)


def varied(rows=60):
    n = np.arange(rows)
    return pd.DataFrame(
        {
            "n": n,
            "image": [np.full((2, 3), i, "uint8") for i in n],
            "ragged": [[0.5] * (i % 4) for i in n],
            "late": pd.Series([None] * (rows // 2) + ["é"] * (rows // 2), dtype=object),
            "kind": pd.Categorical(np.where(n % 2, "odd", "even")),
            "when": pd.to_datetime(n, unit="D", utc=True),
            "day": [datetime.date(2000, 1, 1 + i % 9) for i in n],
            "price": [decimal.Decimal(f"{i % 9}.5") for i in n],
            "record": [{"a": int(i), "b": b"x"} for i in n],
            "mixed": pd.Series([1] * (rows // 2) + ["one"] * (rows // 2), dtype=object),
            "flag": n % 5 == 0,
        }
    )


def stored(store):
    return [pd.concat(partitions(folder)) for folder in (store.train_path, store.val_path)]


def digest(store, frame):
    with closing(get_engine(LocalBackend(1)).source(store, frame, EVERYTHING)) as source:
        return source.digests.whole


@pytest.mark.parametrize("validation", [0.25, "flag"])
def test_the_split_ignores_the_partitions_and_where_dask_runs(tmp_path, monkeypatch, validation):
    table, stores = varied(), [opened(LocalStore(tmp_path / name)) for name in "ab"]
    with local_cluster(processes=False) as client:
        DaskBackend(client).prepare_data(stores[0], dask_frame(table, 1), validation)
        assert wait_until(lambda: is_idle(client), 30)
    monkeypatch.setattr(dask_source, "RANGE_ROWS", 7)
    monkeypatch.setattr(dask_source, "BUCKET_BYTES", 1)
    monkeypatch.setattr(dask_source, "_PARCEL_BYTES", 1)
    padded = dask_frame(pd.concat([table.assign(n=-1), table[::-1]], ignore_index=True), 8)
    LocalBackend(2).prepare_data(stores[1], padded[padded["n"] >= 0], validation, None, 0.001)

    for one, other in zip(*map(stored, stores), strict=True):
        assert one["n"].tolist() == other["n"].tolist()
        assert list(one) == list(other) == [name for name in table if name != "mixed"]
    rows = pd.concat(stored(stores[1])).sort_values("n")
    assert rows["n"].tolist() == list(range(60))
    assert [np.stack(cell).tolist() for cell in rows["image"]] == [[[n] * 3] * 2 for n in range(60)]
    assert rows["late"].isna().tolist() == table["late"].isna().tolist()
    assert validation != "flag" or stored(stores[1])[1]["flag"].all()
    assert not [path for path in Path(stores[0].train_path).iterdir() if path.is_dir()]


def test_the_digest_follows_the_values_and_nothing_else(store):
    table = varied().drop(columns="mixed")
    same = digest(store, dask_frame(table, 1))
    assert digest(store, dask_frame(table[::-1].reset_index(drop=True), 4)) == same
    changed = [table.rename(columns={"n": "m"}), table.assign(n=table["n"].to_numpy()[::-1])]
    for name in table:
        changed.append(table.assign(**{name: table[name].iloc[[59, *range(1, 60)]].array}))
    digests = [digest(store, dask_frame(each, 1)) for each in changed]
    assert len({same, *digests}) == 1 + len(changed)


def test_the_digest_is_the_same_in_every_run(store):
    table = pd.DataFrame({"n": [1, 2], "x": [[0.5], []], "text": ["a", None]})
    assert digest(store, dask_frame(table)) == "159c14dd2faa6a66"


def test_columns_that_the_search_does_not_name_leave_the_split_alone(tmp_path):
    table, orders = varied(), []
    for name, columns in (("a", ["n"]), ("b", ["ragged", "n"])):
        store = opened(LocalStore(tmp_path / name))
        source = get_engine(LocalBackend(1)).source(
            store, dask_frame(table[columns]), ColumnRequest((), True, ("n",))
        )
        with closing(source):
            PreparedData(store, store.train_path, store.val_path).write(
                source, PrepareOptions(0.2, 0, 2)
            )
        orders.append(stored(store)[0]["n"].tolist())
    assert orders[0] == orders[1]


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_frame_is_computed_once_and_where_dask_would(dask_client, tmp_path, on_cluster):
    def part(number):
        with (tmp_path / f"made-{number}").open("a") as mark:
            mark.write(f"{os.getpid()}\n")
        return pd.DataFrame({"n": np.random.default_rng().permutation(10) + 10 * number})

    store = opened(LocalStore(tmp_path / "store", temp_dir=tmp_path / "temp"))
    frame = dd.from_map(part, range(3), meta={"n": "int64"})
    with dask.config.set(scheduler=dask_client if on_cluster else "threads"):
        LocalBackend(2).prepare_data(store, frame, 0.2)

    assert sorted(pd.concat(stored(store))["n"]) == list(range(30))
    makers = [int(pid) for mark in tmp_path.glob("made-*") for pid in mark.read_text().split()]
    assert [pid != os.getpid() for pid in makers] == [on_cluster] * 3
    assert not list((tmp_path / "temp").iterdir())


@pytest.mark.slow
def test_the_users_persisted_frame_survives(dask_client, store):
    frame = dask_client.persist(dask_frame(pd.DataFrame({"n": range(9)})))
    get_engine(DaskBackend(dask_client)).source(store, frame, EVERYTHING).close()
    DaskBackend(dask_client).prepare_data(store, frame, 0.3)
    assert dask_client.compute(frame["n"].sum()).result() == 36


def test_bad_frames_are_refused_with_the_fix(store):
    backend = LocalBackend(2)
    with pytest.raises(DataError, match=r'"features" holds text such as .*convert-string": False'):
        backend.prepare_data(store, dd.from_pandas(make_table(9), npartitions=2), 0.25)
    with pytest.raises(DataError, match='partitions disagree on column "mixed"'):
        backend.prepare_data(store, dask_frame(varied(), 2), "mixed")
    with pytest.raises(DataError, match=r"must be a DataFrame of Spark, Dask.*got Series"):
        backend.prepare_data(store, dask_frame(varied())["n"], 0.25)
