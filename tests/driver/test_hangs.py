"""Hops that never end."""

import logging
import re
import threading
import time

import pytest

from cerebro.backend import LocalBackend
from cerebro.driver import watchdog
from cerebro.events import HopLost
from cerebro.tune import hp_choice
from tests import faults
from tests.linear import assert_same_weights, fit_per_partition, linear, native
from tests.models import search

pytestmark = pytest.mark.slow


def wait_for_ever():
    threading.Event().wait()


def hold_pythons_lock():
    re.match(r"(a+)+$", "a" * 99 + "b")


def build(params):
    def end_epoch(model, epoch, logs):
        if epoch == 1 and params["hang"]:
            params["hang"]()

    return linear(params, on_epoch_end=end_epoch)


def test_a_timeout_fails_the_trial_with_its_stack_and_replaces_the_worker(prepared):
    space = {"hang": hp_choice([wait_for_ever, hold_pythons_lock, None])}
    result = search(LocalBackend(2), prepared, build, space, name="s", hop_timeout_s=4)
    assert [trial.status for trial in result.trials] == ["failed", "failed", "completed"]
    for trial in result.trials[:2]:
        assert "in epoch 1, ran for over hop_timeout_s=4 s" in trial.error
        assert f"in {trial.params['hang'].__name__}" in trial.error
    assert_same_weights(
        native(result.best_trial), fit_per_partition(linear, result.best_trial, prepared)
    )


def test_the_budget_abandons_a_hang_on_the_only_worker(prepared):
    with LocalBackend(1) as backend:
        search(backend, prepared, linear, epochs=1)  # so that the budget is not spent on starting
        result = search(backend, prepared, build, {"hang": wait_for_ever}, 9, time_budget_s=3)
    trial = result.best_trial
    assert (result.status, trial.status, len(trial.visits)) == ("stopped", "stopped", 1)
    assert_same_weights(native(trial), fit_per_partition(linear, trial, prepared))


def test_without_a_timeout_a_slow_hop_is_reported_with_its_stack_and_goes_on(
    numpy_backend, prepared, tmp_path, monkeypatch
):
    def wait_for_the_warning():
        while not (tmp_path / "warned").exists():
            time.sleep(0.05)

    def note(record):
        if re.search(r"(?s)far longer than expected.*in wait_for_the_warning", record.getMessage()):
            (tmp_path / "warned").touch()
        return True

    monkeypatch.setattr(watchdog, "LEAST_PATIENCE_S", 0)
    monkeypatch.setattr(logging.getLogger("cerebro"), "filters", [note])
    result = search(numpy_backend, prepared, build, {"hang": wait_for_the_warning}, name="s")
    assert result.best_trial.status == "completed"
    assert faults.journalled(prepared, "s", HopLost) == []
