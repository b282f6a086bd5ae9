"""Ensembles, trade-offs and scikit-learn's estimators, in each framework."""

import os
import subprocess
import sys

import joblib
import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss

from cerebro.backend import LocalBackend
from cerebro.errors import ConfigError
from cerebro.tune import GridSearch, KFold, hp_choice, load_result
from cerebro.tune.ensembles.model import Ensemble
from cerebro.tune.result import get_journal

IS_TORCH = os.environ.get("CEREBRO_TEST_FRAMEWORK") == "torch"
pytestmark = [] if IS_TORCH else [pytest.mark.slow]

FEATURES = ["a", "b", "noise"]
SPACE = {"width": hp_choice([2, 16, 64]), "batch_size": hp_choice([16, 32])}


def note_width(params):
    return lambda model, epoch, logs: logs.update(cost=params["width"] * 2.0, width=0.5)


def build_torch(params, units=2):
    import torch
    from torch import nn

    from cerebro.torch import Estimator, Frozen

    with torch.random.fork_rng():
        torch.manual_seed(0)
        base = Frozen(nn.Sequential(nn.Linear(3, 8), nn.Tanh()))
    head = nn.Linear(8, params["width"]), nn.ReLU(), nn.Linear(params["width"], units)
    model = nn.Sequential(base, *head)
    return Estimator(
        model=model,
        optimizer=torch.optim.Adam(model[1:].parameters(), 0.03),
        loss=nn.CrossEntropyLoss() if units > 1 else nn.MSELoss(),
        batch_size=params["batch_size"],
        on_epoch_end=note_width(params),
    )


def build_keras(params, units=2):
    import keras

    from cerebro.keras import Estimator

    start = keras.initializers.GlorotUniform(0)
    base = keras.layers.Dense(8, "tanh", kernel_initializer=start, trainable=False)
    head = keras.layers.Dense(params["width"], "relu"), keras.layers.Dense(units)
    return Estimator(
        model=keras.Sequential([keras.Input((3,)), base, *head]),
        optimizer=keras.optimizers.Adam(0.03),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True) if units > 1 else "mse",
        batch_size=params["batch_size"],
        on_epoch_end=note_width(params),
    )


build = build_torch if IS_TORCH else build_keras


def make_table(rows, seed):
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 3)), columns=FEATURES)
    return table.assign(label=np.where(table.a * table.b > 0, "same", "apart"))


TEST = make_table(300, 1)


@pytest.fixture(scope="module")
def backend():
    with LocalBackend(1) as warm:
        yield warm


@pytest.fixture(scope="module")
def result(backend, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    options = {"feature_columns": FEATURES, "verbose": 0, "name": "s"}
    GridSearch(backend, store, build, SPACE, 4, **options).fit(make_table(600, 0))
    return load_result(store, "s", build)


def outputs_of(model):
    return np.stack(model.transform(TEST)["label__output"])


def make_ensemble(result, weights):
    return Ensemble(result._stored_search, get_journal(result)[1], weights)


def test_an_ensemble_is_the_weighted_mean_of_its_trials_everywhere(result, tmp_path):
    chosen = result.ensemble()
    assert sum(chosen.weights.values()) == pytest.approx(1)
    assert list(result.ensemble(size=1).weights) == [result.best_trial.id]
    ensemble = make_ensemble(result, {2: 0.5, 5: 0.25, 0: 0.25})
    expected = sum(w * outputs_of(result.trials[n]) for n, w in ensemble.weights.items())
    np.testing.assert_allclose(outputs_of(ensemble), expected, atol=1e-5)
    chances = ensemble.to_sklearn().predict_proba(TEST)
    (loss,) = ensemble.evaluate(TEST).itertuples()
    assert loss.low < loss.value == pytest.approx(log_loss(TEST.label, chances), rel=1e-4)
    ensemble.export(tmp_path / ("e.pt2" if IS_TORCH else "e"))  # which is checked against transform
    ensemble.to_mlflow(tmp_path / "flow")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "flow"))
    found = np.stack(loaded.predict(TEST[FEATURES])["label__output"])
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_shared_base_runs_once_for_all_members(result, monkeypatch):
    ensemble, calls = make_ensemble(result, {2: 0.5, 5: 0.25, 0: 0.25}), []
    assert ensemble.classes == ["apart", "same"]
    _ = ensemble._predictor  # whose loading checks each member
    if IS_TORCH:
        from torch.nn import Tanh as kind

        method, is_base = "forward", lambda layer: True
    else:
        from keras.layers import Dense as kind

        method, is_base = "call", lambda layer: layer.units == 8
    own = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda s, x, **_: calls.append(is_base(s)) or own(s, x))
    ensemble.transform(TEST[:20])
    assert sum(calls) == 1


