"""One model with no search: `train`, `refit`, and a search as a stage of a pipeline."""

import re

import numpy as np
import pandas as pd
import pytest

import cerebro
from cerebro.errors import ConfigError, SearchFailed
from cerebro.keras import DataParallel
from cerebro.scheduling.model_record import Epoch, ModelRecord
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.storage.search_folder import SearchFolder, search_names
from cerebro.tune import GridSearch, hp_choice, hp_uniform, load_result, train
from cerebro.tune.refit import _epochs_of_weights
from tests.linear import assert_same_weights, fit_rows, linear, native
from tests.models import make_table, search, tiny
from tests.tables import partitions


def refitted(store):
    (name,) = [name for name in search_names(store) if name.startswith("refit-")]
    return SearchState.fold(SearchFolder(store, name).journal().read())


def test_refit_trains_the_winner_on_every_row(numpy_backend, store, capsys):
    table = make_table()
    result = search(numpy_backend, store, linear, {"lr": hp_choice([0.0, 0.1])}, data=table)
    model = result.refit(table)
    assert (model.params, list(model.getHistory())) == (
        {"lr": 0.1},
        ["train_loss", "train_accuracy"],
    )
    assert re.search(r"(?s)epoch 2: train_loss .*trial 0, no score", capsys.readouterr().out)

    state = refitted(store)
    stored = load_result(store, state.name).best_trial
    assert (stored.score, stored.val_rows, stored.history) == (None, None, model.getHistory())
    folder = store.absolute(state.layout.train.folder)
    rows = pd.concat(partitions(f"{folder}/train_data") + partitions(f"{folder}/val_data"))
    assert (len(rows), len(store.folders(store.absolute("data")))) == (200, 1)
    reference = linear(model.params)
    for part in (part for epoch in state.trials[0].epochs for part in epoch.trained):
        fit_rows(reference, rows[100 * part : 100 * part + 100])
    assert_same_weights(native(model), reference.model)
    with pytest.raises(ConfigError, match="refit needs the builder"):
        load_result(store, result.name).refit(table)


@pytest.mark.slow
def test_refit_stops_at_the_restored_epoch_and_keeps_the_searchs_rules(backend, store):
    def build(params, summary):
        import keras

        assert summary.rows in (150, 200)
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 2 else -0.1)
        stop = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        return tiny(params, callbacks=[schedule, stop], metrics=[keras.metrics.Recall(0.0)])

    table = make_table()
    table.loc[0, "label"] = np.nan
    result = search(
        backend, store, build, epochs=9, data=table, missing="drop", evaluation_metric="recall"
    )
    assert len(result.best_trial.visits) == 4
    stored = load_result(store, result.name, build)
    model = stored.refit(table, backend=backend, data_parallel=DataParallel("average"), verbose=0)
    assert len(model.getHistory()["train_loss"]) == 2
    assert refitted(store).trials[0].parallel == "average"


@pytest.mark.parametrize(
    ("rescored", "epochs"), [(0.46516409516, 2), (0.46518, 3), (0.5, 4), (0.9, 4), (None, 4)]
)
def test_the_restored_epoch_is_known_though_its_loss_was_summed_in_another_order(rescored, epochs):
    losses = [0.9, 0.46516415477, 0.46518, 0.9]
    model = ModelRecord(0, epochs=[Epoch(logs={"val_loss": v}) for v in losses])
    model.rescored = rescored and {"val_loss": rescored}
    assert _epochs_of_weights(TrialRecord(0, {}, {}, 4, 4, (model,))) == epochs


@pytest.mark.slow
def test_refit_of_a_copy_goes_through_its_ancestors(backend, store):
    def build(params, trial_id):
        def note(model, epoch, logs):
            logs["id"], logs["planned"] = trial_id, model.history.params["epochs"]
            model.stop_training = params["lr"] < 0.01 and epoch == 1

        return tiny(params, on_epoch_end=note)

    table, options = make_table(), {"verbose": 0, "tensorboard": False}
    live = GridSearch(backend, store, build, {"lr": hp_choice([0.0, 0.001])}, 9, **options).start(
        table
    )
    live.result()
    live.clone(1, {"lr": 0.1}, epochs=1)
    model = live.result().refit(table, verbose=0)
    assert (model.getHistory()["id"], model.getHistory()["planned"]) == ([1, 1, 2], [9, 9, 9])
    legs = [(trial.params, len(trial.epochs)) for trial in refitted(store).trials]
    assert legs == [({"lr": 0.001}, 2), ({"lr": 0.1}, 3)]
    assert (model.params, len(model.getHistory()["train_loss"])) == ({"lr": 0.1}, 3)
    assert load_result(store, refitted(store).name).best_params == {"lr": 0.1}


def test_train_gives_one_model_that_is_stored_like_a_search(numpy_backend, store):
    table = make_table()
    model = train(numpy_backend, store, linear, table, 3, verbose=0)
    assert (model.transform(table)["label__class"] == table["label"]).mean() > 0.8
    (name,) = search_names(store)
    assert name.startswith("train-")
    assert load_result(store, name).get_history() == model.getHistory()


@pytest.mark.slow
def test_a_search_is_a_stage_of_a_spark_pipeline(spark, numpy_backend, store, tmp_path):
    from pyspark.ml import Pipeline, PipelineModel
    from pyspark.ml.feature import VectorAssembler

    table = make_table()
    wide = pd.DataFrame(np.stack(table["features"]), columns=[*"abcd"]).assign(label=table["label"])
    frame = spark.createDataFrame(wide)
    grid = GridSearch(numpy_backend, store, linear, {"lr": hp_choice([0.0, 0.1])}, 3, verbose=0)
    stages = [VectorAssembler(inputCols=[*"abcd"], outputCol="features"), grid.to_spark()]
    fitted = Pipeline(stages=stages).fit(frame)
    assert fitted.stages[-1].result.best_params == {"lr": 0.1}
    fitted.save(str(tmp_path / "pipeline"))
    scored = PipelineModel.load(str(tmp_path / "pipeline")).transform(frame)
    assert scored.where("label = label__class").count() > 160


def test_train_says_that_its_builder_gets_no_parameters(numpy_backend, prepared):
    with pytest.raises(SearchFailed, match=r"KeyError: 'lr'\nWith no search space"):
        train(
            numpy_backend, prepared, lambda params: linear({}, lr=params["lr"]), None, 1, verbose=0
        )


def test_one_call_searches_a_grid_or_draws_trials(numpy_backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, options = make_table(), {"epochs": 1, "backend": numpy_backend, "verbose": 0}
    grid = cerebro.search(linear, {"lr": hp_choice([0.1, 0.01])}, table, name="s", **options)
    assert load_result("cerebro-runs", "s").trials == grid.trials
    space = {"lr": hp_uniform(0.01, 0.1)}
    drawn = cerebro.search(linear, space, table, trials=3, validation_data=table[:9], **options)
    assert (drawn.name[:4], [trial.val_rows for trial in drawn.trials]) == ("asha", [9] * 3)
    with pytest.raises(ConfigError, match="trials=20"):
        cerebro.search(linear, space, table, **options)
