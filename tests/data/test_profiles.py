import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from cerebro.backend import LocalBackend
from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.data.profiling import statistics
from cerebro.data.profiling.missing import Missing
from cerebro.data.summary import Summary
from cerebro.errors import ConfigError, DataError
from tests.data.test_decoding import VECTOR
from tests.tables import layout_of, open_layout, put, put_both, rows_of, view_of

GAPS = {"n": [0, 1, 2, 3], "x": [1.0, None, np.nan, 4.0], "s": ["a", "b", None, "a"]}


@pytest.mark.parametrize(
    ("missing", "expected"),
    [
        ("drop", [[0, 3], [1, 4], ["a", "a"]]),
        (-1, [[0, 1, 2, 3], [1, -1, -1, 4], ["a", "b", "-1", "a"]]),
        ({"x": 0.5, "s": "drop"}, [[0, 1, 3], [1, 0.5, 4], ["a", "b", "a"]]),
    ],
)
def test_missing_values_are_dropped_or_filled(store, missing, expected):
    put_both(store, GAPS, row_group_size=1)
    layout = layout_of(store, ("n", "x", "s"), (), 1, missing)
    assert (
        rows_of(DataLoader(store, layout, ReadOptions()), view_of(layout, "n", "x", "s"))
        == expected
    )


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("error", 'Column "x" has .* in 4 of 8 rows. Pass missing="drop"'),
        ({"x": 0}, 'Column "s" has .* in 2 of 8 rows'),
        ({"x": "none", "s": "none"}, "fill column \"x\" with 'none', but it holds numbers"),
    ],
)
def test_otherwise_they_are_counted_and_refused(store, missing, message):
    put_both(store, GAPS)
    with pytest.raises(DataError, match=message):
        view_of(layout_of(store, ("x", "s"), (), missing=missing), "x", "s")


def test_an_unused_rule_is_pointed_out(store, caplog):
    put_both(store, GAPS)
    layout_of(store, ("n",), ("x",), missing={"x": 0, "N": 0})
    assert 'missing names "N", which no trial uses. Did you mean "n"' in caplog.text


@pytest.mark.parametrize(
    "missing", ["dorp", None, np.nan, {"x": None}, {"x": "Drop"}, {"x": "Mean"}]
)
def test_a_bad_rule_is_refused(missing):
    with pytest.raises(ConfigError, match="missing must be"):
        Missing.of(missing)


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ([1], ["a"], "int64 with 0 axes in some files, and str"),
        ([1], [[1]], "in some files"),
        ([None], [None], "only nulls"),
        (pa.array([[]], pa.list_(pa.int8())), [None], "empty arrays"),
        (pa.array([(0, 2**30, [], [])], VECTOR), [None], "over 67,108,864 values"),
        ([{"k": 1}], ["k"], "records with 0 axes in some files, and str"),
    ],
)
def test_an_unusable_column_harms_only_those_who_use_it(store, train, val, message):
    put(f"{store.train_path}/0.parquet", {"n": [1], "c": train})
    put(f"{store.val_path}/0.parquet", {"n": [1], "c": val})
    layout = open_layout(store)
    assert list(layout.columns) == ["n"]
    with pytest.raises(DataError, match=f'Column "c" .*{message}'):
        view_of(layout, "c")


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (pc.field("Nn") > 1, 'no column "Nn". Did you mean "n"'),
        (pc.field("s") > 1, "no kernel matching input types"),
        (pc.field("n") + 1, "must evaluate to bool"),
    ],
)
def test_a_filter_that_does_not_suit_the_table_is_refused(store, keep, message):
    put_both(store, GAPS)
    layout = open_layout(store)
    with pytest.raises(DataError, match=f"row_filter .*{message}"):
        rows_of(DataLoader(store, layout, ReadOptions()), view_of(layout, "n", row_filter=keep))


def test_the_summary_is_of_the_training_rows(store):
    rng = np.random.default_rng(0)
    x, gaps = (
        rng.normal(1e9, 2, (90, 2, 3)),
        np.where(np.arange(90) % 3, rng.normal(size=90), np.nan),
    )
    text = ["The cat, the hat.", "a CAT", "a CAT"] * 30
    train = {"x": x.tolist(), "gaps": gaps, "filled": gaps, "text": text, "y": [7, 3, 3] * 30}
    put(f"{store.train_path}/0.parquet", train, row_group_size=20)
    val = {
        "x": [np.zeros((2, 3)).tolist()],
        "gaps": [9.0],
        "filled": [9.0],
        "text": ["dog"],
        "y": [5],
    }
    put(f"{store.val_path}/0.parquet", val)
    missing = {"gaps": "drop", "filled": 4}
    summary = Summary(layout_of(store, ("x", "gaps"), ("y",), 3, missing, summary=True))

    assert (summary.rows, summary["x"].shape, summary.features.shape) == (90, (2, 3), (7,))
    np.testing.assert_allclose(summary["x"].variance, x.var(axis=0), rtol=1e-6)
    np.testing.assert_allclose(summary.features.mean, [*x.mean(axis=0).flat, np.nanmean(gaps)])
    np.testing.assert_allclose(summary["filled"].variance, [np.nan_to_num(gaps, nan=4).var()])
    assert (summary.labels.classes, summary.labels.counts) == ([3, 5, 7], {3: 60, 7: 30})
    assert summary["text"].vocabulary == ["a CAT", "The cat, the hat."]
    assert summary["text"].words == ["cat", "a", "the", "hat"]
    for asking in (
        lambda: summary["text"].mean,
        lambda: summary["x"].classes,
        lambda: summary["z"],
    ):
        with pytest.raises(DataError, match=r'"(text|x|z)"'):
            asking()


def test_vocabularies_are_bounded_and_keep_the_commonest(store, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_VOCABULARY", 3)
    put_both(
        store, {"t": [w for n in range(500) for w in (f"rare{n}", "common")]}, row_group_size=50
    )
    vocabulary = Summary(open_layout(store, 2, summary=True))["t"].vocabulary
    assert (len(vocabulary), vocabulary[0]) == (3, "common")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reader": "pandas"}, 'one of "arrow", "petastorm"'),
        ({"reader": "petastorm"}, "new environment, with its petastorm extra"),
        ({"prefetch": -1}, "at least 0"),
        ({"num_data_readers": 0}, "at least 1"),
        ({"memory_cache_gb": "2"}, "finite number"),
        ({"disk_cache_size_gb": -1}, "0 for no cache"),
    ],
)
def test_bad_settings_for_reading_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        LocalBackend(1, **settings)
