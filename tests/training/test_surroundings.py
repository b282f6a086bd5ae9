"""No trial changes another through the process that they share, nor is it hindered there."""

import functools
import importlib
import os
import sys
import time

import psutil
import pytest

from cerebro.backend import LocalBackend
from cerebro.tune import hp_choice
from tests.linear import linear
from tests.models import search

RATES = {"lr": hp_choice([0.1, 0.2, 0.3])}
CHOSEN = {}


@functools.cache
def load():
    return []


class Reader:
    def read(self):
        return CHOSEN["lr"]


@pytest.fixture
def late_module(tmp_path, monkeypatch):
    (tmp_path / "late_options.py").write_text("RATES = []\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("late_options")
    del sys.modules["late_options"]


def seen_by_each(backend, store, build):
    return [trial.history["seen"] for trial in search(backend, store, build, RATES, 2).trials]


def noting(params, look):
    return linear(params, on_epoch_end=lambda model, epoch, logs: logs.update(seen=look()))


def test_each_trial_has_its_own_cached_loader(numpy_backend, prepared):
    def build(params):
        loader = load
        loader().append(params["lr"])
        return noting(params, lambda: sum(loader()))

    assert seen_by_each(numpy_backend, prepared, build) == [[0.1] * 2, [0.2] * 2, [0.3] * 2]


def test_a_model_that_is_built_again_gets_no_other_models_cached_object(numpy_backend, prepared):
    def build(params):
        estimator = linear(params)
        load().append(params["lr"])
        return estimator

    result = search(numpy_backend, prepared, build, RATES, 1)
    result.replay(0)
    result.replay(1)
    assert load() == [0.2]
    load.cache_clear()


def test_each_trial_has_its_own_module_that_a_function_imports(
    numpy_backend, prepared, late_module
):
    def rates():
        import late_options

        return late_options.RATES

    def build(params):
        rates().append(params["lr"])
        return noting(params, lambda: sum(rates()))

    assert seen_by_each(numpy_backend, prepared, build) == [[0.1] * 2, [0.2] * 2, [0.3] * 2]


def test_a_class_has_each_trials_own_attributes_and_globals(numpy_backend, prepared):
    def build(params):
        CHOSEN["lr"] = params["lr"]
        if params["lr"] == 0.1:
            Reader.extra = 1
        return noting(params, lambda: Reader().read() + getattr(Reader, "extra", 0))

    assert seen_by_each(numpy_backend, prepared, build) == [[1.1] * 2, [0.2] * 2, [0.3] * 2]


@pytest.mark.parametrize(
    ("end", "status"), [(lambda: sys.exit(3), 3), (lambda: 1 / 0, 1), (lambda: None, 0)]
)
def test_a_fork_ends_as_in_any_process(numpy_backend, prepared, end, status):
    def build(params):
        if child := os.fork():
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status
        else:
            sys.stdout.write("from the fork\n")
            end()
        return linear(params)

    result = search(numpy_backend, prepared, build, {"lr": 0.1}, 1, hop_timeout_s=60)
    assert result.trials[0].error is None


@pytest.mark.slow
def test_a_fork_does_not_outlive_its_backend(prepared, tmp_path):
    def build(params):
        if not (child := os.fork()):
            time.sleep(120)
        (tmp_path / "pid").write_text(str(child))
        return linear(params)

    with LocalBackend(1) as backend:
        search(backend, prepared, build, {"lr": 0.1}, 1)
        fork = psutil.Process(int((tmp_path / "pid").read_text()))
    psutil.wait_procs([fork], 3)
    assert not fork.is_running() or fork.status() == psutil.STATUS_ZOMBIE


def test_a_builder_may_write_bytes_to_its_output(prepared, capsys):
    def build(params):
        for piece in (b"gr\xc3", b"\xbcn\n"):
            sys.stdout.buffer.write(piece)
        return linear(params)

    with LocalBackend(1) as backend:
        search(backend, prepared, build, {"lr": 0.1}, 1, verbose=1)
    assert "grün" in "".join(capsys.readouterr())
