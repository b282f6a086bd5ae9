"""The driver's orders to a worker, and its replies. Importing this loads nothing heavy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cerebro.errors import StoreError
from cerebro.events import Checkpoint, Group, ModelKey, StepReport
from cerebro.layout import SplitName

if TYPE_CHECKING:
    from cerebro.data.loading.options import ReadOptions
    from cerebro.storage.search_folder import SearchFolder
    from cerebro.training.builds.witnesses import Witness
    from cerebro.training.spec import SearchSpec
    from cerebro.worker.resources import Description


@dataclass(frozen=True)
class OpenSearch:
    """Starts a search on a worker. `cwd` and `path` are the driver's folder and `sys.path`.

    A worker that began with the driver's environment variables gets them again, as `environment`.
    """

    spec: "SearchSpec"
    folder: "SearchFolder"
    reading: "ReadOptions"
    cwd: str
    path: list[str]
    hop_timeout_s: float | None = None
    environment: dict[str, str] | None = None


@dataclass(frozen=True)
class CloseSearch:
    """Ends the search on a worker, which frees its cached rows and models."""


@dataclass(frozen=True)
class RunGroup:
    """Orders one group's hops. `partitions` are all those that the worker now owns.

    `files` are those of the hops' checkpoints that the store does not have. Unless
    `store_every_hop`, a new checkpoint from within an epoch goes back in the same way. Unless
    `stores`, every one does.
    """

    group: Group
    partitions: frozenset[tuple[SplitName, int]]
    files: dict[str, bytes]
    store_every_hop: bool
    stores: bool = True


@dataclass(frozen=True)
class Prefetch:
    """Names the checkpoint that is likely to come after the attempt `during`.

    The worker takes it up at once, even in the middle of a hop.
    """

    during: str
    model: ModelKey
    checkpoint: Checkpoint


@dataclass(frozen=True)
class ForgetTrial:
    """Tells a worker that a trial has ended, so that it can free the trial's model."""

    trial: int


@dataclass(frozen=True)
class Examine:
    """Asks whether these trials are still built as they were."""

    worker: int
    witnesses: list["Witness"]


@dataclass(frozen=True)
class Answer:
    """A worker's answer to an `Examine` or an `Inspect`."""

    worker: int
    value: Any


@dataclass(frozen=True)
class Inspect:
    """Asks for what `function` returns on a worker, given its description. It needs no search."""

    worker: int
    function: Callable[["Description"], object]


@dataclass(frozen=True)
class Stepped:
    """A report from within a hop of training. `attempt` is that member's own."""

    attempt: str
    report: StepReport


@dataclass(frozen=True)
class Writing:
    """The worker can take another group. This one's reply follows when its files are durable.

    `held_up` are the seconds for which it had to wait for the write before it.
    """

    attempt: str
    seconds: float
    held_up: float


@dataclass(frozen=True)
class GroupHalted:
    """The store failed, which is no trial's fault. It comes in place of a `GroupEnded`."""

    attempt: str
    error: StoreError


@dataclass(frozen=True)
class GpuBroken:
    """A trial's error has ruined the worker for any other. It comes in place of a `GroupEnded`."""

    attempt: str
    error: str


@dataclass(frozen=True)
class ShowStack:
    """Asks a worker for its threads' stacks. It answers at once, even in the middle of a hop."""

    worker: int


@dataclass(frozen=True)
class Stack:
    """A worker's answer to `ShowStack`."""

    worker: int
    text: str


@dataclass(frozen=True)
class ToParameterServer:
    """A message from one worker of a team to the team's parameter server."""

    team: str
    rank: int
    content: object


@dataclass(frozen=True)
class FromParameterServer:
    """A parameter server's reply. No `content` means that the team has broken up."""

    content: object = None


@dataclass(frozen=True)
class Printed:
    """A line that the user's code printed on a worker."""

    line: str


@dataclass(frozen=True)
class Noted:
    """A line for the search's progress, such as which frozen layers are shared."""

    text: str


@dataclass(frozen=True)
class Warned:
    """A warning that was issued on a worker."""

    text: str
