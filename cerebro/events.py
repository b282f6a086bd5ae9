"""What can happen in a search. The journal is a sequence of these events.

Class and field names here are the stored format: add a field with a default, never rename one.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from cerebro.layout import Layout, Profiles, SplitName

Point: TypeAlias = dict[str, Any]
"""A place in a search space: for each dimension's path, its number or its option's index.

A `Given` stands at the path of a parameter whose value the space does not hold.
"""

Logs: TypeAlias = dict[str, Any]
Mode: TypeAlias = Literal["min", "max"]
HopKind: TypeAlias = Literal["begin", "train", "validate", "finish", "rescore"]
StopReason: TypeAlias = Literal["replaced", "unpromoted", "budget", "cancelled", "user"]
Blame: TypeAlias = Literal["code", "config", "data", "diverged", "crash"]

ModelKey: TypeAlias = tuple[int, int]
"""Tells apart the models that hop: a trial's id, and the model's number within the trial."""


@dataclass(frozen=True)
class Opaque:
    """Stands for an object among stored parameters; `index` is its place in an `hp_choice`."""

    name: str
    index: int | None = None

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclass(frozen=True)
class Given:
    """A value that a user chose for one trial."""

    value: Any


@dataclass(frozen=True)
class Checkpoint:
    """A trial's whole state, as the names of two files."""

    variables: str
    sidecar: str
    variables_checksum: str | None = None
    sidecar_checksum: str | None = None

    @property
    def checksums(self) -> dict[str, str | None]:
        return {self.variables: self.variables_checksum, self.sidecar: self.sidecar_checksum}


@dataclass(frozen=True)
class Settings:
    """What holds for a search's whole life, but for `fuse`, which each run chooses."""

    metric: str = "loss"
    mode: Mode | None = None
    seed: int = 0
    shuffle: bool = True
    visit_order: Literal["dynamic", "fixed"] = "dynamic"
    held_out: bool = True  # False if trials train on the validation rows too, and so have no score
    keep: Literal["last", "best"] = "last"
    has_scorer: bool = False  # which gives the metric
    epochs_per_pass: int = 1
    in_order: bool = False  # shuffle="never": partitions are also met in the table's order
    fuse: bool = True  # whether a framework's own runner trains the models, in groups
    whole_batches: bool = True  # whether short epochs are cut between a trial's batches
    epochs_per_shape: float = 0  # that the first run expected to train, over all models of a shape

    @property
    def keeps_order(self) -> bool:
        """Whether the table is prepared in its order."""
        return self.in_order or not self.shuffle


@dataclass(frozen=True)
class Limits:
    """How far a search goes. A later run may raise these."""

    num_models: int
    num_epochs: int
    time_budget_s: float | None = None


@dataclass(frozen=True)
class Share:
    """One worker's part in an epoch that several train at once. Rank 0 leads, and reports it."""

    team: str  # the leader's attempt
    rank: int
    size: int
    partitions: tuple[int, ...]


@dataclass(frozen=True)
class Hop:
    """One step of one trial, on one worker.

    `first` and `last` mark the ends of a pass over the partitions. Hops that begin or finish a
    trial only look at a few rows of `partition`. A child begins from its parent's checkpoint;
    if `exact`, with all of its parameters or not at all. A trial that finishes with `best` stores
    the model of that checkpoint. A `witness` reports its inventory as it begins. A child keeps its
    own weights at the positions `constants`. `own_epochs` are those that the trial is to train
    itself, without its ancestors'. Its schedules end after `planned_epochs`, or with None after
    the search's.
    """

    attempt: str
    trial: int
    kind: HopKind
    epoch: int
    partition: int
    point: Point
    checkpoint: Checkpoint | None = None
    first: bool = False
    last: bool = False
    parent_point: Point | None = None
    exact: bool = False
    share: Share | None = None
    fold: int | None = None
    best: Checkpoint | None = None
    witness: bool = False
    constants: tuple[int, ...] = ()
    rival: Point | None = None  # begin: another trial's, whose loss must be the same
    own_epochs: range = field(default=range(0), compare=False)
    planned_epochs: int | None = field(default=None, compare=False)

    @property
    def key(self) -> ModelKey:
        return self.trial, self.fold or 0

    @property
    def split(self) -> SplitName:
        return get_split(self.kind)


