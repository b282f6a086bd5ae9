"""Giving each worker its share of the cores, and confining it to its device."""

import math
import os
from contextlib import suppress

from cerebro.comm.messages import DeviceAssignment, Hello
from cerebro.worker import cgroups
from cerebro.worker.gpus import share_gpu_memory


def visible_cores() -> tuple[int, ...]:
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """How many cores this process can keep busy, within its container's quota."""
    return _round_cores(min(len(visible_cores()), cgroups.cpu_quota() or math.inf))


def place(hello: Hello, rank: int, workers: int, on_one_host: bool) -> DeviceAssignment:
    """The cores and the threads for the worker that sent `hello`.

    All get as many threads, since every trial waits for the slowest worker. So 9 workers on 16
    cores get 2 each, and are left to the kernel to move about.

    A worker is pinned only if all the `workers` are on one host, with no quota. A container may
    see every core of a node, and cannot know which of them the others use. `rank` counts from 0
    among the workers on a host.
    """
    count = len(hello.cores)
    usable = min(count, hello.cpu_quota or count)
    neighbours = workers if on_one_host else hello.grant.workers
    threads = _round_cores(min(usable / neighbours, hello.grant.cores or usable))
    crowded = threads * neighbours > usable
    cores = hello.cores
    if on_one_host and usable == count and not crowded and hello.gpu is None:
        cores = cores[rank * count // workers : (rank + 1) * count // workers]
    return DeviceAssignment(hello.gpu, cores, threads, crowded)


def occupy(assignment: DeviceAssignment) -> None:
    """Confine this process to its assigned device and threads.

    It must come before NumPy or a framework is imported: they read these settings only once.
    """
    threads = str(assignment.threads)
    os.environ.update(
        CUDA_VISIBLE_DEVICES=assignment.gpu or "",
        OMP_NUM_THREADS=threads,
        OPENBLAS_NUM_THREADS=threads,
        MKL_NUM_THREADS=threads,
        PJRT_NPROC=threads,
        TF_NUM_INTRAOP_THREADS=threads,
        TF_NUM_INTEROP_THREADS=str(min(assignment.threads, 2)),
    )
    if assignment.crowded:  # or idle threads would spin, on cores that other workers need
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    share_gpu_memory()
    if assignment.gpu is None:  # or JAX's CUDA plugin would look for a card, and complain
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # some containers forbid it; the thread counts still apply
            os.sched_setaffinity(0, assignment.cores)


def _round_cores(cores: float) -> int:
    """The nearest number of cores, and at least one. A half rounds down."""
    return max(1, math.ceil(cores - 0.5))
