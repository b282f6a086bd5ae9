"""What the scheduler hears from the world. Unlike events, signals may be stale."""

from dataclasses import dataclass
from typing import Literal

from cerebro.events import Blame, Outcome, Place
from cerebro.scheduling.steering import Action


@dataclass(frozen=True)
class WorkerJoined:
    """A worker is ready for hops."""

    place: Place


@dataclass(frozen=True)
class WorkerLost:
    """The worker died, fell silent or is late. Others take its partitions until it joins.

    Its hops are tried again. One of them counts against its trial, which `error` fails at once:
    the attempt that is the `culprit`, or else the hop that was computing, or else the one that was
    being written.
    """

    worker: int
    reason: str
    error: str | None = None
    culprit: str | None = None


@dataclass(frozen=True)
class HopComputed:
    """A hop's worker is free for another, and writes this one's checkpoint meanwhile."""

    attempt: str
    seconds: float


@dataclass(frozen=True)
class HopSucceeded:
    """A hop ended, and wrote its checkpoint."""

    attempt: str
    outcome: Outcome
    seconds: float  # of training or validation, without building and moving the model


@dataclass(frozen=True)
class HopRaised:
    """A hop ended with an error, which fails its trial."""

    attempt: str
    error: str
    blame: Blame


@dataclass(frozen=True)
class CheckpointUnread:
    """A hop could not read its checkpoint. The trial goes `back_to` another, or tries again."""

    attempt: str
    error: str
    back_to: Literal["epoch", "start"] | None = None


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


Reply = HopSucceeded | HopRaised | CheckpointUnread
Signal = WorkerJoined | WorkerLost | HopComputed | Reply | OutOfTime | Nudged | Steered
