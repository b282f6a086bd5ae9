"""Real workers, with states so large that they are written and fetched during other hops."""

import errno
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from cerebro.backend import LocalBackend
from cerebro.driver.deleter import Deleter
from cerebro.errors import StoreError
from cerebro.events import HopFinished, HopLost, TrialRewound
from cerebro.parallel.settings import DataParallel
from cerebro.storage import checkpoint_files, retry
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.volumes.local import LocalVolume
from cerebro.tune import hp_choice
from tests import faults
from tests.linear import assert_same_weights, assert_sequential, linear, native
from tests.models import search

pytestmark = pytest.mark.slow

TWO = {"lr": hp_choice([0.1, 0.01])}


def large(params, **overrides):
    """Its optimizer has an array that no step uses, but that every hop must carry."""
    estimator = linear(params, **overrides)
    estimator.velocity.append(np.arange(checkpoint_files.LARGE_BYTES // 4 + 1, dtype="f4"))
    return estimator


def harming(folder, in_write, in_hop):
    """A builder for one worker, which builds trial 1 while it writes trial 0's first training.

    When both are under way, the write calls `in_write`, and the hop `in_hop`. That happens once.
    """
    mark = Path(folder, "struck")

    def hold_up_writes(model, epoch, batch):
        if not mark.exists():
            mark.touch()
            real, LocalVolume.meeting = LocalVolume.write, threading.Barrier(2)

            def write(volume, path, content):
                if "/trials/0/" in path:
                    LocalVolume.meeting.wait()
                    in_write()
                real(volume, path, content)

            LocalVolume.write, retry.BACK_OFF_S = write, ()

    def build(params):
        if hasattr(LocalVolume, "meeting"):
            LocalVolume.meeting.wait()
            in_hop()
        return large(params, on_batch_end=hold_up_writes)

    return build


def wait_for_ever():
    threading.Event().wait()


def nothing():
    pass


@pytest.mark.parametrize("every", ["hop", "epoch"])
def test_trials_that_share_their_workers_with_writes_are_exact(numpy_backend, prepared, every):
    space = {"lr": hp_choice([0.3, 0.2, 0.1, 0.03, 0.01])}
    result = search(numpy_backend, prepared, large, space, name="s", checkpoint_every=every)
    assert_sequential(result, linear, prepared)
    hops = faults.journalled(prepared, "s", HopFinished)
    validations = [hop.outcome.checkpoint for hop in hops if hop.kind == "validate"]
    assert all(Path(c.variables).stem != Path(c.sidecar).stem for c in validations)
    assert len(list(Path(prepared.runs_path).glob("s/trials/*/*.safetensors"))) == 5


def test_a_team_trains_on_workers_that_are_still_writing(numpy_backend, prepared):
    def build(params):
        parallel = DataParallel("average") if params["lr"] == 0.1 else None
        return params["make"](params, data_parallel=parallel)

    def weights(make):
        space = {"lr": hp_choice([0.1, 0.2, 0.3]), "make": make}
        result = search(numpy_backend, prepared, build, space, visit_order="fixed")
        return map(native, result.trials)

    for one, other in zip(weights(large), weights(linear), strict=True):
        assert_same_weights(one, other)


def test_a_kill_in_a_write_costs_two_hops_and_counts_against_the_one_computing(prepared, tmp_path):
    build = harming(tmp_path, faults.kill, wait_for_ever)
    result = search(LocalBackend(1), prepared, build, TWO, name="s")
    assert [lost.trial for lost in faults.journalled(prepared, "s", HopLost)] == [1]
    assert faults.journalled(prepared, "s", TrialRewound) == []
    assert_sequential(result, linear, prepared)


def test_a_refused_write_ends_the_run_and_the_next_goes_on(prepared, tmp_path):
    def refuse():
        raise OSError(errno.ENOSPC, "refused on purpose")

    build = harming(tmp_path, refuse, nothing)
    with pytest.raises(StoreError, match=r"Could not write .*trials/0/.*refused on purpose"):
        search(LocalBackend(1), prepared, build, TWO, name="s")
    hops = faults.journalled(prepared, "s", HopFinished)
    assert [hop.kind for hop in hops if hop.trial == 0] == ["begin"]
    result = search(LocalBackend(1), prepared, build, TWO, name="s")
    assert faults.journalled(prepared, "s", TrialRewound) == []
    assert_sequential(result, linear, prepared)


@pytest.mark.parametrize(
    ("in_write", "in_hop", "culprit", "where"),
    [
        (wait_for_ever, nothing, 0, "was writing its checkpoint"),
        (wait_for_ever, lambda: re.match(r"(a+)+$", "a" * 99 + "b"), 1, "in build"),
    ],
    ids=["the write hangs", "the next hop holds the GIL"],
)
def test_a_timeout_fails_only_the_trial_that_hangs(
    prepared, tmp_path, in_write, in_hop, culprit, where
):
    build = harming(tmp_path, in_write, in_hop)
    trials = search(LocalBackend(1), prepared, build, TWO, hop_timeout_s=4).trials
    assert "ran for over hop_timeout_s=4 s" in trials[culprit].error
    assert where in trials[culprit].error
    assert trials[1 - culprit].status == "completed"


def test_a_refused_deletion_is_raised_by_the_time_the_loop_ends(store, monkeypatch):
    def refuse(volume, path):
        raise PermissionError(path)

    monkeypatch.setattr(LocalVolume, "delete", refuse)
    deleter = Deleter(SearchFolder(store, "s"))
    with pytest.raises(StoreError, match=r"Could not delete .*old"), deleter:
        deleter.delete("old")
