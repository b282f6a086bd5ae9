"""Dates and times become days, whatever their unit or zone."""

import datetime as dt
from contextlib import nullcontext

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro.data.summary import Summary
from cerebro.data.tensors.decoding import decode
from cerebro.data.tensors.view import View
from cerebro.data.tensors.wiring import Port, wire_input
from cerebro.errors import DataError
from cerebro.training.binding import Binding
from cerebro.training.estimator import BaseEstimator
from tests.tables import layout_of, open_layout, put, put_both, view_of


@given(st.integers(-(2**33), 2**33), st.sampled_from([None, "UTC", "Asia/Kolkata", "-08:00"]))
def test_a_moment_is_the_same_number_in_any_unit_and_zone(seconds, zone):
    moment = pa.array([seconds], pa.timestamp("s"))
    units = (moment.cast(pa.timestamp(unit, zone)) for unit in ("s", "ms", "us", "ns"))
    (days,) = {decode("c", each).leaves[0] for each in units}
    assert days == pytest.approx(seconds / 86_400, rel=1e-12, abs=1e-12)


@pytest.mark.parametrize(
    ("value", "kind", "days"),
    [
        (dt.date(1969, 12, 30), pa.date32(), -2),
        (dt.date(2024, 1, 1), pa.date64(), 19_723),
        (dt.datetime(2024, 1, 1, 18), pa.timestamp("ns"), 19_723.75),
        (dt.timedelta(hours=-36), pa.duration("ms"), -1.5),
        (dt.time(6), pa.time32("s"), 0.25),
        (dt.time(18), pa.time64("us"), 0.75),
    ],
)
def test_each_kind_of_time_is_days_and_a_null_is_missing(value, kind, days):
    cells = decode("c", pa.array([[value], [value], [None]], pa.list_(kind))[1:])
    assert (cells.dense((1,), 7).tolist(), cells.missing.tolist()) == ([[days], [7]], [False, True])


def test_times_and_plain_numbers_never_stand_in_for_each_other(store):
    dates = pa.array([1, 2], pa.date32())
    put_both(store, {"day": dates, "n": [1, 2]})
    view = view_of(open_layout(store), "day", "n")
    for table, message in [
        ({"day": [1, 2], "n": [1, 2]}, "holds int64, but .* trained on dates or timestamps"),
        ({"day": dates, "n": dates}, "holds dates or timestamps, but .* trained on int64"),
    ]:
        with pytest.raises(DataError, match=message):
            view.convert(pa.table(table), [])
    put(f"{store.val_path}/0.parquet", {"day": [1.0], "n": [1]})
    assert "is instant with 0 axes in some files" in open_layout(store).unusable["day"]


@pytest.mark.parametrize(
    ("values", "is_refused"),
    [
        (pa.array(range(1_700_000_000, 1_700_000_060), pa.timestamp("s")), True),
        (pa.array(range(1_700_000_000, 1_700_086_400, 3600), pa.timestamp("s")), False),
        (pa.array(range(1_700_000_000, 1_700_600_000, 60), pa.timestamp("s")), False),
        (pa.array([20_000_000.0 + n for n in range(900)]), True),
        (pa.array([1e6 + n / 8 for n in range(9)], pa.float32()), False),
    ],
)
def test_values_are_refused_if_float32_merges_a_narrow_range_of_them(store, values, is_refused):
    put_both(store, {"at": values})
    columns, port = open_layout(store).columns, Port("in", (1,), "float32")
    with pytest.raises(DataError, match=r'standardize=\["at"\]') if is_refused else nullcontext():
        assert wire_input(("at",), port, columns, True).dtype == "float32"
    assert wire_input(("at",), port, columns, False).dtype == f"float{64 if is_refused else 32}"


@pytest.mark.parametrize(
    ("trained", "given", "is_refused"),
    [
        ("Asia/Tokyo", None, True),
        (None, "+09:00", True),
        ("UTC", None, False),
        ("CET", "UTC", False),
    ],
)
def test_times_with_no_zone_never_stand_in_for_local_ones(store, trained, given, is_refused):
    put_both(store, {"at": pa.array([0, 86_400], pa.timestamp("s", trained))})
    view = view_of(open_layout(store), "at")
    with pytest.raises(DataError, match="with no zone") if is_refused else nullcontext():
        arrays, _ = view.convert(pa.table({"at": pa.array([86_400], pa.timestamp("s", given))}), [])
        assert arrays[0].ravel().tolist() == [1]


def test_periods_of_another_length_are_refused(store):
    months = pd.Series(pd.period_range("2024-01", periods=4, freq="M"))
    put_both(store, {"at": pa.array(months)})
    with pytest.raises(DataError, match=r'periods of "D", but .* periods of "M"'):
        view_of(open_layout(store), "at").convert(
            pa.table({"at": pa.array(months.dt.asfreq("D"))}), []
        )


def test_text_in_iso_8601_is_times_for_an_input_of_numbers_and_else_text(store):
    texts = ["1970-01-03", "1970-01-01 18:00", "1970-01-02T06:00:00.000000000+00:00", "", None]
    table = pa.table({"at": texts, "odd": [*texts[:4], "1970-01-02T08:00+02:00"], "n": range(5)})
    put_both(store, table, row_group_size=2)
    layout = layout_of(store, ("n", "at"), (), missing="drop", summary=True)

    def converted(port, *names):
        estimator = BaseEstimator()
        estimator.feature_columns = names
        draft = Binding(estimator, layout).inputs([port], 0)
        return View(draft.wires, draft.columns).convert(table, [])[0][0].tolist()

    assert converted(Port("in", (2,), "float32"), "n", "at") == [[0, 2], [1, 0.75], [2, 1.25]]
    assert converted(Port("in", (), "string"), "at") == texts[:4]
    assert Summary(layout)["at"].mean.tolist() == pytest.approx([4 / 3])
    with pytest.raises(DataError, match='"odd" holds text'):
        converted(Port("in", (1,), "float32"), "odd")
    with pytest.raises(DataError, match="no mean"):
        _ = Summary(layout)["odd"].mean
