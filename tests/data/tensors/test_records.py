"""Records come out of a prepared table as they went in."""

from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cerebro.backend import LocalBackend
from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.data.sources.in_process import open_source
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.tensors.records import as_records, read_record
from cerebro.errors import DataError
from tests.backend.dask_clusters import dask_frame
from tests.tables import open_layout, rows_of, view_of

pytestmark = pytest.mark.skipif(not hasattr(pa, "json_"), reason="it needs pyarrow 19")

USER = {"role": "user", "content": "né\0"}
RECORDS = {
    "alike": [[USER], [USER, USER], [], [USER]],
    "other keys": [[USER], [USER], [USER], [USER, {"role": "tool", "calls": [{"id": 2**70}]}]],
    "other order": [{"a": 1, "b": 2}, {"b": 2, "a": 1}] * 2,
    "other types": [{"a": 1}, {"a": 1.5}, {"a": "1"}, {"a": None}],
    "integers among floats": [{"a": [1]}, {"a": [1.5]}] * 2,
    "no keys": [{}] * 4,
    "numbers as keys": [{1: "a"}] * 4,
    "nan": [{"a": float("nan")}] * 4,
    "no JSON": [{"a": b"\xff", "b": date(2024, 1, 2), "c": Decimal("1.10"), "d": timedelta(3)}] * 4,
    "no JSON, uneven": [{"a": b"\xff"}, {"b": datetime(2024, 1, 2, tzinfo=UTC)}] * 2,
}


def prepare(store, data, **needs):
    LocalBackend(1).prepare_data(store, data, 0.25)
    return open_layout(store, **needs)


def read_back(store, layout):
    """The values of the column "c", in the order of the column "n"."""
    loader, view = DataLoader(store, layout, ReadOptions()), view_of(layout, "n", "c")
    pairs = [zip(*rows_of(loader, view, split=split), strict=True) for split in ("train", "val")]
    return [read_record(text) for _, text in sorted([*pairs[0], *pairs[1]])]


@pytest.mark.parametrize("name", RECORDS)
def test_pandas_records_keep_their_keys_order_and_types(store, name):
    layout = prepare(store, pd.DataFrame({"n": range(4), "c": RECORDS[name]}))
    assert repr(read_back(store, layout)) == repr(RECORDS[name])


def test_arrays_within_records_become_lists(store):
    cells = [np.array([{"box": np.eye(2), "n": np.int8(n)}]) for n in range(4)]
    layout = prepare(store, pd.DataFrame({"n": range(4), "c": cells}))
    assert read_back(store, layout) == [[{"box": [[1, 0], [0, 1]], "n": n}] for n in range(4)]


def test_a_map_is_a_dict_and_a_filled_gap_is_none(store):
    column = pa.array([[("a", 1)], None, [], [("b", 2)]], pa.map_(pa.string(), pa.int8()))
    table = pa.table({"n": range(4), "c": column})
    with pytest.raises(DataError, match='"c" has a null'):
        read_back(store, prepare(store, table))
    assert read_back(store, open_layout(store, missing=0)) == [{"a": 1}, None, {}, {"b": 2}]


@pytest.mark.parametrize("values", [[[1], [2, 3], None, []], ["a", "b", "a", None], [2**60] * 4])
def test_any_column_can_be_read_as_records(store, values):
    layout = as_records(prepare(store, pa.table({"n": range(4), "c": values})))
    assert read_back(store, layout) == values


@pytest.mark.slow
def test_dasks_partitions_may_differ_in_how_even_their_records_are(store):
    frame = dask_frame(pd.DataFrame({"n": range(4), "c": RECORDS["other keys"]}), 2)
    assert read_back(store, prepare(store, frame)) == RECORDS["other keys"]


@pytest.mark.slow
def test_sparks_structs_and_maps_are_read_and_count_in_its_digest(store, spark):
    from cerebro.backend.spark.source import SparkSource

    def frame(value):
        rows = [(n, [("user", {"k": value})]) for n in range(4)]
        return spark.createDataFrame(rows, "n int, c array<struct<r: string, m: map<string, int>>>")

    assert read_back(store, prepare(store, frame(1))) == [[{"r": "user", "m": {"k": 1}}]] * 4
    request = ColumnRequest(("c",), True)
    assert len({SparkSource(store, frame(n), request).digests.own for n in (1, 2)}) == 2


def test_a_change_deep_in_a_record_changes_the_digest(store):
    def digest(cells):
        table = pd.DataFrame({"c": cells})
        with closing(open_source(store, table, ColumnRequest(("c",), True))) as source:
            return source.digests

    changed = [[[USER], [USER | {"content": "b"}]], [[USER, USER], []], [[USER], [{"a": 1}]]]
    digests = [digest(cells) for cells in [[[USER]] * 2, *changed, [[USER], [{"a": 2}]]]]
    assert len({each.own for each in digests}) == len({each.whole for each in digests}) == 5


def test_a_layout_holds_no_prose_and_no_value_of_a_record(store):
    columns = {
        "sentences": [f"This is sentence number {n}." for n in range(1000)],
        "passages": ["long " * 100] * 1000,
        "names": ["very good", "very bad"] * 500,
        "records": [{"secret": ["word", "other"], "n": 7}] * 1000,
    }
    found = prepare(store, pa.table(columns)).columns
    assert (found["passages"].classes, found["names"].classes) == (None, ("very bad", "very good"))
    assert found["records"].outline == '{"secret":[""],"n":0}'
    assert (found["sentences"].classes, found["sentences"].free_text) == (None, True)
