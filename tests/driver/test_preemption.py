"""Drivers are stopped and killed, and their searches go on."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cerebro.errors import ConfigError, Preempted
from cerebro.events import HopFinished, TrialRewound
from cerebro.storage.search_folder import search_names
from cerebro.tracking import Logger
from cerebro.tune import GridSearch, hp_choice, load_result
from tests import faults
from tests.linear import (
    assert_same_weights,
    assert_sequential,
    decaying,
    fit_with_hooks,
    linear,
    native,
)
from tests.models import search

SPACE = {"lr": hp_choice([0.1, 0.01])}
# It has no __main__ guard, and it hangs once both trials are under way.
SCRIPT = """
import sys, time
from cerebro.backend import LocalBackend
from cerebro.tracking import Logger
from tests.driver.test_preemption import SPACE, decaying, search

class Hang(Logger):
    def on_epoch_end(self, trial, epoch, logs):
        if epoch == 1:
            print("hanging", flush=True)
            time.sleep(600)

search(LocalBackend(2), sys.argv[1], decaying, SPACE, 4, name="s", loggers=[Hang()])
"""


class Interrupt(Logger):
    def __init__(self, number):
        self.number = number

    def on_epoch_end(self, trial, epoch, logs):
        os.kill(os.getpid(), self.number)


def test_a_killed_driver_takes_its_workers_and_the_next_one_goes_on(numpy_backend, prepared):
    command = [sys.executable, "-c", SCRIPT, prepared.prefix_path]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert driver.stdout.readline() == "hanging\n"
            with pytest.raises(ConfigError, match=f"already running, in process {driver.pid}"):
                search(numpy_backend, prepared, decaying, SPACE, 4, name="s")
        finally:
            driver.kill()
    before = faults.journalled(prepared, "s", HopFinished)
    assert faults.still_alive({hop.place.pid for hop in before}) == []
    assert load_result(prepared, "s").status == "paused"

    result = search(numpy_backend, prepared, decaying, SPACE, 4, name="s")
    hops = faults.journalled(prepared, "s", HopFinished)
    assert hops[: len(before)] == before
    assert sum(hop.kind == "train" for hop in hops) == 2 * 4 * 2
    for trial in result.trials:
        assert_same_weights(native(trial), fit_with_hooks(decaying, trial, prepared))


def test_sigterm_and_ctrl_c_store_the_search_and_an_unnamed_one_finds_itself(
    numpy_backend, prepared, caplog
):
    def fit(*loggers):
        options = {"shuffle": False, "verbose": 0, "checkpoint_every": "epoch", "loggers": loggers}
        return GridSearch(
            numpy_backend, prepared, linear, SPACE, 3, **options
        ).fit_on_prepared_data()

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Preempted, match=r'stored as "grid-.*Run it again to resume'):
        fit(Interrupt(signal.SIGTERM))
    assert signal.getsignal(signal.SIGTERM) == handler
    with pytest.raises(KeyboardInterrupt):
        fit(Interrupt(signal.SIGINT))
    assert "Run it again to resume" in caplog.text

    result = fit()
    assert search_names(prepared) == [result.name]
    assert faults.journalled(prepared, result.name, TrialRewound) == []
    assert_sequential(result, linear, prepared)
