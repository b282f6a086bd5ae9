"""What a worker and its driver say to each other. Importing this loads nothing heavy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cerebro.errors import StoreError
from cerebro.events import Blame, Hop, Outcome
from cerebro.layout import SplitName

if TYPE_CHECKING:
    from cerebro.data.reading import Reading
    from cerebro.keras.blueprint import Blueprint
    from cerebro.storage.search_folder import SearchFolder


@dataclass(frozen=True)
class Ticket:
    """All that a new process needs to join. `launch` admits one connection."""

    host: str
    port: int
    secret: str
    launch: int
    heartbeat_timeout: float
    granted_gpus: tuple[str, ...] = ()
    keras_backend: str = "tensorflow"


@dataclass(frozen=True)
class Hello:
    launch: int
    version: str
    host: str
    pid: int
    cores: tuple[int, ...]
    gpus: tuple[str, ...]
    granted_gpus: tuple[str, ...]


@dataclass(frozen=True)
class Placement:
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
    """The first one says that the worker is ready."""


@dataclass(frozen=True)
class OpenSearch:
    blueprint: "Blueprint"
    folder: "SearchFolder"
    reading: "Reading"
    cwd: str
    path: list[str]
    hop_timeout_s: float | None = None


@dataclass(frozen=True)
class CloseSearch:
    pass


@dataclass(frozen=True)
class RunHop:
    """`files` are those of the hop's checkpoint that the store does not have.

    Unless `durable`, the new checkpoint goes back to the driver in the same way.
    """

    hop: Hop
    held: frozenset[tuple[SplitName, int]]
    files: dict[str, bytes]
    durable: bool


@dataclass(frozen=True)
class ForgetTrial:
    trial: int


@dataclass(frozen=True)
class HopDone:
    attempt: str
    outcome: Outcome
    seconds: float
    files: dict[str, bytes]


@dataclass(frozen=True)
class HopError:
    """The trial failed."""

    attempt: str
    error: str
    blame: Blame


@dataclass(frozen=True)
class HopHalted:
    """The store failed, or holds something damaged, which is no trial's fault."""

    attempt: str
    error: StoreError


HopReply = HopDone | HopError | HopHalted


@dataclass(frozen=True)
class ShowStack:
    """Answered at once, in the middle of a hop."""

    worker: int


@dataclass(frozen=True)
class Stack:
    worker: int
    text: str


@dataclass(frozen=True)
class ToCentre:
    team: str
    rank: int
    content: object


@dataclass(frozen=True)
class FromCentre:
    """No `content` means that the team has broken up."""

    team: str
    content: object = None


@dataclass(frozen=True)
class Printed:
    line: str


@dataclass(frozen=True)
class Warned:
    text: str
