"""How much memory a worker has, what limits it, and what to raise when that is too little."""

import math
import resource
from contextlib import suppress
from dataclasses import dataclass

import psutil

from cerebro.comm.messages import Grant
from cerebro.worker import cgroups

GB = 1 << 30
MARK = "cerebro-worker"
"""The last word of a worker's command line."""

_FRAMEWORK = GB  # about what a worker holds before it has read a row
_ENOUGH = 3 * GB  # for a framework, a small model's training, and some of the caches


@dataclass(frozen=True)
class Limit:
    """One bound on a worker's memory.

    Attributes:
        source: What sets it, in words.
        total: The bytes that it is set to.
        share: The part of them that is this worker's.
        workers: How many workers have such a part.
    """

    source: str
    total: int
    share: int
    workers: int = 1

    def spare(self) -> int:
        """What this process has not yet used of its share."""
        return self.share - int(psutil.Process().memory_info().rss)

    def advice(self, wanted: int | None = None) -> str:
        """How to give each worker `wanted` bytes; by default, a good deal more than it has."""
        wanted = wanted or max(2 * self.share, _ENOUGH)
        value = math.ceil((self.total + (wanted - self.share) * self.workers) / GB)
        fewer = f", or run fewer than {self.workers} workers in it" if self.workers > 1 else ""
        return f"Raise {self.source} from {in_gb(self.total)} to {value}g{fewer}."


class _Machine(Limit):
    """The host's own memory, which no setting raises."""

    def advice(self, wanted: int | None = None) -> str:
        fewer = f"run fewer than {self.workers} workers on it, " if self.workers > 1 else ""
        return f"Free some of the machine's {in_gb(self.total)}, {fewer}or use a larger one."


class _AddressSpace(Limit):
    """A limit on what a process maps, whether or not it uses that."""

    def spare(self) -> int:
        return self.share - int(psutil.Process().memory_info().vms)

    def advice(self, wanted: int | None = None) -> str:
        value = math.ceil(max(wanted or 2 * self.total, 8 * GB) / GB)
        return (
            f"Its address space is limited to {in_gb(self.total)}, by spark.executor.pyspark.memory"
            " or ulimit -v, and a framework maps far more than it uses. Unset that, and give the "
            "memory in spark.executor.memoryOverhead; or, without a GPU, raise it to "
            f"{value}g for each core of an executor."
        )


def tightest_limit(grant: Grant) -> Limit:
    """The limit that this process, which is a worker, would reach first."""
    limits = [*_limits(grant), address_space()]
    return min(filter(None, limits), key=lambda limit: limit.spare())


def address_space() -> Limit | None:
    """The limit on this process's address space, if it has one."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    return _AddressSpace("the limit on its address space", limit, limit)


def shortfall(grant: Grant) -> str | None:
    """A warning, if a worker would be killed as soon as it had loaded its framework."""
    limit = _limit_from_grant(grant)
    if limit is None or limit.share >= _FRAMEWORK:
        return None
    return (
        f"Each worker may use {in_gb(limit.share)} of memory, and needs about {in_gb(_FRAMEWORK)} "
        f"before it reads a row, so the cluster may kill it. {limit.advice()}"
    )


def killed_for_memory(grant: Grant, *, on_this_machine: bool = False) -> str:
    """How a worker ended, in words that follow "It", if it was killed for using too much."""
    limit = _limit_from_grant(grant)
    if limit is None and on_this_machine:
        limit = min(_limits(grant), key=lambda limit: limit.share)
    advice = limit.advice() if limit else "Give its machine more, or run fewer workers there."
    return (
        f"was killed because memory ran out. {advice} A smaller batch_size or memory_cache_gb "
        "needs less."
    )


def in_gb(size: int) -> str:
    return f"{max(size, 0) / GB:.1f} GB"


def _limit_from_grant(grant: Grant) -> Limit | None:
    if grant.memory is None:
        return None
    return Limit(grant.memory_setting, grant.memory, grant.memory // grant.workers, grant.workers)


def _limits(grant: Grant) -> list[Limit]:
    """The limits on resident memory. The workers under each share what other programs leave."""
    held, machine = _held_by_workers(), psutil.virtual_memory()

    def shared(free: int, pids: list[int]) -> tuple[int, int]:
        workers = max(len(pids), grant.workers)
        return (free + sum(held[pid] for pid in pids)) // workers, workers

    limits: list[Limit] = [
        _Machine("the machine's memory", machine.total, *shared(machine.available, list(held)))
    ]
    for folder, limit, used in cgroups.memory_limits():
        inside = [pid for pid in held if folder in cgroups.folders("memory", pid)]
        limits.append(Limit("the container's memory limit", limit, *shared(limit - used, inside)))
    return [*limits, *filter(None, [_limit_from_grant(grant)])]


def _held_by_workers() -> dict[int, int]:
    """The bytes that each worker on this machine has to itself, in any search, by process id."""
    held = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cmdline()[-1:] == [MARK]:
                info = process.memory_info()
                held[process.pid] = info.rss - getattr(info, "shared", 0)
    return held
