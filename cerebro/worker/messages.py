"""The driver's orders to a worker, and its replies. Importing this loads nothing heavy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cerebro.errors import StoreError
from cerebro.events import Blame, Hop, Outcome
from cerebro.layout import SplitName

if TYPE_CHECKING:
    from cerebro.data.loading.options import ReadOptions
    from cerebro.storage.search_folder import SearchFolder
    from cerebro.training.spec import SearchSpec


@dataclass(frozen=True)
class OpenSearch:
    spec: "SearchSpec"
    folder: "SearchFolder"
    reading: "ReadOptions"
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
    partitions: frozenset[tuple[SplitName, int]]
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
class ToParameterServer:
    team: str
    rank: int
    content: object


@dataclass(frozen=True)
class FromParameterServer:
    """No `content` means that the team has broken up."""

    team: str
    content: object = None


@dataclass(frozen=True)
class Printed:
    line: str


@dataclass(frozen=True)
class Warned:
    text: str
