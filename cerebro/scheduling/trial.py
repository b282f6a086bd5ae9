"""All that the journal says of one trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cerebro.events import Blame, Given, HopKind, Logs, Point, StopReason
from cerebro.scheduling.model_record import Epoch, ModelRecord
from cerebro.seeds import derive_seed

Status = Literal["pending", "running", "paused", "completed", "stopped", "failed"]


@dataclass(frozen=True)
class Origin:
    """The trial that a child took over from, and how many epochs that had had."""

    parent: int
    epochs: int


@dataclass
class TrialRecord:
    """All that has been decided about a trial. `target` is the epochs that it is due.

    Its `models` make the hops: one, or one for each fold. Its `epochs` and `score` are their mean.
    """

    id: int
    point: Point
    params: dict[str, Any]
    target: int
    first_target: int
    models: tuple[ModelRecord, ...]
    parent: int | None = None
    origin: Origin | None = None
    stage: Literal["begin", "train", "paused", "finish", "ended"] = "begin"
    epochs: list[Epoch] = field(default_factory=list)
    score: float | None = None
    best_epoch: int | None = None  # under `keep="best"`, counted from 1
    reason: StopReason | Literal["epochs", "callback", "diverged", "fell back"] | None = None
    error: str | None = None
    blame: Blame | None = None
    failed_hop: tuple[HopKind, int, int | None] | None = None  # as in `TrialFailed`
    is_discarded: bool = False  # it has ended, and `keep_models` has taken its files
    parallel: str | None = None  # its data-parallel mode
    added: bool = False  # by the user
    manual: bool = False  # the searcher gives it no epochs, and it is complete at its target
    paused_by_user: bool = False
    fallback: "TrialRecord | None" = None  # what it goes back to, if its extension fails
    unextended_target: int | None = None  # where to take that, if it was extended on its way there
    extension_error: str | None = None  # why it went back
    logged_score: bool = False  # by a callback, so that it cannot be measured again

    def get_model(self, fold: int | None) -> ModelRecord:
        return self.models[fold or 0]

    def discard(self) -> None:
        self.is_discarded = True
        for model in self.models:
            model.folder = model.checkpoint = model.epoch_checkpoint = None
            model.best = model.best and replace(model.best, checkpoint=None)

    def snapshot(self) -> "TrialRecord":
        """Make a copy that later events leave as it is."""
        models = (replace(each, epochs=list(each.epochs), current=Epoch()) for each in self.models)
        return replace(self, epochs=list(self.epochs), models=tuple(models))

    @property
    def folds(self) -> tuple[ModelRecord, ...]:
        """The models of a cross-validated trial; none for any other."""
        return () if self.models[0].fold is None else self.models

    @property
    def fold_scores(self) -> list[float] | None:
        """None without folds, or without a score."""
        scores = [fold.score for fold in self.folds if fold.score is not None]
        return scores if scores and self.score is not None else None

    @property
    def is_stored(self) -> bool:
        """Whether it has ended, and the store has each of its trained models."""
        return self.stage == "ended" and all(model.folder for model in self.models)

    @property
    def rescored(self) -> Logs | None:
        """The validation logs of its stored weights, if those are not its last epoch's."""
        if not (self.is_stored or self.is_discarded) or not any(
            model.rescored for model in self.models
        ):
            return None
        return mean_logs([model.rescored or model.epochs[-1].logs for model in self.models])

    @property
    def baseline(self) -> float | None:
        """The score of the best constant prediction."""
        baselines = [model.baseline for model in self.models]
        return None if None in baselines else mean(baselines)

    @property
    def kept_epochs(self) -> int:
        """How many epochs its stored weights have had, or will have had if it is stored now."""
        return self.best_epoch or len(self.epochs)

    @property
    def status(self) -> Status:
        if self.paused_by_user or self.stage == "paused":
            return "paused"
        if self.stage == "begin":
            return "pending"
        return self.verdict if self.stage == "ended" else "running"

    @property
    def verdict(self) -> Status:
        """The status of a closed trial."""
        if self.error is not None:
            return "failed"
        return "completed" if self.reason in ("epochs", "callback") else "stopped"

    def status_at_rest(self) -> Status:
        """The status while the search is not running."""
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
    def closed(self) -> bool:
        """Whether its training is over, though its model may still have to be stored."""
        return self.stage in ("finish", "ended")

    @property
    def is_in_space(self) -> bool:
        """False if a user gave it a value that the space does not hold."""
        return not any(isinstance(value, Given) for value in self.point.values())

    @property
    def inherited(self) -> int:
        """How many of its epochs were its ancestors'."""
        return self.origin.epochs if self.origin else 0

    @property
    def extendable(self) -> bool:
        """Whether a searcher may give it more epochs."""
        if self.manual or self.paused_by_user or (self.is_discarded and self.origin):
            return False
        if self.stage == "ended":
            final = ("callback", "diverged", "replaced", "fell back")
            return self.error is None and self.reason not in final
        return self.stage == "paused"

    @property
    def last_epoch(self) -> Epoch:
        """The latest epoch; an empty one, unless the trial has a score."""
        return self.epochs[-1] if self.score is not None else Epoch()

    @property
    def row_set(self) -> str | None:
        """Which rows its latest epoch was validated on."""
        return self.epochs[-1].row_set if self.epochs else None

    @property
    def finished(self) -> "TrialRecord | None":
        """The record that has its stored model: itself, or during an extension, its fallback."""
        for record in (self, self.fallback):
            if record and record.is_stored:
                return record
        return None

    @property
    def history(self) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for epoch in self.epochs for name in epoch.logs)
        return {name: [epoch.logs.get(name, math.nan) for epoch in self.epochs] for name in names}

    def files(self) -> set[str]:
        """The stored files that it still needs."""
        files = self.fallback.files() if self.fallback else set()
        return files.union(*(model.files() for model in self.models))


def mean_epoch(folds: Sequence[ModelRecord]) -> Epoch:
    """The trial's latest epoch. A fold that its callback has ended counts as it last stood."""
    epochs = [fold.epochs[-1] for fold in folds]
    if len(epochs) == 1:
        return epochs[0]
    latest = max(folds, key=lambda fold: len(fold.epochs)).epochs[-1]
    return Epoch(
        list(latest.trained),
        list(latest.validated),
        mean_logs([epoch.logs for epoch in epochs]),
        mean([epoch.score for epoch in epochs]),
        max(epoch.at for epoch in epochs),
        sum(epoch.val_rows or 0 for epoch in epochs),
        f"{derive_seed(0, *(epoch.row_set or '' for epoch in epochs)):08x}",
    )


def mean(scores: Sequence[float | None]) -> float:
    return sum(math.nan if score is None else score for score in scores) / len(scores)


def mean_logs(logs: Sequence[Logs]) -> Logs:
    """The mean of each value that all folds have as a number, or as equally many numbers."""
    if len(logs) == 1:
        return logs[0]
    means = {name: _mean([each.get(name) for each in logs]) for name in logs[0]}
    return {name: value for name, value in means.items() if value is not None}


def _mean(values: Sequence[Any]) -> Any:
    if all(isinstance(value, int | float) for value in values):
        return mean(values)
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [_mean(items) for items in zip(*values, strict=True)]
    return None
