"""An extension that fails leaves what was finished."""

import pytest

from cerebro.tune import GridSearch, hp_choice, load_result
from tests.linear import assert_same_weights, assert_sequential, linear, native
from tests.models import search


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
