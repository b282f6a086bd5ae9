"""The limits that a container or a job scheduler has put on a process, in cgroups v1 or v2."""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

PROC = Path("/proc")

_UNLIMITED = 1 << 60  # v1 has no word for it, and gives a number near 2**63


class MemoryLimit(NamedTuple):
    """A cgroup's limit, and the bytes of it that are in use and that the kernel cannot reclaim."""

    folder: Path
    limit: int
    used: int


def cpu_quota() -> float | None:
    """How many cores' worth of time this process's cgroups allow."""
    quotas = []
    for folder in folders("cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no quota
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limits() -> list[MemoryLimit]:
    """The limits of this process's cgroup and its ancestors, as of a container and its pod."""
    found = []
    for folder in folders("memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if words and words[0].isdigit() and int(words[0]) < _UNLIMITED:
            counts = _counts(folder / "memory.stat")
            kinds = ("anon", "shmem") if "anon" in counts else ("total_rss", "total_shmem")
            used = sum(counts.get(kind, 0) for kind in kinds)
            found.append(MemoryLimit(folder, int(words[0]), used))
    return found


def oom_kills() -> int:
    """How many processes the kernel has killed for memory: in this cgroup, or else on the host."""
    names = "memory.events", "memory.oom_control"
    files = [folder / name for folder in folders("memory") for name in names]
    counts = map(_counts, [*files, PROC / "vmstat"])
    return next((each["oom_kill"] for each in counts if "oom_kill" in each), 0)


def folders(controller: str, pid: int | str = "self") -> list[Path]:
    """The folder of a process's cgroup, and then those of its ancestors that can be seen."""
    paths: dict[str, PurePosixPath] = {}
    for line in _lines(PROC / str(pid) / "cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    in_v1 = controller in paths
    own = paths.get(controller if in_v1 else "")
    if own is None:
        return []
    for line in _lines(PROC / "self" / "mountinfo"):
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        has_it = kind == "cgroup" and controller in options.split(",")
        if (has_it if in_v1 else kind == "cgroup2") and own.is_relative_to(root):
            below = own.relative_to(root)  # Docker mounts only the container's own part
            return [mount_point / step for step in map(Path, (below, *below.parents))]
    return []


def _counts(file: Path) -> dict[str, int]:
    words = _words(file)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def _words(file: Path) -> list[str]:
    return " ".join(_lines(file)).split()


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text(errors="replace").splitlines()
    return []
