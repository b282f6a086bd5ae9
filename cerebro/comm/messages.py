"""The messages with which a worker joins its driver, and shows that it is alive."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Ticket:
    """All that a new process needs to join. `launch` admits one connection."""

    host: str
    port: int
    secret: str
    launch: int
    heartbeat_timeout: float
    granted_gpus: tuple[str, ...] = ()
    frameworks: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # to load


@dataclass(frozen=True)
class Hello:
    """A worker's first message: its launch number, its version and the devices that it sees."""

    launch: int
    version: str
    host: str
    pid: int
    cores: tuple[int, ...]
    gpus: tuple[str, ...]
    granted_gpus: tuple[str, ...]


@dataclass(frozen=True)
class DeviceAssignment:
    """The driver's answer to `Hello`: the GPU, cores and threads that the worker is to use."""

    gpu: str | None
    cores: tuple[int, ...]
    threads: int

    @property
    def device(self) -> str:
        if self.gpu is not None:
            return f"gpu:{self.gpu}"
        return f"cpu:{','.join(map(str, self.cores))}"


@dataclass(frozen=True)
class Heartbeat:
    """A worker's sign of life. The first one says that the worker is ready."""
