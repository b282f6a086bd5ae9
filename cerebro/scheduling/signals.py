"""What the scheduler hears from the world. Unlike events, signals may be stale."""

from dataclasses import dataclass, field
from typing import Literal

from cerebro.events import Blame, ModelKey, Outcome, Place, StepReport
from cerebro.scheduling.steering import Action


@dataclass(frozen=True)
class WorkerJoined:
    """A worker is ready for hops."""

    place: Place


@dataclass(frozen=True)
class WorkerLost:
    """The worker died, fell silent or is late. Others take its partitions until it joins.

    Its hops are tried again. One group is held to blame: the attempt that is the `culprit`, or else
    the one that was computing, or else the one that was being written. If that has one member,
    `error` fails its trial at once.
    """

    worker: int
    reason: str
    error: str | None = None
    culprit: str | None = None


@dataclass(frozen=True)
class HopComputed:
    """A group's worker is free for another, and writes this one's checkpoints meanwhile."""

    attempt: str
    seconds: float  # of all its members


@dataclass(frozen=True)
class StepsReported:
    """The latest reports from within hops of training, by each hop's own attempt."""

    reports: dict[str, StepReport]


@dataclass(frozen=True)
class HopSucceeded:
    """A hop ended. `files` are its new checkpoint's, if they are not in the store."""

    outcome: Outcome
    seconds: float  # of training or validation, without building and moving the model
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class HopRaised:
    """A hop ended with an error, which fails its trial."""

    error: str
    blame: Blame


@dataclass(frozen=True)
class CheckpointUnread:
    """A hop could not read its checkpoint. The trial goes `back_to` another, or tries again."""

    error: str
    back_to: Literal["epoch", "start"] | None = None


Reply = HopSucceeded | HopRaised | CheckpointUnread


@dataclass(frozen=True)
class GroupEnded:
    """A worker's reply for each member of a group."""

    attempt: str
    replies: dict[ModelKey, Reply]


@dataclass(frozen=True)
class OutOfTime:
    """The search's time budget is spent."""


@dataclass(frozen=True)
class Nudged:
    """No news of the workers, but a reason to look at the state, as when a run begins."""


@dataclass(frozen=True)
class Steered:
    """A user's action.

    If the action cannot be taken, the scheduler raises a ConfigError, and changes nothing.
    """

    action: Action


Signal = (
    WorkerJoined
    | WorkerLost
    | HopComputed
    | StepsReported
    | GroupEnded
    | OutOfTime
    | Nudged
    | Steered
)
