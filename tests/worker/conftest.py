"""Stand-ins for what the kernel and the GPU's driver report."""

import os
import uuid

import pytest

from cerebro.worker import cgroups, gpus


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Makes a tree of cgroup files, with this process at `own`, under a mount of `root`."""

    def make(version, files, own="/pod/app", root="/"):
        mount, proc = tmp_path / "cgroup", tmp_path / "proc"
        kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct,memory"
        groups = f"0::{own}\n" if version == 2 else f"4:cpu,cpuacct,memory:{own}\n0::/\n"
        mounts = (
            "26 1 0:3 / /proc rw - proc proc rw\n"
            f"37 26 0:4 {root} {mount} rw,nosuid shared:9 master:2 - {kind}\n"
        )
        texts = {mount / name: text for name, text in files.items()}
        texts |= {proc / "self/cgroup": groups, proc / "self/mountinfo": mounts}
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}")
        monkeypatch.setattr(cgroups, "PROC", proc)
        return mount

    return make


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Installs an nvidia-smi that lists GPUs of 16 GiB, with so many MiB of each in use."""

    def install(*used):
        uuids = [f"GPU-{uuid.uuid4()}" for _ in used]
        rows = [f"{n}, {uuids[n]}, {mib}, {16384 - mib}" for n, mib in enumerate(used)]
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "\n".join(f"echo {r}" for r in rows))
        (tmp_path / "nvidia-smi").chmod(0o755)
        return uuids

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(gpus, "_claims", [])
    gpus._claim_to_predict.cache_clear()
    yield install
    gpus._claim_to_predict.cache_clear()
    for lock in gpus._claims:
        lock.close()
