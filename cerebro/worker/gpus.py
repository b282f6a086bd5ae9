"""Finding this machine's GPUs, and choosing one, all without starting CUDA in this process."""

import errno
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_IDLE_BYTES = 1 << 30  # a desktop, or a process that has only started CUDA, uses less

_COUNT_CARDS = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0)
cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""

_claims: list[socket.socket] = []


class Gpu(NamedTuple):
    """A GPU, by its name in CUDA_VISIBLE_DEVICES. The bytes are None if the driver does not say."""

    name: str
    uuid: str
    used: int | None = None
    free: int | None = None


def visible_gpus() -> tuple[str, ...]:
    """The names of the GPUs that this process may use."""
    if _VISIBLE not in os.environ:
        return tuple(gpu.name for gpu in _list_installed()) or _ask_cuda()
    entries = map(str.strip, os.environ[_VISIBLE].split(","))
    # As in CUDA, an invalid entry such as -1 hides itself and all that follow.
    return tuple(itertools.takewhile(_is_valid, entries))


def is_asked_for(addresses: Sequence[str]) -> bool:
    """Whether Spark or the environment names GPUs, as against this machine just having some."""
    return bool(addresses) or _VISIBLE in os.environ


def list_granted(address: str) -> list[str]:
    """The GPUs that one of Spark's addresses may stand for, the likeliest first.

    As in PySpark's own `TorchDistributor`, an address counts within CUDA_VISIBLE_DEVICES. But
    Spark's example of a discovery script gives the machine's numbers. Under "1,2", address 1 could
    be either card, and only the other tasks' claims tell which.
    """
    visible = visible_gpus() if _VISIBLE in os.environ else ()
    by_place = {str(place): name for place, name in enumerate(visible)}
    likeliest = by_place.get(address, address)
    shared = by_place.keys() & set(visible)
    if likeliest in visible and shared and len(shared) < len(visible):
        return sorted(visible, key=lambda name: name != likeliest)
    return [likeliest]


def claim(addresses: Sequence[str], role: str = "worker") -> Gpu | None:
    """Take the GPU that Spark has granted, or else the visible one with the fewest in this role.

    Among those, one that no other program uses comes first. The claim lasts as long as this
    process does, and the processes of every search on the machine see it.
    """
    names = list_granted(addresses[0]) if addresses else visible_gpus()
    if not names:
        return None
    if _VISIBLE not in os.environ:  # the names are nvidia-smi's, and CUDA has another order
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    choices = describe_gpus(names)
    if not addresses:
        choices.sort(key=lambda gpu: (gpu.used or 0) // _IDLE_BYTES)
    seats = (f"{role}-{number}" for number in itertools.count())
    return next(gpu for seat in seats for gpu in choices if _takes(gpu, seat))


def describe_gpus(names: Sequence[str]) -> list[Gpu]:
    """Asks the driver about the named GPUs. A name is an index, or the start of a UUID."""
    installed = _list_installed()

    def find(name: str) -> Gpu:
        alike = (gpu for gpu in installed if gpu.name == name or gpu.uuid.startswith(name))
        return next(alike, Gpu(name, name))._replace(name=name)

    return [find(name) for name in names]


@contextmanager
def show_only_gpu(addresses: tuple[str, ...]) -> Iterator[None]:
    """Hides from CUDA, if it starts in the block, all GPUs but the one that is claimed to predict.

    The process is the cluster's, whose next task must find the whole list.
    """
    before = os.environ.get(_VISIBLE)
    gpu = _claim_to_predict(addresses, before)
    if gpu is None:
        yield
        return
    os.environ[_VISIBLE] = gpu.name
    try:
        yield
    finally:
        if before is None:
            del os.environ[_VISIBLE]
        else:
            os.environ[_VISIBLE] = before


def share_gpu_memory() -> None:
    """Have frameworks take GPU memory only as they need it.

    Left alone, the first process to use a card takes nearly all of its memory.
    """
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _is_valid(entry: str) -> bool:
    return entry.isdigit() or entry.startswith(("GPU-", "MIG-"))


@cache
def _claim_to_predict(addresses: tuple[str, ...], visible: str | None) -> Gpu | None:
    """Claims once, since CUDA stays on the first GPU that a process has seen."""
    return claim(addresses, "predictor")


def _list_installed() -> list[Gpu]:
    fields = "--query-gpu=index,uuid,memory.used,memory.free"
    answer = _read_output("nvidia-smi", fields, "--format=csv,noheader,nounits")
    rows = [line.split(", ") for line in answer.splitlines()]
    return [Gpu(row[0], row[1], *map(_bytes, row[2:])) for row in rows if len(row) == 4]


def _ask_cuda() -> tuple[str, ...]:
    """Has a child count the GPUs. A container may have the driver's library and not its tools."""
    count = _read_output(sys.executable, "-I", "-S", "-c", _COUNT_CARDS)
    return tuple(map(str, range(int(count or 0))))


def _read_output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=25, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes.isdigit() else None  # or it is "[N/A]"


def _takes(gpu: Gpu, seat: str) -> bool:
    """Whether this process has become a GPU's first worker, or its second, and so on.

    The lock is a name among Linux's abstract sockets. Nothing listens on it; unlike a file, it
    is open to every user, and goes when its process does.
    """
    if sys.platform != "linux":
        return True
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0cerebro/{gpu.uuid}/{seat}")
    except OSError as error:
        lock.close()
        return error.errno != errno.EADDRINUSE  # where it is forbidden, go without
    _claims.append(lock)
    return True
