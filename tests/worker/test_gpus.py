"""Choosing GPUs. None is needed: nvidia-smi is a script, and no framework starts CUDA."""

import os
import shutil
import subprocess
import sys

import pytest

from cerebro.backend import LocalBackend, predictors
from cerebro.backend.base import get_engine
from cerebro.backend.pool import Pool
from cerebro.events import HopFinished
from cerebro.worker import gpus
from tests.faults import journalled
from tests.models import search, tiny

needs_claims = pytest.mark.skipif(sys.platform != "linux", reason="claims need Linux")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", ()), ("-1", ()), ("3, 1", ("3", "1")), ("GPU-ab,-1,2", ("GPU-ab",))],
)
def test_cuda_visible_devices_is_honoured(monkeypatch, setting, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert gpus.visible_gpus() == expected


def test_otherwise_the_drivers_tool_is_asked_and_its_order_is_cudas(cards):
    cards(0, 0)
    assert gpus.visible_gpus() == ("0", "1")
    assert gpus.claim(["1"]).name == "1"
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


@pytest.mark.parametrize(
    ("visible", "addresses", "expected"),
    [
        ("1,2", ["0", "1"], ["1", "2"]),
        ("1,0", ["0", "1"], ["1", "0"]),
        ("GPU-a,GPU-b", ["1", "GPU-a"], ["GPU-b", "GPU-a"]),
        ("3", ["3"], ["3"]),  # the platform has narrowed the list to the task's own
    ],
)
def test_sparks_addresses_count_within_the_visible_gpus(monkeypatch, visible, addresses, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpus.list_granted(address)[0] for address in addresses] == expected


@needs_claims
@pytest.mark.parametrize("addresses", ["01", "10", "12", "21"])
def test_two_grants_get_two_cards_however_the_addresses_count(cards, monkeypatch, addresses):
    cards(0, 0, 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    assert {gpus.claim([address]).name for address in addresses} == {"1", "2"}


@pytest.mark.skipif(not shutil.which("cc"), reason="this machine has no C compiler")
def test_without_the_drivers_tool_its_library_is_asked(cards, tmp_path, monkeypatch):
    cards()
    source = "int cuInit(int f) { return 0; } int cuDeviceGetCount(int *n) { *n = 2; return 0; }"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert gpus.visible_gpus() == ("0", "1")
    assert gpus.claim(()).name == "0"


@pytest.mark.slow
def test_a_gpu_that_the_framework_cannot_use_is_not_reported(cards, prepared, caplog):
    cards(0)
    with LocalBackend(1) as backend:
        search(backend, prepared, tiny, epochs=1, name="s")
        report = backend.check(prepared, tiny)
    places = [hop.place for hop in journalled(prepared, "s", HopFinished)]
    assert {each.device[:4] for each in [*places, *report.workers]} == {"cpu:"}
    assert "tensorflow[and-cuda]" in caplog.text
    assert "tensorflow[and-cuda]" in report.faults[0]


@needs_claims
def test_processes_that_predict_with_no_grant_spread_and_do_not_crowd_out_workers(cards):
    cards(0, 0)
    seen = []
    for _ in range(3):
        gpus._claim_to_predict.cache_clear()  # as in a new process
        for _ in range(2):
            with gpus.show_only_gpu(()):
                seen.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert "".join(seen) == "001100"
    assert gpus.claim(()).name == "0"


@needs_claims
def test_workers_take_idle_gpus_first_and_share_only_when_all_are_taken(cards):
    cards(9000, 300, 0)
    assert [gpus.claim(()).name for _ in range(5)] == ["1", "2", "0", "1", "2"]


@needs_claims
def test_a_gpu_is_the_same_by_its_index_by_its_uuid_and_from_spark(cards, monkeypatch):
    first, second, third = cards(0, 0, 0)
    assert [gpus.claim(given).name for given in (["1"], ())] == ["1", "0"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{first[:12]},{second},{third}")
    assert gpus.claim(()).name == third


@needs_claims
def test_two_searches_on_one_machine_take_different_gpus(cards):
    cards(0, 0, 0, 0)
    pools = [Pool(get_engine(LocalBackend(workers)).plan(), {}) for workers in (1, 2)]
    try:
        first, second = (pool.subscribe() for pool in pools)
        devices = [news.get(timeout=120).link.place.device for news in (first, second, second)]
    finally:
        for pool in pools:
            pool.close()
    assert sorted(devices) == ["gpu:0", "gpu:1", "gpu:2"]
    assert gpus.claim(()).name == "0", "the claims have gone with the workers"


def test_memory_that_the_driver_does_not_report_is_unknown(cards, tmp_path):
    cards()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-ab, [N/A], [N/A]'")
    assert [gpu.free for gpu in gpus.describe_gpus(["0", "MIG-cd"])] == [None, None]


@pytest.mark.parametrize(("visible", "expected"), [("1,2", ["2", "1"]), (None, ["1", "0"])])
def test_a_predicting_task_sees_only_its_own_gpu(cards, monkeypatch, visible, expected):
    cards(0, 0, 0)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(predictors, "_loaded", {})
    monkeypatch.setattr(predictors, "_load", lambda *_: os.environ["CUDA_VISIBLE_DEVICES"])
    for address, seen in zip("10", expected, strict=True):
        with predictors.predictor(address, lambda: None, {}, 1, 1, [address]) as loaded_with:
            assert loaded_with == seen
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
