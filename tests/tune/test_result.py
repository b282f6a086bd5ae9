import pickle
import random
import re
import shutil
import threading
from functools import partial

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from cerebro_numpy import Linear

from cerebro.errors import ConfigError, DataError
from cerebro.storage import LocalStore
from cerebro.storage.store import opened
from cerebro.tracking import Logger
from cerebro.tune import hp_choice, load_result
from tests.linear import assert_same_weights, linear, native
from tests.models import features, make_table, search, tiny


class NotFinite(Linear):
    """It learns as well as any, but its loss is not finite."""

    def losses(self, predicted, y):
        return super().losses(predicted, y) + np.nan


def build(params):
    if params["kind"] == "bug":
        raise ValueError("no such layer")
    if params["kind"] == "nan":
        return linear({}, model=NotFinite(seed=1))
    return linear({"lr": {"slow": 1e-5, "good": 0.5}[params["kind"]]})


def build_in_keras(params):
    if params["kind"] == "nan":
        loss = keras.losses.binary_crossentropy
        return tiny({}, metrics=["accuracy"], loss=lambda y, p: loss(y, p) + float("nan"))
    return tiny({"lr": 0.5}, metrics=["accuracy"])


def odd_table():
    return make_table().assign(label=lambda t: t["label"] == 1, odd=[object()] * 200)


class Recorder(Logger):
    def __init__(self):
        self.heard = []

    def on_search_begin(self, name):
        self.heard.append(name)

    def on_trial_begin(self, trial):
        self.heard.append((trial.id, "begin"))

    def on_epoch_end(self, trial, epoch, logs):
        assert (
            logs == {name: values[epoch] for name, values in trial.history.items()} or trial.error
        )
        self.heard.append((trial.id, epoch))

    def on_trial_end(self, trial):
        self.heard.append((trial.id, trial.status))

    def on_search_end(self, result):
        self.heard.append(result)


class Broken(Logger):
    def on_epoch_end(self, trial, epoch, logs):
        raise RuntimeError("the dashboard is down")


@pytest.fixture(scope="module")
def searched(numpy_backend, tmp_path_factory):
    store, recorder = LocalStore(tmp_path_factory.mktemp("store")), Recorder()
    space = {"kind": hp_choice(["nan", "slow", "bug", "good"]), "sizes": (1, [2.5, None])}
    options = {"evaluation_metric": "accuracy", "name": "s", "loggers": [Broken(), recorder]}
    return search(numpy_backend, store, build, space, data=odd_table(), **options), store, recorder


@pytest.fixture(scope="module")
def searched_in_keras(backend, tmp_path_factory):
    store = LocalStore(tmp_path_factory.mktemp("store"))
    space = {"kind": hp_choice(["nan", "good"]), "sizes": (1, [2.5, None])}
    options = {"evaluation_metric": "accuracy", "name": "s"}
    return search(backend, store, build_in_keras, space, data=odd_table(), **options), store


@pytest.fixture
def result(searched):
    return searched[0]


def test_the_most_accurate_model_wins_and_a_nan_loss_never_does(result):
    assert [t.status for t in result.trials] == ["failed", "completed", "failed", "completed"]
    assert result.best_params == {"kind": "good", "sizes": (1, [2.5, None])}
    assert result.best_trial.score == result.get_history()["val_accuracy"][-1] > 0.8
    assert result.trials[0].history["val_accuracy"][0] > result.trials[1].score
    assert result.trials[0].score is None


def test_a_nan_loss_in_keras_fails_its_trial(searched_in_keras):
    diverged, good = searched_in_keras[0].trials
    assert (diverged.status, diverged.score, good.status) == ("failed", None, "completed")
    assert [len(trial.history["val_accuracy"]) for trial in (diverged, good)] == [1, 2]
    assert good.score == good.history["val_accuracy"][-1] > 0.8


def test_a_bug_fails_its_trial_with_the_users_traceback(result):
    error = result.trials[2].error
    assert 'raise ValueError("no such layer")' in error
    assert "cerebro/" not in error.replace(__file__, "")
    with pytest.raises(ConfigError, match="Trial 2 is failed"):
        result.trials[2].keras()


def test_every_trial_is_listed(result):
    assert set(result.get_history()) == {"train_loss", "val_loss", "train_accuracy", "val_accuracy"}
    assert result.get_all_model_history()[3] == result.get_best_model().getHistory()
    assert [model.params["kind"] for model in result.get_all_models()] == ["slow", "good"]
    assert result.to_pandas()[["id", "kind", "epochs"]].to_numpy().tolist()[:2] == [
        [3, "good", 2],
        [1, "slow", 2],
    ]


def test_a_logger_hears_everything_in_order_whatever_another_does(searched):
    result, _, recorder = searched
    assert (recorder.heard[0], recorder.heard[-1]) == ("s", result)
    assert [[what for id, what in recorder.heard[1:-1] if id == n] for n in range(4)] == [
        ["begin", 0, "failed"],
        ["begin", 0, 1, "completed"],
        ["begin", "failed"],
        ["begin", 0, 1, "completed"],
    ]


