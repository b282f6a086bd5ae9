"""The messages with which a worker joins its driver, and shows that it is alive."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Grant:
    """What a cluster's manager has set aside for a worker, as far as that is known.

    Attributes:
        cores: For this worker alone. It may be a fraction, as 16 / 9 is.
        gpus: Spark's addresses.
        memory: The bytes beyond which the manager kills. `memory_setting` raises them.
        workers: How many workers may come to share that memory, or else the machine's.
    """

    cores: float | None = None
    gpus: tuple[str, ...] = ()
    memory: int | None = None
    memory_setting: str = ""
    workers: int = 1


@dataclass(frozen=True)
class Ticket:
    """The facts that a new process needs to join. `launch` admits one connection."""

    host: str
    port: int
    secret: str
    launch: int
    heartbeat_timeout: float
    grant: Grant = Grant()
    frameworks: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # to load


@dataclass(frozen=True)
class Hello:
    """A worker's first message: its launch number, its version, and what it may use."""

    launch: int
    version: str
    host: str
    pid: int
    cores: tuple[int, ...]
    cpu_quota: float | None
    gpu: str | None
    grant: Grant


@dataclass(frozen=True)
class Standby:
    """Sent in place of `Hello` by a task that starts no worker.

    The driver hangs up once that launch has no worker.
    """

    launch: int


@dataclass(frozen=True)
class DeviceAssignment:
    """The driver's answer to `Hello`: the GPU, cores and threads that the worker is to use.

    With `crowded`, the machine's workers have more threads between them than it has cores.
    """

    gpu: str | None
    cores: tuple[int, ...]
    threads: int
    crowded: bool = False

    @property
    def device(self) -> str:
        if self.gpu is not None:
            return f"gpu:{self.gpu}"
        first, last = self.cores[0], self.cores[-1]
        if last - first + 1 == len(self.cores) > 2:
            return f"cpu:{first}-{last}"
        return f"cpu:{','.join(map(str, self.cores))}"


@dataclass(frozen=True)
class Ready:
    """A worker has loaded its frameworks, and they train on this device."""

    device: str


@dataclass(frozen=True)
class Heartbeat:
    """A worker's sign of life."""
