import pytest

from cerebro.comm.messages import Hello
from cerebro.worker.devices import place, visible_gpus


def hello(gpus=(), granted=()):
    return Hello(1, "", "host", 1, (2, 3, 4, 5, 6, 7), gpus, granted)


def test_without_gpus_workers_get_disjoint_cores():
    placements = [place(hello(), rank, 3, None) for rank in range(3)]
    assert [(p.gpu, p.cores, p.threads) for p in placements] == [
        (None, cores, 2) for cores in [(2, 3), (4, 5), (6, 7)]
    ]


def test_a_worker_uses_no_more_threads_than_spark_granted():
    assert place(hello(), 1, 2, 1).threads == 1


def test_workers_beyond_the_gpus_share_them():
    assert [place(hello(("4", "6")), rank, 3, None).gpu for rank in range(3)] == ["4", "6", "4"]


def test_sparks_address_comes_before_the_rank():
    assert place(hello(("0", "1"), ("1",)), 0, 2, 1).device == "gpu:1"
    assert place(hello(("4", "6"), ("1",)), 0, 2, 1).device == "gpu:6"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", ()), ("-1", ()), ("3, 1", ("3", "1")), ("GPU-ab,-1,2", ("GPU-ab",))],
)
def test_cuda_visible_devices_is_honoured(monkeypatch, setting, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert visible_gpus() == expected


def test_otherwise_the_drivers_tool_is_asked(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert visible_gpus() == ("0", "1")
