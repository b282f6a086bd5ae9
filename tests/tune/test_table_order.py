"""`shuffle=False` keeps the table's order, and under "never" each epoch follows it to the end."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cerebro.backend.base import get_engine
from cerebro.data.sources.source import ColumnRequest, PrepareOptions
from cerebro.data.splitting import rules
from cerebro.errors import ConfigError
from cerebro.tune import GridSearch, Holdout, KFold, hp_choice
from tests import models
from tests.backend.dask_clusters import dask_frame
from tests.linear import assert_same_weights, fit_rows, linear, native, native_folds
from tests.models import search
from tests.tables import partitions, put

ORDERED = ColumnRequest((), True, in_order=True)


def make_table(rows):
    return models.make_table(rows).assign(n=range(rows))


def trained_on(table, epochs):
    estimator = linear({"lr": 0.1}, batch_size=10)
    for _ in range(epochs):
        fit_rows(estimator, table)
    return estimator.model


def build(params):
    return linear(params, batch_size=10)


def test_a_trial_equals_a_plain_loop_over_the_table(numpy_backend, store):
    table, space = make_table(160), {"lr": hp_choice([0.1, 0.03, 0.01])}
    result = search(numpy_backend, store, build, space, 2, data=table, shuffle="never")
    assert [trial.visits for trial in result.trials] == [[[0, 1], [0, 1]]] * 3
    assert_same_weights(native(result.trials[0]), trained_on(table[:120], 2))


def test_files_follow_each_other_by_their_numbers(numpy_backend, store, tmp_path):
    table = make_table(160)
    for month, rows in ((2, table[:80]), (10, table[80:])):
        put(tmp_path / f"t/month={month}/0.parquet", rows)
    result = search(numpy_backend, store, build, {"lr": 0.1}, 1, tmp_path / "t", shuffle="never")
    assert_same_weights(native(result.trials[0]), trained_on(table[:120], 1))


def test_a_refit_keeps_the_order_too(numpy_backend, store):
    table = make_table(160)
    result = search(numpy_backend, store, build, {"lr": 0.1}, 2, data=table, shuffle="never")
    assert_same_weights(native(result.refit(table, verbose=0)), trained_on(table, 2))


@pytest.mark.parametrize(
    ("folds", "trained"),
    [
        (KFold(3), [np.r_[40:120], np.r_[:40, 80:120], np.r_[:80]]),
        (KFold(2, time="n"), [np.r_[:40], np.r_[:80]]),
    ],
)
def test_each_fold_keeps_the_order(numpy_backend, store, folds, trained):
    table = make_table(120)
    options = {"data": table, "shuffle": "never", "validation": folds}
    result = search(numpy_backend, store, build, {"lr": 0.1}, 1, **options)
    for model, rows in zip(native_folds(result.trials[0]), trained, strict=True):
        assert_same_weights(model, trained_on(table.iloc[rows], 1))


def test_cuts_in_time_are_found_in_all_of_a_sorted_table(store, tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "TIMES_SAMPLED", 100)
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "t.parquet", row_group_size=33)
    files = [rules.File(store, f"{tmp_path}/t.parquet")]
    (rule,) = rules.rules_for(Holdout(0.2, time="n"), files, 0, None, in_order=True)
    assert rule.firsts.tolist() == [800]


@pytest.fixture(params=["pandas", "dask", pytest.param("spark", marks=pytest.mark.slow)])
def frame_of(request):
    """Makes a table of the library's own kind, in about so many pieces."""
    if request.param == "spark":
        spark = request.getfixturevalue("spark")
        return lambda table, pieces: spark.createDataFrame(pa.table(table)).coalesce(pieces)
    return dask_frame if request.param == "dask" else lambda table, pieces: table


@pytest.mark.parametrize("validation", [0.2, "flag"])
def test_each_library_prepares_in_order(numpy_backend, store, frame_of, validation):
    table = make_table(50).assign(flag=lambda table: table["n"] % 7 == 3)
    held_out = table["flag"] if validation == "flag" else table["n"] >= 40
    with closing(get_engine(numpy_backend).source(store, frame_of(table, 3), ORDERED)) as source:
        source.write(PrepareOptions(validation, 0, 3), store.train_path, store.val_path)
    for folder, rows in ((store.train_path, table[~held_out]), (store.val_path, table[held_out])):
        assert [n for part in partitions(folder) for n in part["n"]] == rows["n"].tolist()


def test_the_order_counts_in_the_fingerprint_and_the_pieces_do_not(numpy_backend, store, frame_of):
    def digest(table, pieces):
        frame = frame_of(table.reset_index(drop=True), pieces)
        with closing(get_engine(numpy_backend).source(store, frame, request)) as source:
            return source.digests.own

    request, table = ColumnRequest(("n",), False, in_order=True), make_table(20)
    assert digest(table, 1) == digest(table, 2) != digest(table[::-1], 2)


def test_shuffle_false_keeps_the_order_within_partitions(numpy_backend, store):
    table, space = make_table(160), {"lr": hp_choice([0.1] * 2)}
    result = search(numpy_backend, store, build, space, 1, data=table, visit_order="fixed")
    assert sorted(trial.visits for trial in result.trials) == [[[0, 1]], [[1, 0]]]
    for trial in result.trials:
        rows = np.concatenate([np.r_[60 * n : 60 * n + 60] for n in trial.visits[0]])
        assert_same_weights(native(trial), trained_on(table.iloc[rows], 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs_per_pass": 2}, "cannot go with epochs_per_pass"),
        ({"validation": KFold(3, group="n")}, r"Use KFold\(3\)"),
        ({}, "prepare_data has shuffled these rows"),
    ],
)
def test_what_would_break_the_order_is_refused(numpy_backend, prepared, options, message):
    with pytest.raises(ConfigError, match=message):
        GridSearch(
            numpy_backend, prepared, build, {}, 1, shuffle="never", **options
        ).fit_on_prepared_data()