def test_a_moved_store_opens_without_the_builder_and_without_unpickling(
    searched_in_keras, tmp_path, monkeypatch
):
    result, store = searched_in_keras
    moved = shutil.copytree(store.prefix_path, tmp_path / "moved")

    def refuse(real, *arguments):
        # The warm backend's threads go on reading their workers' heartbeats.
        if not threading.current_thread().name.startswith("cerebro-worker"):
            pytest.fail("unpickled")
        return real(*arguments)

    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, partial(refuse, getattr(pickle, name)))
    loaded = load_result(moved, "s")
    assert loaded.trials[1:] == result.trials[1:]
    assert isinstance(loaded.keras(), keras.Model)
    assert_same_weights(loaded.keras(), result.keras())
    with pytest.raises(ConfigError, match="no store with searches at"):
        load_result(tmp_path / "misspelt", "s")
    with pytest.raises(ConfigError, match=r'no search named "ss". Did you mean "s"'):
        load_result(moved, "ss")


def test_a_loaded_result_has_the_same_trials_and_model(searched):
    result, store, _ = searched
    loaded = load_result(store, "s")
    assert loaded.trials[1:] == result.trials[1:]  # the first has NaN in its history
    assert_same_weights(native(loaded.best_trial), native(result.best_trial))
    with pytest.raises(ConfigError, match='a model of "numpy", not of "keras"'):
        loaded.keras()


def test_replay_leaves_the_callers_random_state_alone(searched_in_keras):
    result, store = searched_in_keras
    before = random.getstate()
    assert_same_weights(load_result(store, "s", build_in_keras).replay(1), result.keras())
    assert random.getstate() == before


def test_transform_returns_the_kind_of_table_that_it_was_given(searched_in_keras, tmp_path):
    result, _ = searched_in_keras
    table = make_table(1100, seed=9).set_axis(np.arange(1100)[::-1] // 2)
    expected = result.keras().predict(features(table), verbose=0)[:, 0]
    table.to_parquet(tmp_path / "rows.parquet", index=False)
    frame = result.transform(table)
    assert list(table) == ["features", "label"]
    pd.testing.assert_index_equal(frame.index, table.index)
    others = result.transform(pa.table(table)), result.transform(tmp_path / "rows.parquet")
    for predicted in (frame, *(other.to_pandas() for other in others)):
        np.testing.assert_allclose(predicted["label__output"], expected, rtol=1e-5)
        assert predicted["label__class"].tolist() == (expected > 0.5).tolist()
        assert predicted["label__class"].dtype == bool
    assert list(result.transform(table[:0])) == list(frame)


def test_transform_refuses_rows_unlike_those_trained_on(result):
    with pytest.raises(DataError, match=r"shape \(3,\), but the model was trained on \(4,\)"):
        result.transform(pd.DataFrame({"features": [[1, 2, 3]]}))
    with pytest.raises(DataError, match="NaN or infinite value in 1 of 1 rows"):
        result.transform(pd.DataFrame({"features": [[1, 2, 3, np.nan]]}))
    with pytest.raises(ConfigError, match='a distinct name for each of "label__output"'):
        result.set_output_columns(["a", "b"])


def test_tensorboards_logs_are_written_by_default(searched):
    store = opened(searched[1])
    assert store.folders(f"{store.runs_path}/logs/s") == ["0", "1", "2", "3"]


def test_the_plots_show_the_trials(result):
    train, val = result.plot_curves().axes
    assert (train.get_title(), val.get_title()) == ("train_accuracy", "val_accuracy")
    assert list(val.lines[0].get_ydata()) == result.get_history()["val_accuracy"]
    (kinds,) = result.plot_params().axes
    assert [label.get_text() for label in kinds.get_xticklabels()] == ["good", "slow"]
    assert kinds.collections[0].get_offsets().tolist() == [
        [1, result.trials[1].score],
        [0, result.trials[3].score],
    ]
    assert len(result.plot_timeline().axes[0].get_yticklabels()) == 2
    assert result.plot_curves("loss")._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ConfigError, match='No trial has logged "los"'):
        result.plot_curves("los")


def test_it_displays_as_a_ranked_table(result):
    assert re.findall(r"<tr><td>(\d)", result._repr_html_())[:2] == ["3", "1"]


@pytest.mark.slow
def test_no_keras_file_is_stored_that_would_load_as_another_model(backend, prepared):
    def build(params):
        class Scale(keras.layers.Layer):
            factor = 1.0

            def call(self, x):
                return x * self.factor

        scale = Scale()
        scale.factor = params["factor"]
        layers = [keras.Input((4,)), scale, keras.layers.Dense(1, "sigmoid")]
        return tiny(params, model=keras.Sequential(layers))

    result = search(backend, prepared, build, {"factor": hp_choice([1.0, 3.0])}, 1)
    files = [trial._model._artifact.members[0].model_file for trial in result.trials]
    assert [file is not None for file in files] == [True, False]
    assert result.trials[1].keras().layers[0].factor == 3
