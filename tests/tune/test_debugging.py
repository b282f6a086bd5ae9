"""Reaching a trial with a debugger: `debug`, and the replay of one that failed."""

import sys
from bdb import BdbQuit
from pathlib import Path

import pytest

from cerebro.errors import ConfigError, SearchFailed
from cerebro.tune import GridSearch, KFold, hp_choice, load_result
from tests.linear import linear
from tests.models import make_table, search


def failing(params):
    def check(model, epoch, logs):
        if epoch == params["epoch"]:
            raise ZeroDivisionError(f"at {logs['val_loss']}")

    return linear({"lr": 0.1 / params.get("divisor", 1)}, on_epoch_end=check)


@pytest.mark.parametrize("validation", [0.25, KFold(2)])
def test_debug_takes_a_few_steps_here_and_stores_nothing(
    numpy_backend, tmp_path, monkeypatch, validation
):
    def build(params):
        breakpoint(params)
        return linear(params, on_train_end=lambda model: breakpoint("end"))

    stops, space = [], {"lr": hp_choice([0.1, 0.2]), "width": hp_choice([1, 2])}
    monkeypatch.setattr(sys, "breakpointhook", stops.append)
    grid = GridSearch(numpy_backend, tmp_path / "store", build, space, 3, validation=validation)
    logs = grid.debug(make_table(4000), {"width": 5})
    assert stops == [{"lr": 0.1, "width": 5}, "end"]
    assert logs["val_loss"] > 0 < logs["train_loss"]
    assert not Path(tmp_path / "store").exists()
    with pytest.raises(ConfigError, match="widht"):
        grid.debug(make_table(), {"widht": 5})


def test_a_debugger_on_a_worker_points_to_debug(numpy_backend, prepared):
    def build(params):
        raise BdbQuit

    with pytest.raises(SearchFailed, match=r"no terminal for a debugger\. Call search\.debug"):
        search(numpy_backend, prepared, build)


@pytest.mark.parametrize("validation", [0.25, KFold(2)])
def test_a_failed_trial_is_replayed_up_to_its_very_error(numpy_backend, store, validation):
    space = hp_choice([{"epoch": 0}, {"epoch": 1}, {"epoch": 9, "divisor": 0}, {"epoch": 9}])
    result = search(numpy_backend, store, failing, space, 2, make_table(), validation=validation)
    for trial in result.trials[:3]:
        with pytest.raises(ZeroDivisionError) as caught:
            result.replay(trial.id)
        assert trial.error.endswith(f"ZeroDivisionError: {caught.value}")
    with pytest.warns(UserWarning, match="has passed the place where it failed"):
        load_result(store, result.name, linear).replay(0)
