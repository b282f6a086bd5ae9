"""`evaluate`, `compare` and `importances`, and what a search says of its winner."""

import logging
import re

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from cerebro_numpy import Linear
from scipy import stats
from sklearn.metrics import roc_auc_score

from cerebro.errors import ConfigError, DataError, SearchFailed
from cerebro.scheduling.importances import importances
from cerebro.storage import LocalStore
from cerebro.training.evaluation import bootstrap, kept
from cerebro.tune import Holdout, KFold, Scorer, hp_choice, load_result
from cerebro.tune.result import get_journal
from tests.linear import decaying, linear, native
from tests.models import features, make_table, search
from tests.tables import arrays, partitions

pytestmark = pytest.mark.slow

TEST = make_table(400, seed=9)


@pytest.fixture(scope="module")
def result(numpy_backend, tmp_path_factory):
    store, space = LocalStore(tmp_path_factory.mktemp("store")), {"lr": hp_choice([0.1, 0.002])}
    options = {"evaluation_metric": Scorer(lambda y, p: np.mean((y - p) ** 2), "min", "brier")}
    return search(numpy_backend, store, linear, space, data=make_table(), name="s", **options)


def errors_of(trial):
    return (native(trial).predict(features(TEST))[:, 0] - TEST["label"].to_numpy()) ** 2


def assert_like_scipys(low, high, *samples, statistic):
    options = {"paired": True, "method": "percentile", "rng": 0}
    theirs = stats.bootstrap(samples, statistic, **options).confidence_interval
    assert (low, high) == pytest.approx(theirs, abs=(theirs.high - theirs.low) / 12)


def test_evaluate_has_scipys_interval_for_each_trial_and_metric(result):
    found = result.evaluate(TEST, top=5)
    assert list(found.columns) == ["trial", "metric", "value", "low", "high"]
    assert found[["trial", "metric"]].to_numpy().tolist() == [
        [trial, metric] for trial in (0, 1) for metric in ("loss", "accuracy", "brier")
    ]
    for row in found[found["metric"] == "brier"].itertuples():
        errors = errors_of(result.trials[row.trial])
        assert row.value == pytest.approx(errors.mean(), rel=1e-5)
        assert_like_scipys(row.low, row.high, errors, statistic=np.mean)


def test_compare_has_scipys_paired_interval(result):
    gap, errors = result.compare(1, 0, TEST), [errors_of(trial) for trial in result.trials]
    assert gap.difference == pytest.approx(errors[1].mean() - errors[0].mean(), rel=1e-5)
    assert_like_scipys(gap.low, gap.high, errors[1] - errors[0], statistic=np.mean)
    same = result.compare(0, 0)
    assert (same.difference, same.low, same.high, same.rows) == (0, 0, 0, 50)


def test_a_file_gives_what_its_table_does(result, tmp_path):
    TEST.to_parquet(tmp_path / "test.parquet")
    assert result.compare(0, 1, tmp_path / "test.parquet") == result.compare(0, 1, TEST)


def test_a_spark_dataframe_is_evaluated_and_leaves_nothing_in_the_store(result, spark):
    frame = spark.createDataFrame(
        TEST.assign(features=[list(map(float, x)) for x in TEST.features])
    )
    assert result.compare(0, 1, frame).difference == pytest.approx(
        result.compare(0, 1, TEST).difference
    )
    store = result._stored_search.folder.store
    assert len(store.folders(store.absolute("data"))) == 1


def test_what_cannot_be_evaluated_is_named(result):
    with pytest.raises(DataError, match='no column "label"'):
        result.evaluate(TEST.drop(columns="label"))
    with pytest.raises(DataError, match="is empty"):
        result.evaluate(TEST[:0])
    with pytest.raises(ConfigError, match="b must be from 0 to 1"):
        result.compare(0, 2)
    loaded = load_result(result._stored_search.folder.store, "s")
    with pytest.warns(UserWarning, match="no Scorer"):
        assert list(loaded.evaluate(TEST)["metric"]) == ["loss", "accuracy"]


def test_a_trial_is_evaluated_on_the_rows_that_its_filter_keeps(numpy_backend, store):
    def build(params):
        return linear(params, row_filter=pc.field("site") <= params["most"])

    table = make_table().assign(site=[0, 1] * 100)
    result = search(numpy_backend, store, build, {"most": hp_choice([0, 1])}, data=table)
    assert result.compare(0, 0, table).rows == 100
    with pytest.raises(ConfigError, match="keep different rows"):
        result.compare(0, 1)


def test_of_many_rows_fewer_are_drawn_for_the_same_interval(monkeypatch):
    values = np.random.default_rng(0).exponential(size=3000)
    monkeypatch.setattr(bootstrap, "MAX_DRAWN", 500)
    found = bootstrap.intervals(lambda rows: {"mean": values[rows[0]].mean()}, [3000], 0)["mean"]
    assert_like_scipys(found.low, found.high, values, statistic=np.mean)


def test_resamples_with_one_class_are_left_out(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 50)
    y, p = np.array([1, 1] + [0] * 40), np.linspace(0, 1, 42) ** 2 % 0.3
    found = bootstrap.intervals(lambda r: {"auc": roc_auc_score(y[r[0]], p[r[0]])}, [42], 0)
    assert found["auc"].low <= found["auc"].value <= found["auc"].high


def test_the_closing_table_says_when_the_runner_up_is_as_good(numpy_backend, prepared, capsys):
    space = {"lr": hp_choice([0.1, 0.101])}
    search(numpy_backend, prepared, linear, space, evaluation_metric="accuracy", verbose=1)
    assert "cannot be told from the winner: on 50 validation rows" in capsys.readouterr().out


