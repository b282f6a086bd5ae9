"""What a worker has to work with, and how much of that its caches may take."""

import socket
from dataclasses import dataclass, replace
from typing import NamedTuple

from cerebro.comm.messages import DeviceAssignment, Grant
from cerebro.worker import gpus
from cerebro.worker.memory import GB, Limit, in_gb, tightest_limit

_MODELS = 2 * GB  # the most that built models take of the host's memory
_LEAST_FOR_TRAINING = GB // 2
_ROWS_AND_OUTPUTS = 1.25  # frozen layers' outputs are kept up to a quarter of the rows' size


@dataclass(frozen=True)
class Description:
    """A worker's account of itself. `memory` is in bytes, and each fault comes with its fix."""

    host: str
    device: str
    threads: int
    memory: int
    memory_source: str
    faults: tuple[str, ...]


class CacheSizes(NamedTuple):
    """The bytes for a worker's caches of rows and of built models.

    Attributes:
        shortage: A warning, if there is too little memory even with no caches.
        why_fewer_rows: An explanation, if `rows` are fewer than the user asked for.
    """

    rows: int
    models: int
    shortage: str | None = None
    why_fewer_rows: str | None = None


@dataclass(frozen=True)
class Resources:
    """A worker's grant and device. Memory is measured when it is asked for.

    `workers_on_gpu` are those of its search that may come to use its GPU. `idle_gpu` is a warning,
    if the machine has one that it cannot use.
    """

    grant: Grant
    assignment: DeviceAssignment
    gpu: gpus.Gpu | None
    workers_on_gpu: int
    idle_gpu: str | None = None

    def without_gpu(self, fault: str) -> "Resources":
        warning = f"It trains on the CPU of a machine with a GPU, because {fault}"
        on_cpu = replace(self.assignment, gpu=None)
        return replace(self, assignment=on_cpu, gpu=None, idle_gpu=warning)

    def described(self) -> Description:
        limit = tightest_limit(self.grant)
        return Description(
            socket.gethostname(),
            self.assignment.device,
            self.assignment.threads,
            limit.share,
            limit.source,
            tuple(filter(None, [_shortage(limit), self.idle_gpu])),
        )

    def cache_sizes(self, rows: int) -> CacheSizes:
        """The caches for a search that asks for `rows` bytes of rows."""
        free = gpus.describe_gpus([self.gpu.name])[0].free if self.gpu else None
        return cache_sizes(tightest_limit(self.grant), rows, free and free // self.workers_on_gpu)

    def advice_on_overflow(self) -> str:
        """What to tell the user whose trial could not allocate memory."""
        advice = "The trial ran out of memory. Give it a smaller batch_size or model."
        if self.gpu:
            return f"{advice} It was on {self.assignment.device}."
        return f"{advice} Or give the worker more. {tightest_limit(self.grant).advice()}"


def cache_sizes(limit: Limit, rows: int, free_on_gpu: int | None) -> CacheSizes:
    """Shrink the caches alike, until they leave a third of the spare memory for training.

    Models that are on a GPU take a quarter of what is free there instead.
    """
    spare = limit.spare()
    room = max(0, spare - max(spare // 3, _LEAST_FOR_TRAINING))
    wanted = int(rows * _ROWS_AND_OUTPUTS) + (_MODELS if free_on_gpu is None else 0)
    part = room / wanted if wanted > room else 1
    models = int(_MODELS * part) if free_on_gpu is None else free_on_gpu // 4
    why = None
    if rows and part < 1:
        needed = limit.share - spare + wanted + max(wanted // 2, _LEAST_FOR_TRAINING)
        why = (
            f"A worker has too little memory for memory_cache_gb={rows / GB:g}, so it reads some "
            f"rows again in each epoch. {limit.advice(needed)}"
        )
    return CacheSizes(int(rows * part), models, _shortage(limit), why)


def _shortage(limit: Limit) -> str | None:
    if limit.spare() >= _LEAST_FOR_TRAINING:
        return None
    return (
        f"A worker may use {in_gb(limit.share)} of memory, which leaves too little for training. "
        f"{limit.advice()}"
    )
