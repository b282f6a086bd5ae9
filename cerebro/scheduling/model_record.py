"""All that the journal says of one model: a trial's only one, or that of one fold."""

import math
from dataclasses import dataclass, field
from typing import Literal

from cerebro.events import Checkpoint, HopKind, Logs, ModelKey
from cerebro.scheduling.step_log import StepLog


@dataclass
class Epoch:
    """The partitions that an epoch has met, in order, and once it is over, its results."""

    trained: list[int] = field(default_factory=list)
    validated: list[int] = field(default_factory=list)
    logs: Logs = field(default_factory=dict)
    score: float = math.nan
    at: float = field(default=0.0, compare=False)
    val_rows: int | None = None
    row_set: str | None = None
    stop: bool = False  # a callback asked that it be the last
    planned_epochs: int | None = None  # what its schedules were laid out for, if anything


@dataclass(frozen=True)
class BestEpoch:
    """Under `keep="best"`: how many epochs a model had had at its best, and its state then."""

    epochs: int
    checkpoint: Checkpoint | None


@dataclass
class ModelRecord:
    """One model's progress and files. `stage` is its next kind of hop, if it has one.

    A trial's models end each epoch together, so one that is early is "waiting".
    """

    trial: int
    fold: int | None = None
    stage: HopKind | Literal["waiting", "ended"] = "begin"
    epochs: list[Epoch] = field(default_factory=list)
    current: Epoch = field(default_factory=Epoch)
    inherited: int = 0  # how many of its epochs were its ancestors'
    parent_checkpoint: Checkpoint | None = None  # until it has begun
    constants: tuple[int, ...] = ()  # the positions of the weights that it did not inherit
    checkpoint: Checkpoint | None = None
    epoch_checkpoint: Checkpoint | None = None  # to stop, extend or fork from
    best: BestEpoch | None = None
    lost_hops: int = 0  # in a row
    group_key: str | None = None  # models with the same one may hop as a group
    state_bytes: int = 0  # when it got that key
    is_alone: bool = False  # its latest hop of training could not be fused
    folder: str | None = None  # of the trained model, once that is stored
    checksums: dict[str, str] | None = None  # of the files in that folder
    score: float | None = None
    rescored: Logs | None = None  # if the stored weights are not those of its last epoch
    baseline: float | None = None  # the score of the best constant prediction
    costs: dict[str, float] | None = None  # its "parameters" and "seconds_per_row"
    steps: StepLog = field(default=StepLog(), compare=False)

    @property
    def key(self) -> ModelKey:
        return self.trial, self.fold or 0

    @property
    def kept_epochs(self) -> int:
        """How many epochs its stored weights have had, or will have had if it is stored now."""
        return self.best.epochs if self.best else len(self.epochs)

    @property
    def stopped_early(self) -> bool:
        """Whether a callback of its own has ended its training."""
        return len(self.epochs) > self.inherited and self.epochs[-1].stop

    @property
    def visited(self) -> list[int]:
        """The partitions already met in the pass that it is making."""
        return self.current.trained if self.stage == "train" else self.current.validated

    @property
    def kept_checkpoints(self) -> list[Checkpoint | None]:
        """The checkpoints that it may go back to."""
        best = self.best.checkpoint if self.best else None
        return [self.epoch_checkpoint, self.parent_checkpoint, best]

    def files(self) -> set[str]:
        """The stored files that it still needs."""
        files = {self.folder} if self.folder else set()
        return files.union(*map(list_files, [self.checkpoint, *self.kept_checkpoints]))


def list_files(checkpoint: Checkpoint | None) -> tuple[str, ...]:
    return (checkpoint.variables, checkpoint.sidecar) if checkpoint else ()