Group: TypeAlias = tuple[Hop, ...]
"""Hops of one kind on one partition, which a worker makes together.

They are sent and answered as one, under the first one's attempt. Most groups have one member.
"""


def get_split(kind: HopKind) -> SplitName:
    return "val" if kind in ("validate", "rescore") else "train"


@dataclass(frozen=True)
class StepReport:
    """Where a model's training stands. It counts its own optimizer steps, and not its ancestors'.

    `loss` is the mean since its hop's previous report, and `speed` is in steps a second.
    """

    steps: int
    speed: float
    planned: int | None = None
    loss: float | None = None
    rate: float | None = None  # the learning rate


@dataclass(frozen=True)
class Outcome:
    """What a hop achieved. Each kind of hop fills only the fields that concern it."""

    checkpoint: Checkpoint
    logs: Logs | None = None  # the last hop of a validation pass; under the history's names
    score: float | None = None
    stop: bool = False  # a callback, or a loss that is not finite, ends the training
    diverged: bool = False
    mode: Mode | None = None  # begin
    parallel: str | None = None  # begin: the trial's data-parallel mode
    group_key: str | None = None  # begin, and train after a resume: equal for models that may fuse
    state_bytes: int | None = None  # with a key: the size of the model's state
    planned_epochs: int | None = None  # train: what its schedules are laid out for, if anything
    alone: str | None = None  # train: why it cannot be fused, as a clause
    point: Point | None = None  # begin: a child's point, without changes that cannot take effect
    params: dict[str, Any] | None = None
    model: str | None = None  # finish: the folder of the stored model
    rescore: bool = False  # finish: the weights are not those that were last validated
    val_rows: int | None = None  # with `logs`: how many rows were validated on, and which
    row_set: str | None = None
    waited: float | None = None  # of the hop's seconds, those in which it had no rows to work on
    model_checksums: dict[str, str] | None = None  # finish: of each file in that folder
    # The columns that it reads beside the search's own. The journal has only whether there are any,
    other_columns: tuple[str, ...] | Literal[True] | None = None
    profiles: Profiles | None = None  # and what they hold, if no trial has read them before
    baseline: float | None = None  # finish: the score of the best constant prediction
    costs: dict[str, float] | None = None  # finish: its "parameters" and "seconds_per_row"
    logged_score: Literal[True] | None = None  # finish: a callback gave its score
    inventory: dict[str, str | float] | None = None  # begin, of a witness: what was built
    loss: str | None = None  # begin: the digest of its loss, if that ranks trials
    loss_changers: list[str] | None = None  # begin: the parameters found to change that loss
    written_files: list[str] | None = None  # begin: those that its callbacks are known to write
    constants: tuple[int, ...] | None = None  # begin: the weights that a child did not take over
    report: StepReport | None = None  # train: as the hop ended


@dataclass(frozen=True)
class Place:
    """Where a worker runs."""

    worker: int
    host: str = ""
    device: str = ""
    pid: int = 0


@dataclass(frozen=True)
class Event:
    """One record in the journal.

    One that is `by_user` records an action, and may be written while no driver runs.
    """

    at: float = field(default=0.0, kw_only=True)
    by_user: Literal[True] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class EarlierTrial:
    """A trial of another search, placed in this one's space.

    `point` lacks the dimensions that are new. Of two trials, that with less `cost` did better. It
    has none if it was scored at another point, or by another metric.
    """

    point: Point
    cost: float | None


@dataclass(frozen=True)
class SearchCreated(Event):
    """The first event, with all that defines the search. `warm_start` has the best first."""

    name: str
    fingerprint: dict[str, str]
    settings: Settings
    layout: Layout
    warm_start: tuple[EarlierTrial, ...] | None = None


@dataclass(frozen=True)
class TableReplaced(Event):
    """The search goes on with a table that has changed only in columns that no trial has used."""

    fingerprint: dict[str, str]  # the parts that change
    layout: Layout


