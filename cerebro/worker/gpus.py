"""Finding this machine's GPUs, and choosing one, all without starting CUDA."""

import errno
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_IDLE_BYTES = 1 << 30  # a desktop, or a process that has only started CUDA, uses less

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
        return tuple(gpu.name for gpu in _list_installed())
    entries = map(str.strip, os.environ[_VISIBLE].split(","))
    # As in CUDA, an invalid entry such as -1 hides itself and all that follow.
    return tuple(itertools.takewhile(_is_valid, entries))


def at_address(address: str) -> str:
    """The name of the GPU at one of Spark's addresses.

    As in PySpark's own `TorchDistributor`, an address counts within CUDA_VISIBLE_DEVICES.
    """
    visible = visible_gpus() if _VISIBLE in os.environ else ()
    return visible[int(address)] if address.isdigit() and int(address) < len(visible) else address


def claim(addresses: Sequence[str]) -> Gpu | None:
    """Take the GPU that Spark has granted, or else the visible one with the fewest workers.

    Among those, one that no other program uses comes first. The claim lasts as long as this
    process does, and the workers of every search on the machine see it.
    """
    names = [at_address(addresses[0])] if addresses else visible_gpus()
    if not names:
        return None
    if _VISIBLE not in os.environ:  # the names are nvidia-smi's, and CUDA has another order
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    choices = sorted(describe_gpus(names), key=lambda gpu: (gpu.used or 0) // _IDLE_BYTES)
    return next(gpu for seat in itertools.count() for gpu in choices if _takes(gpu, seat))


def describe_gpus(names: Sequence[str]) -> list[Gpu]:
    """Asks the driver about the named GPUs. A name is an index, or the start of a UUID."""
    installed = _list_installed()

    def find(name: str) -> Gpu:
        alike = (gpu for gpu in installed if gpu.name == name or gpu.uuid.startswith(name))
        return next(alike, Gpu(name, name))._replace(name=name)

    return [find(name) for name in names]


@contextmanager
def show_only_gpu(addresses: Sequence[str]) -> Iterator[None]:
    """Hides from CUDA, if it starts in the block, all GPUs but one that Spark has granted.

    Spark reuses the process, and its next task's address must count within the whole list.
    """
    if not addresses:
        yield
        return
    before = os.environ.get(_VISIBLE)
    os.environ[_VISIBLE] = at_address(addresses[0])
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


def _list_installed() -> list[Gpu]:
    fields = "--query-gpu=index,uuid,memory.used,memory.free"
    query = ["nvidia-smi", fields, "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [line.split(", ") for line in answer.stdout.splitlines()]
    return [Gpu(row[0], row[1], *map(_bytes, row[2:])) for row in rows if len(row) == 4]


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes.isdigit() else None  # or it is "[N/A]"


def _takes(gpu: Gpu, seat: int) -> bool:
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