def test_the_closing_interval_is_about_that_of_compare_though_few_rows_are_kept(
    numpy_backend, store, capsys
):
    table = make_table(4000)
    options = {"data": table, "validation": 0.5, "verbose": 1}

    def build(params):
        return linear(params, batch_size=200)

    result = search(numpy_backend, store, build, {"lr": hp_choice([0.5, 0.4])}, 1, **options)
    said = re.search(r"is behind .* interval of (\S+) to (\S+)\.", capsys.readouterr().out)
    gap, (low, high) = result.compare(0, 1), map(float, said.groups())
    assert low < gap.difference < high
    assert high - low == pytest.approx(gap.high - gap.low, rel=0.5)
    folder, state = get_journal(result)
    assert kept.read_predictions(folder, state.trials[0].models[0]).predicted.rows == 1000


def test_the_jackknife_gives_students_interval_of_the_blocks_means():
    means = np.random.default_rng(0).normal(size=10)
    less_each = (means.sum() - means) / 9
    margin = bootstrap.find_jackknife_margin(less_each[None])
    assert margin == pytest.approx(stats.t.ppf(0.975, 9) * stats.sem(means))
    assert bootstrap.find_jackknife_margin(np.stack([less_each] * 4)) < margin / 2


@pytest.mark.parametrize("keep", ["last", "best"])
def test_kept_predictions_are_those_of_the_stored_weights(numpy_backend, prepared, keep):
    """A hook changes the weights after each validation, which has predicted for the Scorer."""
    options = {"evaluation_metric": Scorer(lambda y, p: np.mean((y - p) ** 2), "max"), "keep": keep}
    for build in (linear, decaying):
        result = search(numpy_backend, prepared, build, None, 3, **options)
        (folder, state), (x, _) = (
            get_journal(result),
            arrays(pd.concat(partitions(prepared.val_path))),
        )
        outputs = kept.read_predictions(folder, state.trials[0].models[0]).predicted.outputs
        np.testing.assert_allclose(outputs, native(result.best_trial).predict(x), rtol=1e-5)


def test_a_search_that_means_nothing_says_so(numpy_backend, store, caplog):
    table = make_table().assign(label=[1] * 4 + [0] * 196, held=[0] * 150 + [1] * 50)
    space, options = {"lr": hp_choice([0.3, 0.4])}, {"data": table, "evaluation_metric": "accuracy"}
    search(numpy_backend, store, linear, space, validation="held", **options)
    assert 'The validation rows have no row of class 1 in "label"' in caplog.text
    assert "All 2 trials tie" in caplog.text
    assert "no better than a constant" in caplog.text
    caplog.clear()
    search(numpy_backend, store, linear, validation=Holdout(0.25, stratify="label"), **options)
    assert "no row of class" not in caplog.text


def test_a_sound_search_warns_of_nothing(numpy_backend, prepared, caplog):
    result = search(numpy_backend, prepared, linear, {"lr": hp_choice([0.1, 0.01])})
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert result.classes == [0, 1]


def test_the_parameter_that_matters_has_the_largest_share():
    rng = np.random.default_rng(0)
    params = [
        {
            "idle": rng.random(),
            "lr": 10 ** rng.uniform(-6, 0),
            "kind": rng.choice(["a", "b"]).item(),
        }
        for _ in range(60)
    ]
    params = [each | ({"momentum": rng.random()} if each["kind"] == "a" else {}) for each in params]
    shares = importances(params, [abs(np.log10(each["lr"]) + 3) for each in params])
    assert next(iter(shares)) == "lr"
    assert (shares["lr"] > 0.5, sum(shares.values()), len(shares)) == (True, pytest.approx(1), 4)


def test_importances_of_a_small_grid_and_their_plot(numpy_backend, prepared):
    space = {"idle": hp_choice([1, 2, 3]), "lr": hp_choice([0.1, 0.001]), "fixed": 1}
    result = search(numpy_backend, prepared, linear, space, 1)
    assert list(result.importances().index) == ["lr", "idle"]
    [axes] = result.plot_importances().axes
    assert [bar.get_width() for bar in axes.patches] == result.importances().tolist()
    with pytest.raises(ConfigError, match="differ in their parameters"):
        search(numpy_backend, prepared, linear, None, 1).importances()


def test_no_label_is_invented_for_a_row_that_has_none(numpy_backend, store):
    gappy = TEST.assign(label=TEST["label"].mask(TEST.index % 2 == 0))
    result = search(numpy_backend, store, linear, data=make_table(), missing=0)
    with pytest.warns(UserWarning, match="200 of 400 rows are left out"):
        assert result.evaluate(gappy).equals(result.evaluate(gappy.dropna()))
    with pytest.raises(DataError, match='Column "label" has a null'):
        search(numpy_backend, store, linear, data=gappy, missing="mean")


def test_a_constant_does_not_know_the_validation_labels(numpy_backend, store, caplog):
    def build(params):
        return linear(params, model=Linear(sigmoid=False, seed=1), dropout=0)

    table = make_table().assign(late=[0] * 150 + [1] * 50)
    table["label"] = features(table)[:, 0] + 3 * table["late"]
    search(numpy_backend, store, build, data=table, validation="late")
    assert "no better than a constant" not in caplog.text


def test_a_fold_without_a_score_is_named(numpy_backend, store):
    table = make_table(90).assign(day=range(90), label=[0, 1] * 30 + [0] * 30)
    options = {
        "validation": KFold(2, time="day"),
        "evaluation_metric": Scorer(roc_auc_score, "max"),
    }
    with pytest.raises(SearchFailed, match="Fold 1 gave none"):
        search(numpy_backend, store, linear, data=table, **options)
