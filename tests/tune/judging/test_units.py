"""Intervals on rows that come in groups, or form a series."""

import numpy as np
import pandas as pd
import pytest
from cerebro_numpy import Linear
from scipy import stats

from cerebro.backend import LocalBackend
from cerebro.errors import DataError
from cerebro.training.evaluation import bootstrap
from cerebro.tune import Holdout, KFold, hp_choice, load_result
from cerebro.tune.judging.units import cut_into_blocks
from tests.linear import linear
from tests.models import search

pytestmark = pytest.mark.slow

ROWS = 30


@pytest.fixture(autouse=True)
def _fewer_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 200)


def clustered(groups, seed=0):
    """Each run of rows has one label, so it tells no more than one row would."""
    labels = np.random.default_rng(seed).normal(size=groups).repeat(ROWS)
    patients = np.char.add("p", np.arange(groups).repeat(ROWS).astype(str))
    days = pd.date_range("2026-01-01", periods=len(labels)).strftime("%d/%m/%Y")
    return pd.DataFrame({"features": 0.0, "label": labels, "patient": patients, "day": days})


def constant(params):
    model = Linear(1, sigmoid=False)
    model.weights[1] += params["value"]
    return linear({}, model=model, lr=0, dropout=0, batch_size=999)


def two_constants(backend, store, data, **options):
    """Their squared errors differ by twice the label."""
    space = {"value": hp_choice([-0.5, 0.5])}
    search(backend, store, constant, space, 1, data, name="s", **{"shuffle": True, **options})
    return load_result(store, "s")


def width_for(labels):
    """That of Student's interval for the difference, from one label for each unit."""
    low, high = stats.ttest_1samp(2 * np.asarray(labels), 0).confidence_interval()
    return pytest.approx(high - low, rel=0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"validation": Holdout(0.5, group="patient")},
        {"validation": KFold(2, group="patient")},
        {"validation": Holdout(0.5, time="day")},
        {"validation": KFold(2, time="day")},
        {"shuffle": "never"},
    ],
    ids=str,
)
def test_new_rows_that_are_alike_are_drawn_together(numpy_backend, store, options):
    result, new = two_constants(numpy_backend, store, clustered(6), **options), clustered(5, 1)
    labels = new["label"][::ROWS]
    if "validation" in options:  # whose column tells, in any order
        new = new.sample(frac=1, random_state=0)
    gap = result.compare(0, 1, new)
    assert gap.high - gap.low == width_for(labels)
    found = result.evaluate(new).iloc[0]
    errors = (labels - result.best_params["value"]) ** 2
    assert found.high - found.low == width_for(errors / 2)


@pytest.mark.parametrize(
    ("options", "groups", "validated"),
    [
        ({"validation": KFold(2, group="patient")}, 8, 8),
        ({"validation": KFold(6, group="patient")}, 6, 6),
        ({"validation": Holdout(0.5, time="day")}, 10, 5),
        ({"validation": KFold(2, time="day")}, 15, 10),
        ({"validation": 0.5, "shuffle": "never"}, 10, 5),
    ],
    ids=str,
)
def test_so_are_validation_rows(numpy_backend, store, options, groups, validated):
    table = clustered(groups)
    gap = two_constants(numpy_backend, store, table, **options).compare(0, 1)
    assert gap.high - gap.low == width_for(table["label"][::ROWS][-validated:])


def test_prepared_data_remembers_its_groups(numpy_backend, store):
    LocalBackend(2).prepare_data(store, clustered(12), Holdout(0.5, group="patient"))
    gap = two_constants(numpy_backend, store, None).compare(0, 1)
    assert gap.high - gap.low == width_for(pd.read_parquet(store.val_path)["label"].unique())


def test_a_table_that_does_not_tell_its_groups_gets_no_interval(numpy_backend, store):
    options = {"validation": Holdout(0.5, group="patient")}
    result = two_constants(numpy_backend, store, clustered(4), **options)
    bare = clustered(4).drop(columns="patient")
    with pytest.warns(UserWarning, match='no intervals. The search has group="patient"'):
        found = result.evaluate(bare)
    assert found["value"].equals(result.evaluate(clustered(4))["value"])
    assert found[["low", "high"]].isna().all(axis=None)
    with pytest.raises(DataError, match="no such column"):
        result.compare(0, 1, bare)
    with pytest.raises(DataError, match="of one group"):
        result.compare(0, 1, clustered(1))


def test_rows_of_one_moment_share_a_block():
    assert cut_into_blocks(np.array([9, 1, 1, 1, 1, 5])).tolist() == [2, 0, 0, 0, 0, 1]


def test_the_intervals_of_six_groups_hold_the_truth_as_often_as_they_say():
    rng, units, held = np.random.default_rng(0), np.arange(6).repeat(5), 0
    for seed in range(150):
        values = rng.normal(size=6)[units]
        found = bootstrap.intervals(lambda r, v=values: {"": v[r[0]].mean()}, [30], seed, units)[""]
        held += found.low <= 0 <= found.high
    assert 0.92 <= held / 150 <= 0.99


def test_of_many_groups_fewer_are_drawn_for_the_same_interval(monkeypatch):
    monkeypatch.setattr(bootstrap, "MAX_DRAWN", 300)
    units = np.arange(200).repeat(10)
    values = np.random.default_rng(0).normal(size=200)
    found = bootstrap.intervals(lambda r: {"": 2 * values[units[r[0]]].mean()}, [2000], 0, units)[
        ""
    ]
    assert found.high - found.low == width_for(values)
