"""An extension leaves what was finished, while it runs and if it fails."""

import time

import pytest

from cerebro.tracking import Logger
from cerebro.tune import GridSearch, KFold, hp_choice, load_result
from tests.linear import assert_same_weights, assert_sequential, linear, native
from tests.models import make_table, search


@pytest.fixture
def build(tmp_path):
    def end_epoch(model, epoch, logs):
        if epoch == 3 and not (tmp_path / "mended").exists():
            raise ValueError("in the fourth epoch")

    return lambda params: linear(params, on_epoch_end=end_epoch)


def assert_kept(trial, earlier, model):
    assert (trial.score, trial.history, trial.visits) == (
        earlier.score,
        earlier.history,
        earlier.visits,
    )
    assert trial.status == "stopped"
    assert "failed, so it keeps the model" in trial.error
    assert "ValueError: in the fourth epoch" in trial.error
    assert_same_weights(native(trial), model)


def test_a_search_that_is_run_with_more_epochs(numpy_backend, prepared, build, tmp_path, caplog):
    first = search(numpy_backend, prepared, build, name="s").best_trial
    model = native(first)
    for _ in range(2):
        caplog.clear()
        assert_kept(
            search(numpy_backend, prepared, build, epochs=4, name="s").best_trial, first, model
        )
        assert "The extension of 1 trial failed" in caplog.text
    assert_kept(load_result(prepared, "s").best_trial, first, model)
    (tmp_path / "mended").touch()
    result = search(numpy_backend, prepared, build, epochs=5, name="s")
    assert (result.best_trial.error, len(result.best_trial.visits)) == (None, 5)
    assert_sequential(result, linear, prepared)
    assert len(prepared.folders(f"{prepared.runs_path}/s/trials/0")) == 1


def test_an_extended_trial_and_the_parent_of_a_clone(numpy_backend, prepared, build):
    space = {"lr": hp_choice([0.1, 0.2])}
    live = GridSearch(numpy_backend, prepared, build, space, 2, shuffle=False, verbose=0).start()
    first = live.result().trials
    models = [native(trial) for trial in first]
    clone = live.clone(0, epochs=2)
    for trial in first:
        live.extend(trial.id, 2)
    trials = live.result().trials
    assert trials[clone].status == "failed"
    for kept in zip(trials, first, models, strict=False):
        assert_kept(*kept)


@pytest.mark.parametrize("validation", [0.25, KFold(2)])
def test_finished_models_stay_reachable_during_an_extension_and_after_its_interruption(
    numpy_backend, store, validation
):
    space, table, seen = {"lr": hp_choice([0.1, 0.2])}, make_table(), []

    def run(epochs, **options):
        options |= {"name": "s", "validation": validation}
        return search(numpy_backend, store, linear, space, epochs, table, **options)

    def outcome(result):
        outputs = [model.transform(table)["label__output"] for model in result.get_all_models()]
        history = result.get_best_model().getHistory()
        return result.best_trial.id, result.best_score, history, [list(each) for each in outputs]

    class Interrupt(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            seen.append(outcome(load_result(store, "s")))
            if epoch == 3:
                raise KeyboardInterrupt

    finished = outcome(run(2))
    with pytest.raises(KeyboardInterrupt):
        run(9, loggers=[Interrupt()])
    assert [*seen, outcome(load_result(store, "s"))] == [finished] * (len(seen) + 1)
    assert len(run(9).get_best_model().getHistory()["val_loss"]) == 9


def test_a_step_of_the_clock_spends_none_of_the_time_budget(numpy_backend, prepared, monkeypatch):
    class Step(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            monkeypatch.setattr(time, "time", lambda before=time.time: before() + 86_400)

    options = {"name": "s", "time_budget_s": 3600}
    search(numpy_backend, prepared, linear, loggers=[Step()], **options)
    result = search(numpy_backend, prepared, linear, epochs=4, **options)
    assert (result.status, len(result.best_trial.visits)) == ("completed", 4)


def test_an_extension_keeps_the_epochs_that_the_first_run_expected_of_a_shape(
    numpy_backend, prepared
):
    space = {"lr": hp_choice([0.1, 0.01, 0.001])}
    for epochs in (2, 3):
        result = search(numpy_backend, prepared, linear, space, epochs, name="grown")
        assert result._state.settings.epochs_per_shape == 6
