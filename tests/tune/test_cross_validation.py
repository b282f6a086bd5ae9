"""`KFold` through a whole search, with real workers."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cerebro_numpy import Linear
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cerebro.errors import ConfigError
from cerebro.events import HopLost
from cerebro.tracking import Logger
from cerebro.tune import KFold, PBTSearch, hp_choice, hp_loguniform, load_result
from cerebro.tune.result import get_journal
from tests import faults
from tests.linear import assert_same_weights, linear, native, native_folds
from tests.models import make_table, search
from tests.tables import rows_in

TABLE = make_table(240)


def crossed(backend, store, build=linear, space=None, epochs=3, data=TABLE, **options):
    return search(backend, store, build, space, epochs, data, validation=KFold(3), **options)


def assert_same_folds(one, other):
    for left, right in zip(native_folds(one), native_folds(other), strict=True):
        assert_same_weights(left, right)


def test_folds_are_in_the_tables_the_loggers_and_tensorboard(numpy_backend, store, capsys):
    heard = []

    class Epochs(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            heard.append((trial.id, epoch, logs["val_loss"]))

    space = {"lr": hp_choice([0.1, 0.001])}
    result = crossed(numpy_backend, store, space=space, name="s", verbose=1, loggers=[Epochs()])
    best, said = result.best_trial, capsys.readouterr().out
    assert [each[1:] for each in heard if each[0] == 0] == [*enumerate(best.history["val_loss"])]
    assert result.to_pandas()[["fold_0", "fold_1", "fold_2"]].iloc[0].tolist() == best.fold_scores
    assert "on 3 folds of 240 rows" in said
    assert " ".join(f"{score:#.3g}" for score in best.fold_scores) in said
    assert "trial 1, is behind the winner: on 240 validation rows" in said
    board = EventAccumulator(f"{store.runs_path}/logs/s/0").Reload()
    last = [board.Scalars(f"val_loss/fold_{n}")[-1].value for n in range(3)]
    assert last == pytest.approx(best.fold_scores)
    assert load_result(store, "s").trials[0].fold_scores == best.fold_scores
    assert result.compare(0, 1).difference == pytest.approx(best.score - result.trials[1].score)


def test_a_folds_summary_and_fills_come_from_its_own_training_rows(numpy_backend, store):
    def build(params, summary):
        model = Linear(1, seed=1)
        model.weights = [np.float32([[1]]), -summary["x"].mean.astype("f4")]
        return linear({"lr": 0}, model=model)

    x = np.random.default_rng(0).exponential(size=90)
    table = pd.DataFrame({"x": np.where(np.arange(90) % 9, x, np.nan), "label": [0, 1] * 45})
    options = {"feature_columns": ["x"], "missing": {"x": "mean"}}
    result = crossed(numpy_backend, store, build, epochs=1, data=table, **options)
    layout = get_journal(result)[1].layout
    for number, model in enumerate(native_folds(result.best_trial)):
        train, val = (rows_in(store, layout.of_fold(number).split(s)) for s in ("train", "val"))
        assert -model.weights[1][0] == pytest.approx(train["x"].mean())
        outputs = model.predict(val[["x"]].fillna(train["x"].mean()))
        loss = model.losses(outputs, val[["label"]].to_numpy()).mean()
        assert result.best_trial.fold_scores[number] == pytest.approx(loss, rel=1e-5)
    assert result.transform(table[:1])["label__output"][0] == pytest.approx(0.5, abs=1e-6)
    assert result.refit(table, verbose=0).transform(table[:1])["label__output"][0] == pytest.approx(
        0.5
    )


@pytest.mark.parametrize("checkpoint_every", ["hop", "epoch"])
def test_a_killed_worker_and_a_lost_cache_change_no_fold(
    numpy_backend, store, tmp_path, checkpoint_every
):
    def build(params):
        return linear(params, on_batch_end=faults.numpy_striker(tmp_path, {1: faults.kill}))

    options = {"visit_order": "fixed", "checkpoint_every": checkpoint_every}
    unbroken = crossed(numpy_backend, store, epochs=4, **options)
    crossed(numpy_backend, store, build, epochs=2, name="s", **options)
    assert [lost.fold is not None for lost in faults.journalled(store, "s", HopLost)][:1] == [True]
    shutil.rmtree(store.absolute("data"))
    extended = crossed(numpy_backend, store, build, epochs=4, name="s", **options)
    assert_same_folds(extended.best_trial, unbroken.best_trial)


def test_a_damaged_checkpoint_of_one_fold_is_trained_again(numpy_backend, store):
    options = {"visit_order": "fixed", "keep": "best"}
    first = crossed(numpy_backend, store, epochs=2, name="s", **options)
    folder, state = get_journal(first)
    faults.flip(Path(folder.path(state.trials[0].folds[1].epoch_checkpoint.variables)))
    extended = crossed(numpy_backend, store, epochs=3, name="s", **options)
    assert_same_folds(extended.best_trial, crossed(numpy_backend, store, **options).best_trial)


def test_a_fold_that_stops_early_counts_as_it_last_stood(numpy_backend, store):
    def build(params, summary):
        def stop(model, epoch, logs):
            model.stop_training = summary.rows == 161 and epoch == 1

        return linear(params, on_epoch_end=stop)

    result = crossed(numpy_backend, store, build, epochs=4, data=make_table(242))
    [trial], folds = result.trials, get_journal(result)[1].trials[0].folds
    assert sorted(len(fold.epochs) for fold in folds) == [2, 2, 4]
    assert trial.history["val_loss"][-1] == trial.score == pytest.approx(np.mean(trial.fold_scores))
    assert (trial.status, len(trial.visits)) == ("completed", 4)


def test_each_fold_of_a_child_goes_on_from_that_fold_of_its_parent(numpy_backend, store):
    options = {"validation": KFold(2), "visit_order": "fixed", "verbose": 0}
    space = {"lr": hp_loguniform(-9, -1)}
    result = PBTSearch(numpy_backend, store, linear, space, 3, 3, **options).fit(TABLE)
    child = next(trial for trial in result.trials if trial.parent is not None)
    for replayed, stored in zip(result.replay(child.id).folds, native(child).folds, strict=True):
        assert_same_weights(replayed, stored)


def test_a_search_cannot_be_resumed_with_other_folds_or_another_keep(numpy_backend, store):
    crossed(numpy_backend, store, epochs=1, name="s")
    with pytest.raises(ConfigError, match=r"validation \(was KFold\(3\), now KFold\(4\)\)"):
        search(numpy_backend, store, linear, None, 1, TABLE, validation=KFold(4), name="s")
    with pytest.raises(ConfigError, match=r"keep \(was last, now best\)"):
        crossed(numpy_backend, store, epochs=1, name="s", keep="best")


@pytest.mark.slow
def test_no_callback_cuts_a_refit_short(numpy_backend, store):
    def build(params, summary):
        def stop(model, epoch, logs):
            model.stop_training = summary.rows == len(TABLE)

        return linear(params, on_epoch_end=stop)

    final = crossed(numpy_backend, store, build).refit(TABLE, verbose=0)
    assert len(final.getHistory()["train_loss"]) == 3
