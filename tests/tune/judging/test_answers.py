"""A `Scorer` with a `predict` of its own."""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

from cerebro.errors import ConfigError
from cerebro.tune import KFold, Scorer, hp_choice, load_result
from tests.cli.running import cerebro
from tests.linear import linear
from tests.models import make_table, search

RATES = {"lr": hp_choice([0.1, -0.1])}


def make_rows(rows=200, seed=0):
    table = make_table(rows, seed)
    return table.assign(label=table["label"].map({0: "no", 1: "yes"}), row=range(rows))


def say(model, rows):
    assert [*rows] == ["features", "label", "row"]
    assert len(rows["row"]) <= 16
    chances = model.predict(np.array(rows["features"], "float32"))[:, 0]
    return ["yes" if chance > 0.5 else "no" for chance in chances]


MATCH = Scorer(lambda labels, words: np.mean(labels == words), "max", "match", say)


def test_its_values_rank_trials_and_have_intervals(numpy_backend, store, capsys):
    options = {"evaluation_metric": MATCH, "name": "s", "verbose": 1}
    result = search(numpy_backend, store, linear, RATES, data=make_rows(), **options)
    said = "".join(capsys.readouterr())
    assert "The runner-up, trial 1, is behind the winner: on 50 validation rows" in said
    for trial in result.trials:
        assert trial.history["val_match"] == pytest.approx(trial.history["val_accuracy"])
    found = result.evaluate(make_rows(60, 1)).set_index("metric")
    assert found.loc["match"].tolist() == pytest.approx(found.loc["accuracy"].tolist())
    gap = result.compare(0, 1)
    assert gap.difference == pytest.approx(result.trials[0].score - result.trials[1].score)
    assert 0 < gap.low < gap.high
    assert result.compare(0, 1, make_rows(60, 1)).rows == 60

    with pytest.raises(ConfigError, match="differs from it in the data"):
        search(numpy_backend, store, linear, RATES, data=make_rows().assign(row=0), **options)
    options["evaluation_metric"] = Scorer(MATCH.fn, "max", "match", lambda _, rows: rows["label"])
    with pytest.raises(ConfigError, match=r"the Scorer's function \(.predict.\)"):
        search(numpy_backend, store, linear, RATES, data=make_rows(), **options)


def test_each_fold_answers_for_its_own_kept_rows(numpy_backend, store):
    def build(params):
        return linear(params, row_filter=pc.field("row") < 100)

    total = Scorer(lambda _, rows: rows.sum(), "max", "total", lambda _, rows: rows["row"])
    options = {"data": make_rows(), "evaluation_metric": total, "validation": KFold(2)}
    result = search(numpy_backend, store, build, epochs=1, shuffle=True, **options)
    assert sum(result.best_trial.fold_scores) == sum(range(100))
    found = result.evaluate(make_rows(120)).set_index("metric")
    assert found["value"]["total"] == sum(range(100))


@pytest.mark.slow
def test_a_job_names_its_predict(tmp_path):
    (tmp_path / "rows.csv").write_text("features,label,row\n" + "1,1,a\n-1,0,b\n" * 20)
    (tmp_path / "judged.py").write_text(
        "from cerebro_numpy import Estimator, Linear\n"
        "def build(params): return Estimator(Linear(1), params['lr'])\n"
        "def count(model, rows): return [1] * len(rows['row'])\n"
        "def total(labels, values): return values.sum()\n"
    )
    (tmp_path / "job.toml").write_text("""
    estimator = "judged.py:build"
    store = "store"
    space = { lr = 0.1 }
    data = { path = "rows.csv", validation = 0.25 }
    [search]
    method = "grid"
    epochs = 1
    scorer = "judged.py:total"
    predict = "judged.py:count"
    mode = "max"
    """)
    run = cerebro("run", tmp_path / "job.toml", "--name", "job", cwd=Path(__file__).parents[3])
    assert run.returncode == 0, run.stderr
    assert load_result(tmp_path / "store", "job").best_score == 10


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda model, rows: rows["label"][1:], "got 16 rows.*it returned 15 values"),
        (lambda model, rows: "sixteen letters!", "got 16 rows.*it returned 'sixteen"),
        (lambda model, rows: np.zeros((16, 2, 6000)), "a whole vocabulary's logits"),
        (lambda rows: rows, r"function of \(model, rows\)"),
    ],
)
def test_its_mistakes_are_named(numpy_backend, prepared, predict, message):
    with pytest.raises(ConfigError, match=message):
        search(numpy_backend, prepared, linear, evaluation_metric=Scorer(max, "max", None, predict))
