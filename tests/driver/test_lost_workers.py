"""Real processes are killed, frozen and cut off."""

import os
import sys
import time

import pytest

from cerebro.backend import LocalBackend, SparkBackend
from cerebro.errors import SearchFailed
from cerebro.events import HopFinished, HopLost
from cerebro.tune import hp_choice
from tests import faults
from tests.linear import assert_sequential, linear
from tests.models import search, tiny


@pytest.mark.slow
def test_spark_workers_that_die_freeze_or_drop_out_cost_only_their_hops(spark, prepared, tmp_path):
    plan = {0: faults.kill, 1: faults.freeze, 2: faults.drop_connection, 3: lambda: time.sleep(6)}

    def build(params):
        strike = faults.numpy_striker(tmp_path, plan)
        return linear(params, on_batch_end=strike if params["lr"] > 0.05 else None)

    backend, space = SparkBackend(spark, heartbeat_timeout=4), {"lr": hp_choice([0.1, 0.01])}
    result = search(backend, prepared, build, space, 4, name="s", checkpoint_every="epoch")

    reasons = [event.reason for event in faults.journalled(prepared, "s", HopLost)]
    assert [reason.split()[:3] for reason in reasons] == [
        ["was", "killed", "by"],
        ["sent", "no", "heartbeat"],
        ["dropped", "its", "connection."],
    ], "the slow hop is not among the lost"
    hops = faults.journalled(prepared, "s", HopFinished)
    assert any(hop.partition != hop.place.worker for hop in hops), "nobody stood in"
    assert faults.still_alive(faults.victims(tmp_path)) == []
    assert_sequential(result, linear, prepared)


def test_a_dropped_connection_is_named_whichever_thread_meets_it_first(prepared, tmp_path):
    def drop_while_the_listening_thread_is_slow():
        leave = os._exit
        os._exit = lambda status: (time.sleep(1), leave(status))
        faults.drop_connection()

    def build(params):
        strike = faults.numpy_striker(tmp_path, {0: drop_while_the_listening_thread_is_slow})
        return linear(params, on_batch_end=strike)

    search(LocalBackend(1), prepared, build, {"lr": hp_choice([0.1])}, 1, name="s")

    (lost,) = faults.journalled(prepared, "s", HopLost)
    assert lost.reason == "dropped its connection."


@pytest.mark.slow
def test_a_trial_that_keeps_aborting_is_named_and_its_gpu_is_passed_on(
    prepared, tmp_path, monkeypatch
):
    def build(params):
        (tmp_path / f"gpu-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        return linear(params, on_epoch_end=lambda *_: params["abort"] and os.abort())

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "14,16")  # declared; no machine has so many
    space = {"abort": hp_choice([True, False])}
    result = search(LocalBackend(), prepared, build, space, name="s", max_retries=2)

    assert [trial.status for trial in result.trials] == ["failed", "completed"]
    assert "Trial 0 lost its worker 3 time(s)" in result.trials[0].error
    assert "signal 6" in result.trials[0].error
    kinds = (HopFinished, HopLost)
    holders, places = {}, set()  # two that are replaced at once may swap their GPUs
    for event in faults.journalled(prepared, "s", kinds):
        assert holders.setdefault(event.place.device, event.place) == event.place
        places.add(event.place)
        if isinstance(event, HopLost):
            del holders[event.place.device]
    assert len(places) > 2
    assert {place.device for place in places} == {"gpu:14", "gpu:16"}
    for place in places:
        assert f"gpu:{(tmp_path / f'gpu-{place.pid}').read_text()}" == place.device


@pytest.mark.slow
def test_workers_that_cannot_start_end_the_search_with_their_output(
    prepared, tmp_path, monkeypatch
):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('broken install')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    with pytest.raises(SearchFailed, match=r"(?s)No worker could be started.*broken install"):
        search(LocalBackend(1), prepared, tiny)
