"""All that the journal says of one trial."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cerebro.events import (
    Blame,
    Checkpoint,
    Given,
    HopKind,
    Logs,
    ModelKey,
    Point,
    StopReason,
    model_key,
)

Status = Literal["pending", "running", "paused", "completed", "stopped", "failed"]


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


@dataclass(frozen=True)
class BestEpoch:
    """Under `keep="best"`: how many epochs a model had had at its best, and its state then."""

    epochs: int
    checkpoint: Checkpoint | None


@dataclass
class Origin:
    """Where a child took over from its parent."""

    parent: int
    epochs: list[Epoch]
    checkpoint: Checkpoint | None
    constants: tuple[int, ...] = ()  # the positions of the weights that it did not take over


@dataclass
class TrialRecord:
    """One trial's state. `stage` is its next kind of hop, and `target` the epochs it is due.

    A cross-validated trial makes no hops itself. Its `folds` do, and each is a record too, with
    its own stage, epochs and files. They end each epoch together: a fold that is early waits.
    """

    id: int
    point: Point
    params: dict[str, Any]
    target: int
    first_target: int
    parent: int | None = None
    origin: Origin | None = None
    stage: HopKind | Literal["paused", "ended"] = "begin"
    epochs: list[Epoch] = field(default_factory=list)
    current: Epoch = field(default_factory=Epoch)
    checkpoint: Checkpoint | None = None
    epoch_checkpoint: Checkpoint | None = None  # to stop, extend or fork from
    reason: StopReason | Literal["epochs", "callback", "diverged", "fell back"] | None = None
    model: str | None = None
    model_checksums: dict[str, str] | None = None
    score: float | None = None
    rescored: Logs | None = None  # if its model's weights are not those of its last epoch
    error: str | None = None
    blame: Blame | None = None
    lost_hops: int = 0  # in a row
    parallel: str | None = None  # its data-parallel mode
    added: bool = False  # by the user
    manual: bool = False  # the searcher gives it no epochs, and it is complete at its target
    paused_by_user: bool = False
    fallback: "TrialRecord | None" = None  # what it goes back to, if its extension fails
    unextended_target: int | None = None  # where to take that, if it was extended on its way there
    extension_error: str | None = None  # why it went back
    best: BestEpoch | None = None
    baseline: float | None = None  # the score of the best constant prediction
    logged_score: bool = False  # by a callback, so that it cannot be measured again
    folds: "tuple[TrialRecord, ...]" = ()
    fold: int | None = None  # its number, if this is a fold's record

    @property
    def key(self) -> ModelKey:
        return model_key(self.id, self.fold)

    @property
    def hoppers(self) -> "tuple[TrialRecord, ...]":
        """The records that make its hops, and have its checkpoints and models."""
        return self.folds or (self,)

    def of_fold(self, number: int | None) -> "TrialRecord":
        return self if number is None else self.folds[number]

    def snapshot(self) -> "TrialRecord":
        """A copy that later events leave as it is."""
        return replace(
            self, epochs=list(self.epochs), folds=tuple(map(TrialRecord.snapshot, self.folds))
        )

    @property
    def fold_scores(self) -> list[float] | None:
        """None without folds, or without a score."""
        scores = [fold.score for fold in self.folds if fold.score is not None]
        return scores if scores and self.score is not None else None

    @property
    def kept_epochs(self) -> int:
        """How many epochs its model has had, or will have had if it is stored now."""
        return self.best.epochs if self.best else len(self.epochs)

    @property
    def status(self) -> Status:
        if self.paused_by_user or self.stage == "paused":
            return "paused"
        if self.stage == "begin":
            return "pending"
        return self.verdict if self.stage == "ended" else "running"

    @property
    def verdict(self) -> Status:
        """Its status once it is closed."""
        if self.error is not None:
            return "failed"
        return "completed" if self.reason in ("epochs", "callback") else "stopped"

    def status_at_rest(self) -> Status:
        """Its status while its search is not running."""
        if self.closed:
            return self.verdict
        return "paused" if self.status == "running" else self.status

    @property
    def failure(self) -> str | None:
        """Why it failed, or else why its extension did."""
        return self.error or self.extension_error

    @property
    def active(self) -> bool:
        """Whether it has a hop to make."""
        return not self.paused_by_user and self.stage not in ("paused", "ended")

    @property
    def needs_team(self) -> bool:
        """Whether its next hop takes every worker that has a training partition."""
        return self.parallel is not None and self.stage == "train"

    @property
    def closed(self) -> bool:
        """Whether its training is over, though its model may still have to be stored."""
        return self.stage in ("finish", "rescore", "ended")

    @property
    def is_in_space(self) -> bool:
        """False if a user gave it a value that the space does not hold."""
        return not any(isinstance(value, Given) for value in self.point.values())

    @property
    def inherited(self) -> int:
        """How many of its epochs were its ancestors'."""
        return len(self.origin.epochs) if self.origin else 0

    @property
    def extendable(self) -> bool:
        """Whether a searcher may give it more epochs."""
        if self.manual or self.paused_by_user:
            return False
        if self.stage == "ended":
            final = ("callback", "diverged", "replaced", "fell back")
            return self.error is None and self.reason not in final
        return self.stage == "paused"

    @property
    def last_epoch(self) -> Epoch:
        """Its latest epoch; an empty one, unless the trial has a score."""
        return self.epochs[-1] if self.score is not None else Epoch()

    @property
    def row_set(self) -> str | None:
        """Which rows its latest epoch was validated on."""
        return self.epochs[-1].row_set if self.epochs else None

    @property
    def finished(self) -> "TrialRecord | None":
        """The record that has its stored model: itself, or during an extension, its fallback."""
        for record in (self, self.fallback):
            if record and record.stage == "ended" and record.model:
                return record
        return None

    @property
    def history(self) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for epoch in self.epochs for name in epoch.logs)
        return {name: [epoch.logs.get(name, math.nan) for epoch in self.epochs] for name in names}

    @property
    def met(self) -> list[int]:
        """The partitions already met in the pass that it is making."""
        return self.current.trained if self.stage == "train" else self.current.validated

    def files(self) -> set[str]:
        """The stored files that it still needs."""
        inherited = self.origin.checkpoint if self.origin else None
        files = {*files_of(self.checkpoint), *files_of(self.epoch_checkpoint), *files_of(inherited)}
        files.update(files_of(self.best.checkpoint if self.best else None))
        files.update(*(other.files() for other in [*self.folds, self.fallback] if other))
        return files | {self.model} if self.model else files


def files_of(checkpoint: Checkpoint | None) -> tuple[str, ...]:
    return (checkpoint.variables, checkpoint.sidecar) if checkpoint else ()
