"""Choosing GPUs. None is needed: nvidia-smi is a script, and no framework starts CUDA."""

import os
import sys

import pytest

from cerebro.backend import LocalBackend, predictors
from cerebro.backend.base import get_engine
from cerebro.backend.pool import Pool
from cerebro.worker import gpus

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
    assert list(map(gpus.at_address, addresses)) == expected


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
def test_a_predicting_task_sees_only_its_own_gpu(monkeypatch, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(predictors, "_loaded", {})
    monkeypatch.setattr(predictors, "_load", lambda *_: os.environ["CUDA_VISIBLE_DEVICES"])
    for address, seen in zip("10", expected, strict=True):
        with predictors.predictor(address, lambda: None, {}, 1, 1, [address]) as loaded_with:
            assert loaded_with == seen
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
