"""Giving each worker its own GPU, or its own cores."""

import os
import subprocess
from contextlib import suppress

from cerebro.comm.messages import DeviceAssignment, Hello


def visible_cores() -> tuple[int, ...]:
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def visible_gpus() -> tuple[str, ...]:
    """The GPUs that this process may use, found without starting CUDA."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        try:
            answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError):
            return ()
        return tuple(answer.stdout.split())
    gpus = []
    for entry in map(str.strip, setting.split(",")):
        if not (entry.isdigit() or entry.startswith(("GPU-", "MIG-"))):
            break  # as in CUDA, an invalid entry such as -1 hides itself and all that follow
        gpus.append(entry)
    return tuple(gpus)


def place(hello: Hello, rank: int, workers: int, granted_cores: int | None) -> DeviceAssignment:
    """The GPU or the cores for the worker that sent `hello`.

    `rank` counts from 0 among the workers on one host, of which there are at most `workers`.
    """
    gpu = None
    if hello.granted_gpus:
        gpu = hello.granted_gpus[0]
        if gpu not in hello.gpus and gpu.isdigit() and int(gpu) < len(hello.gpus):
            gpu = hello.gpus[int(gpu)]  # an index into CUDA_VISIBLE_DEVICES
    elif hello.gpus:
        gpu = hello.gpus[rank % len(hello.gpus)]
    count = len(hello.cores)
    share = min(count, max(1, count // workers, granted_cores or 1))
    cores = tuple(hello.cores[(rank * share + offset) % count] for offset in range(share))
    return DeviceAssignment(gpu, hello.cores if gpu else cores, min(share, granted_cores or share))


def share_gpu_memory() -> None:
    """Have frameworks take GPU memory only as they need it.

    Left alone, the first process to use a card takes nearly all of its memory.
    """
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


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
    share_gpu_memory()
    if assignment.gpu is None:  # or JAX's CUDA plugin would look for a card, and complain
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # some containers forbid it; the thread counts still apply
            os.sched_setaffinity(0, assignment.cores)
