"""The live handle, on real workers."""

import subprocess
import sys
import threading
import time

import pytest

from cerebro.errors import ConfigError, DataError, SearchFailed
from cerebro.tracking import Logger
from cerebro.tune import GridSearch, hp_choice, load_result
from tests import reference
from tests.faults import wait_until
from tests.linear import assert_same_weights, fit_per_partition, linear, native
from tests.models import make_table, stateful

SPACE = {"lr": hp_choice([0.1, 0.01])}


def grid(backend, store, builder=linear, space=SPACE, epochs=2, **options):
    options = {"shuffle": False, "verbose": 0, "name": "s", "tensorboard": False, **options}
    return GridSearch(backend, store, builder, space, epochs, **options)


def standings(live):
    return [(trial.status, len(trial.visits)) for trial in live.trials]


def test_steered_trials_are_sequential_training(numpy_backend, prepared):
    started = threading.Event()

    def build(params):
        return linear(params, dropout=0.0)  # a clone does not inherit its parent's random draws

    class Steer(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            started.wait()
            if (trial.id, epoch) == (0, 0):
                live.clone(0)
                live.stop(0)
                live.extend(1, 1)

    live = grid(numpy_backend, prepared, build, loggers=[Steer()]).start()
    started.set()
    result = live.result(120)
    assert standings(live) == [("stopped", 1), ("completed", 3), ("completed", 2)]
    assert (live.status, result.trials[2].parent) == ("completed", 0)

    assert live.add({"lr": 0.3}, epochs=1) == 3
    live.extend(0, 2)
    result = live.result(120)
    assert standings(live) == [
        ("completed", 3),
        ("completed", 3),
        ("completed", 2),
        ("completed", 1),
    ]
    assert load_result(prepared, "s").trials[3].params == {"lr": 0.3}
    for trial in result.trials:
        assert_same_weights(native(trial), fit_per_partition(build, trial, prepared))


def test_a_pause_outlasts_its_handle_and_fit_undoes_it(numpy_backend, store):
    table = make_table()
    live = grid(numpy_backend, store).start(table)
    live.pause()
    assert live.status == "paused"
    live.pause(1)
    with pytest.raises(TimeoutError, match="still paused"):
        live.result(0.2)
    assert wait_until(lambda: live._background.idle)

    again = grid(numpy_backend, store).start(table)
    assert wait_until(lambda: again.status == "paused")
    again.resume()
    assert wait_until(lambda: again._background.idle)
    assert (again.status, standings(again)) == ("paused", [("completed", 2), ("paused", 0)])
    assert "1 completed, 1 paused" in repr(again)
    assert [trial.status for trial in grid(numpy_backend, store).fit(table).trials] == [
        "completed"
    ] * 2
    assert live.result(10).status == "completed"
    grid(numpy_backend, store, epochs=3).fit(table)
    live.extend(0, 1)
    assert [len(trial.visits) for trial in live.result(120).trials] == [4, 3]


def test_a_paused_search_that_is_started_with_more_epochs_gets_them(numpy_backend, prepared):
    first = grid(numpy_backend, prepared, space={}, epochs=1).start()
    first.pause()
    assert wait_until(lambda: first._background.idle)
    again = grid(numpy_backend, prepared, space={}, epochs=3).start()
    again.resume()
    assert len(again.result(120).trials[0].visits) == 3


def test_a_second_search_queues_and_both_can_be_cancelled(numpy_backend, prepared):
    first = grid(numpy_backend, prepared, epochs=10_000).start()
    assert wait_until(lambda: any(trial.visits for trial in first.trials))
    second = grid(numpy_backend, prepared, name="t").start()
    assert wait_until(lambda: second.status == "queued")
    second.stop()
    with pytest.raises(SearchFailed, match="stopped before it began"):
        second.result(10)
    assert (first.status, second.status, second.trials) == ("running", "stopped", [])
    with pytest.raises(ConfigError, match='params has "rate"'):
        first.add({"rate": 1})
    first.stop()
    result = first.result(120)
    assert (result.status, result.best_trial.status) == ("stopped", "stopped")
    rerun = grid(numpy_backend, prepared, epochs=10_000).fit_on_prepared_data()
    assert rerun.trials == result.trials


def test_an_error_is_raised_by_result_and_by_actions(numpy_backend, store):
    live = grid(numpy_backend, store, label_columns=["absent"]).start(make_table())
    for use in (lambda: live.add({}), lambda: live.result(60), live.pause):
        with pytest.raises(DataError, match="absent"):
            use()
    assert live.status == "failed"


@pytest.mark.slow
def test_a_clone_gets_all_of_its_changes_or_fails(backend, prepared):
    def build(params):
        estimator = stateful(params)
        estimator.model.get_layer("base").trainable = not params["frozen"]
        return estimator

    live = grid(backend, prepared, build, {"lr": 0.01, "width": 8, "frozen": True}, 1).start()
    parent = live.result(120).keras()
    still, wider = live.clone(0, {"lr": 0.0}), live.clone(0, {"width": 9})
    thawed, fresh = live.clone(0, {"frozen": False}), live.clone(0, {"width": 9}, weights=False)
    result = live.result(240)
    trials = result.trials
    assert (
        trials[still].keras().layers[-1].kernel.numpy() == parent.layers[-1].kernel.numpy()
    ).all()
    assert "where it has (4, 8), the changed parameters make (4, 9)" in trials[wider].error
    assert (trials[thawed].keras().weights[0].numpy() != parent.weights[0].numpy()).any()
    assert_same_weights(trials[thawed].keras(), result.replay(thawed))
    assert_same_weights(
        trials[fresh].keras(), reference.fit_per_partition(build, trials[fresh], prepared)
    )


@pytest.mark.slow
def test_a_worker_stuck_in_a_stopped_trial_is_replaced(
    numpy_backend, prepared, tmp_path, monkeypatch
):
    def build(params):
        def hang(model, epoch, logs):
            if epoch == 1 and params["lr"] == 0.1:
                (tmp_path / "stuck").touch()
                time.sleep(1000)

        return linear(params, on_epoch_end=hang)

    monkeypatch.setattr("cerebro.driver.worker_group.ABANDONED_FOR_S", 1)
    live = grid(numpy_backend, prepared, build, epochs=30).start()
    assert wait_until((tmp_path / "stuck").exists)
    live.stop(0)
    live.result(240)
    assert standings(live) == [("stopped", 1), ("completed", 30)]


@pytest.mark.slow
def test_python_may_exit_during_a_search(prepared):
    script = f"""
from cerebro.backend import LocalBackend
from tests.tune.test_live import grid, wait_until
live = grid(LocalBackend(2), {prepared.prefix_path!r}, epochs=10_000).start()
wait_until(lambda: any(trial.visits for trial in live.trials))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0
    assert 'Its progress is stored as "s"' in ended.stderr
    assert any(trial.visits for trial in load_result(prepared, "s").trials)
