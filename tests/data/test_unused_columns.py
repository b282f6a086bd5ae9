"""A column that a search does not use cannot stop it, is not journaled, and may change."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from cerebro_numpy import Linear

from cerebro.data.sources.source import PrepareOptions
from cerebro.driver import providers
from cerebro.errors import ConfigError, DataError
from cerebro.training.spec import build_again
from cerebro.tune import KFold, RandomSearch, hp_uniform, load_result
from cerebro.tune.result import get_journal
from cerebro.tune.trained import get_artifact
from cerebro.tune.trial import get_trained_model
from tests.linear import assert_same_weights, linear, native
from tests.models import make_table, search
from tests.tables import put

pytestmark = pytest.mark.slow

ROWS = 40
TABLE = pa.Table.from_pandas(make_table(ROWS))


def fit(numpy_backend, store, data, **options):
    return search(numpy_backend, store, linear, epochs=1, data=data, **options)


@pytest.mark.parametrize(
    "cells",
    [
        pd.qcut(np.arange(ROWS), 4),
        [scipy.sparse.csr_matrix(np.eye(2))] * ROWS,
        pa.array([[2**62]] * ROWS, pa.list_(pa.timestamp("us"))),
        pa.array([b"\xff"] * ROWS).view(pa.string()),
    ],
    ids=["intervals", "sparse matrices", "times beyond Python's", "not UTF-8"],
)
def test_odd_cells(numpy_backend, store, cells):
    in_arrow = isinstance(cells, pa.Array)
    data = TABLE.append_column("odd", cells) if in_arrow else make_table(ROWS).assign(odd=cells)
    assert fit(numpy_backend, store, data).status == "completed"


@pytest.mark.parametrize("values", [(2**60 + 1, 0.5), (1, "one"), ([1], 1)])
def test_files_whose_types_have_no_common_one(numpy_backend, store, tmp_path, values):
    for number, value in enumerate(values):
        put(tmp_path / f"t/{number}.parquet", TABLE.append_column("odd", pa.repeat(value, ROWS)))
    assert fit(numpy_backend, store, tmp_path / "t").status == "completed"


def held_in(store, text):
    files = (file for file in Path(store.prefix_path).rglob("*") if file.is_file())
    return [file for file in files if text.encode() in file.read_bytes()]


def delete_data(store):
    shutil.rmtree(f"{store.prefix_path}/data")


def choosing(params, summary, trial_id):
    """Trial 0 takes the search's columns. Later ones learn "other", at a rate that "size" gives."""
    if not trial_id:
        return linear(params, lr=summary.features.variance.mean() / 10)
    model, rate = Linear(sigmoid=False, seed=1), summary["size"].mean[0] / 100
    return linear(params, model=model, lr=rate, dropout=0, label_columns="other")


def choose(backend, store, table, trials, epochs=1, **options):
    options = {"name": "s", "verbose": 0, "tensorboard": False, "visit_order": "fixed", **options}
    space = {"n": hp_uniform(0, 1)}
    return RandomSearch(backend, store, choosing, space, trials, epochs, **options).fit(table)


PEOPLE = make_table(ROWS).assign(
    other=np.linspace(0, 1, ROWS),
    size=np.linspace(1, 9, ROWS),
    email=[f"private{n % 4}@example.org" for n in range(ROWS)],
    salary=[777123.0, None] * (ROWS // 2),
    day=range(ROWS),
)


@pytest.mark.parametrize("validation", [0.25, KFold(2), KFold(2, time="day")], ids=repr)
def test_its_values_go_with_the_prepared_data(numpy_backend, store, validation):
    options = {"validation": validation, "missing": "most_frequent"}
    choose(numpy_backend, store, PEOPLE, 1, **options)
    result = choose(numpy_backend, store, PEOPLE, 2, **options)
    at_once = choose(numpy_backend, store, PEOPLE, 2, name="at once", **options)
    assert result.trials[1].score == at_once.trials[1].score
    delete_data(store)
    assert held_in(store, "private") == held_in(store, "777123") == []
    loaded = load_result(store, "s", choosing).trials[1]
    fold = get_artifact(get_trained_model(loaded)).members[0]
    assert build_again(fold, "").lr == pytest.approx(0.05, abs=0.04)


def test_a_trial_that_chose_its_columns_is_replayed_and_refitted(numpy_backend, store):
    def build(params, summary):
        return choosing(params, summary, 1)

    table = PEOPLE.assign(other=[None] + [0.0] * (ROWS - 1))
    result = search(numpy_backend, store, build, data=table, name="s", missing="mean")
    assert_same_weights(load_result(store, "s", build).replay(0), native(result.best_trial))
    assert len(result.refit(table, verbose=0).transform(table)) == ROWS


@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize("validation", [0.25, KFold(2)], ids=repr)
def test_a_later_trial_gets_its_new_values(numpy_backend, store, validation, deleted):
    options = {"validation": validation, "missing": "drop"}
    choose(numpy_backend, store, PEOPLE.assign(other=50.0), 1, **options)
    if deleted:
        delete_data(store)
    found = choose(numpy_backend, store, PEOPLE, 2, 2, **options)
    expected = choose(numpy_backend, store, PEOPLE, 2, 2, name="new", **options)
    assert [t.score for t in found.trials] == [t.score for t in expected.trials]


def test_rows_keep_their_order_when_it_grows(numpy_backend, store, monkeypatch):
    """Row groups are cut by their bytes, and both an epoch's order and `row_set` go by them."""
    monkeypatch.setattr(providers, "PrepareOptions", partial(PrepareOptions, row_group_bytes=200))
    first = choose(numpy_backend, store, PEOPLE, 2, missing="drop")
    grown = PEOPLE.assign(email=PEOPLE["email"] * 9, added=1)
    result = choose(numpy_backend, store, grown, 3, missing="drop")
    assert result.trials[2].row_set == first.trials[1].row_set
    assert_same_weights(result.replay(1), native(first.trials[1]))
    delete_data(store)
    assert len(choose(numpy_backend, store, grown, 4, missing="drop").trials) == 4


@pytest.mark.parametrize("used", ["other", "size"])
def test_a_column_that_a_trial_has_used_must_not_change(numpy_backend, store, used):
    choose(numpy_backend, store, PEOPLE, 2)
    changed = PEOPLE.assign(**{used: PEOPLE[used].to_numpy()[::-1]})
    with pytest.raises(ConfigError, match=rf'differs from it in the data \("{used}"\)'):
        choose(numpy_backend, store, changed, 2)
    delete_data(store)
    with pytest.raises(DataError, match="only those files can show"):
        choose(numpy_backend, store, changed, 3)


def test_a_finished_search_takes_up_the_table_that_it_is_given(numpy_backend, store):
    """It may yet be steered, and then has only its journal to go by."""
    choose(numpy_backend, store, PEOPLE.assign(other=50.0), 1)
    choose(numpy_backend, store, PEOPLE, 1)
    _, state = get_journal(load_result(store, "s"))
    assert state.status == "completed"
    assert pd.read_parquet(store.absolute(state.layout.train.folder))["other"].max() <= 1