def test_an_ensemble_of_folds_is_chosen_out_of_fold(backend, tmp_path):
    space = SPACE | {"batch_size": 32}
    options = {"feature_columns": FEATURES, "validation": KFold(2), "verbose": 0}
    result = GridSearch(backend, tmp_path, build, space, 3, **options).fit(make_table(400, 0))
    ensemble = result.ensemble()
    expected = sum(w * outputs_of(result.trials[n]) for n, w in ensemble.weights.items())
    np.testing.assert_allclose(outputs_of(ensemble), expected, atol=1e-5)
    assert 0 not in ensemble.weights or ensemble.weights[0] < 0.5
    assert result.to_pandas().set_index("id")["parameters"][0] == 2 * (32 + 18 + 6)


def test_size_speed_and_logged_values_are_columns_and_can_be_traded_off(result):
    table = result.to_pandas().sort_values("id")
    assert table["parameters"].tolist() == [32 + 9 * w + 2 * w + 2 for w in table["width"]]
    assert (table["cost"] == 2 * table["width"]).all()
    assert (table["logs.width"] == 0.5).all()
    assert table["seconds_per_row"].between(1e-9, 1).all()
    front = result.pareto("loss", "parameters")
    for trial in table.itertuples():
        rivals = table[(table.parameters <= trial.parameters) & (table.score < trial.score)]
        assert (trial.id in set(front["id"])) == rivals.empty
    assert result.pareto("score", "min:cost")["id"].tolist() == front["id"].tolist()
    with pytest.raises(ConfigError, match='"max:cost" or "min:cost"'):
        result.pareto("score", "cost")


def test_scikit_learn_inspects_calibrates_and_pickles_the_winner(result, tmp_path):
    model, x, y = result.to_sklearn(), TEST[FEATURES], TEST["label"]
    assert is_classifier(model)
    assert model.predict(x.to_numpy()).tolist() == result.transform(TEST)["label__class"].tolist()
    importances = permutation_importance(model, x, y, n_repeats=2, random_state=0).importances_mean
    assert importances[2] < importances[:2].min() / 2
    calibrated = CalibratedClassifierCV(model, cv=2).fit(x, y)
    assert calibrated.score(x, y) > model.score(x, y) - 0.05
    joblib.dump((calibrated, x), tmp_path / "m")
    script = "import joblib, sys; m, x = joblib.load(sys.argv[1]); print(m.predict_proba(x)[0, 0])"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m"])
    assert float(printed.split()[-1]) == pytest.approx(calibrated.predict_proba(x)[0, 0], rel=1e-4)


def test_a_regressor_takes_a_column_of_arrays_as_a_matrix(backend, tmp_path):
    x = TEST[FEATURES].to_numpy()
    table, point = (
        pd.DataFrame({"features": list(x), "label": x[:, 0]}),
        {"width": 8, "batch_size": 16},
    )
    result = GridSearch(backend, tmp_path, lambda p: build(p, 1), point, 3, verbose=0).fit(table)
    model = result.to_sklearn()
    assert is_regressor(model)
    np.testing.assert_allclose(model.predict(x), result.transform(table)["label__output"])
    assert model.score(x, x[:, 0]) > 0.8