@dataclass(frozen=True)
class GridGrown(Event):
    """The grid has gained values. `points` are where its trials now lie, by id."""

    fingerprint: dict[str, str]  # all parts of the space's, and the objects'
    points: tuple[Point, ...]
    params: tuple[dict[str, Any], ...]  # in which an object may have another index


@dataclass(frozen=True)
class ModelsDiscarded(Event):
    """These trials are not among the best `keep_models`, and lose their models and checkpoints."""

    trials: tuple[int, ...]


@dataclass(frozen=True)
class RunStarted(Event):
    """A driver took up the search, for the first time or to resume or extend it."""

    limits: Limits
    planned_epochs: int | None = None  # about how many the searcher will train in all
    planned_trials: int | None = None  # if the space has fewer points than `num_models`
    fuse: bool | None = None  # if the run chooses otherwise than the one before


@dataclass(frozen=True)
class SearchPaused(Event):
    """The search is paused.

    Unless `by_user`, only paused trials were left, and it goes on as soon as one does.
    """


@dataclass(frozen=True)
class SearchResumed(Event):
    """A paused search goes on."""


@dataclass(frozen=True)
class SearchCancelled(Event):
    """The searcher proposes nothing more, until a run has other limits."""


@dataclass(frozen=True)
class SearchEnded(Event):
    """The search has no more work, unless a later run or an action gives it some."""

    status: Literal["completed", "stopped", "failed"]
    error: str | None = None  # why its trials cannot be in one search


@dataclass(frozen=True)
class TrialEvent(Event):
    """An event that concerns one trial."""

    trial: int


@dataclass(frozen=True)
class TrialCreated(TrialEvent):
    """A new trial, which is to train until it has `epochs`.

    One with a `parent` goes on from the end of the parent's latest epoch. One that is only `like`
    another is its clone without the weights. `request` tells apart the REST requests that made one.
    """

    point: Point
    params: dict[str, Any]
    epochs: int
    parent: int | None = None
    replaces: int | None = None
    like: int | None = None
    request: str | None = None


@dataclass(frozen=True)
class TrialExtended(TrialEvent):
    """The trial is to train until it has `epochs`. A failure undoes the extension."""

    epochs: int
    request: str | None = None  # as for `TrialCreated`


@dataclass(frozen=True)
class TrialPaused(TrialEvent):
    """The user paused the trial."""


@dataclass(frozen=True)
class TrialResumed(TrialEvent):
    """The user let the trial go on."""


@dataclass(frozen=True)
class TrialStopped(TrialEvent):
    """The trial drops any part of an epoch, and finishes."""

    reason: StopReason


@dataclass(frozen=True)
class TrialRewound(TrialEvent):
    """The latest checkpoint is not in the store, so the trial goes back to one that is."""

    to: Literal["epoch", "start"]


@dataclass(frozen=True)
class TrialFailed(TrialEvent):
    """An error ended the trial, or its extension, perhaps in a `hop`: its kind, partition, fold."""

    error: str
    blame: Blame
    hop: tuple[HopKind, int, int | None] | None = None


@dataclass(frozen=True)
class HopFinished(TrialEvent):
    """A hop succeeded, and its checkpoint is now the trial's."""

    kind: HopKind
    partition: int
    place: Place
    seconds: float
    outcome: Outcome
    sent: float | None = None  # when the driver sent it; `seconds` are of its own work only
    team: tuple[Place, ...] | None = None  # the others, if it trained all partitions at once
    fold: int | None = None
    others: tuple[float, float] | None = None  # the seconds of its group's members before and after

    @property
    def span(self) -> tuple[float, float]:
        """When it started and ended. A group's members are laid out as if they had taken turns."""
        before, after = self.others or (0, 0)
        end = self.at - after
        if before:
            return end - self.seconds, end
        return (end if self.sent is None else self.sent), end

    @property
    def places(self) -> tuple[Place, ...]:
        return self.place, *(self.team or ())


@dataclass(frozen=True)
class StepsTaken(TrialEvent):
    """A report from within a hop of training. It is only shown: no checkpoint has those steps."""

    report: StepReport
    fold: int | None = None


@dataclass(frozen=True)
class HopLost(TrialEvent):
    """A hop's worker was lost before it replied."""

    place: Place
    reason: str
    fold: int | None = None
