"""A search as the fold of its events. Live runs, resumed runs and results all use this one."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Literal

from cerebro import events
from cerebro.events import Blame, Event, HopFinished, Limits, Outcome, SearchCreated
from cerebro.scheduling.indexes import Indexes, SortedTrials
from cerebro.scheduling.trial import Epoch, Origin, Status, TrialRecord

SearchStatus = Literal["running", "paused", "completed", "stopped", "failed"]


class SearchState:
    """All that the journal says of a search. Only `apply` changes it."""

    def __init__(self, created: SearchCreated) -> None:
        self.name = created.name
        self.created_at = created.at
        self.fingerprint = created.fingerprint
        self.settings = created.settings
        self.layout = created.layout
        self.mode = created.settings.mode
        self.limits = Limits(0, 0)
        self.status: SearchStatus = "running"
        self.paused_by_user = False  # and not just for want of a trial to run
        self.cancelled = False
        self.trials: list[TrialRecord] = []
        self.searched: list[TrialRecord] = []  # those that the searcher made
        self.active: dict[int, TrialRecord] = {}
        self.failures: list[TrialRecord] = []  # in the order that they happened
        self.indexes = Indexes(self.trials)
        self.uses_other_columns = bool(created.layout.statistics)  # than those that it names
        self.has_begun = False  # some trial has been built, and found to fit the table
        self.epochs_trained = 0
        self.planned_epochs = 0
        self.runs = 0
        self.elapsed = 0.0  # seconds in which a driver was running it
        self._clock = created.at

    @classmethod
    def fold(
        cls, journal: Iterable[Event], state: "SearchState | None" = None
    ) -> "SearchState | None":
        """The state after these events; None if the search has not been created.

        `state` is the fold of the events before these, and is changed in place.
        """
        for event in journal:
            if isinstance(event, SearchCreated):
                state = cls(event)
            elif state is not None:
                state.apply(event)
        return state

    @property
    def ended(self) -> bool:
        return self.status not in ("running", "paused")

    @property
    def has_work(self) -> bool:
        """Whether it needs a driver. A paused search still stores the models of stopped trials."""
        if self.status == "paused":
            return any(trial.closed for trial in self.active.values())
        return self.status == "running"

    def status_of(self, trial: TrialRecord) -> Status:
        return trial.status_at_rest() if self.status == "paused" else trial.status

    def cost(self, score: float | None) -> float:
        """`score` turned so that less is better, and no score is worst."""
        if score is None or not math.isfinite(score):
            return math.inf
        return -score if self.mode == "max" else score

    def sorted_by(self, key: Callable[..., float | None], *arguments: Hashable) -> SortedTrials:
        """The trials in order of `key(state, *arguments, trial)`, less those for which it is None.

        Asking again costs only as much as has changed since. So `key` must be the same function
        each time, and may read only its trial and the search's settings, limits and `cost`.
        """
        return self.indexes.get(SortedTrials, key, self, *arguments)

    def ranking(self) -> list[TrialRecord]:
        """The trials that can win, best first."""
        if not self.settings.held_out:  # each goes on from the one before
            return [t for t in reversed(self.trials) if t.stage == "ended" and t.model]
        ended = [t for t in self.trials if t.stage == "ended" and self.cost(t.score) < math.inf]
        return sorted(ended, key=lambda trial: self.cost(trial.score))

    @property
    def best(self) -> TrialRecord | None:
        return next(iter(self.ranking()), None)

    @property
    def comparable(self) -> bool:
        """Whether all trials that have a score were validated on the same rows."""
        return len({trial.last_epoch.row_set for trial in self.trials} - {None}) < 2

    def apply(self, event: Event) -> None:
        if isinstance(event, events.RunStarted):
            self._start(event)
        elif not event.by_user:
            self.elapsed += max(0.0, event.at - self._clock)
            self._clock = max(self._clock, event.at)
        match event:
            case events.TrialEvent():
                if isinstance(event, events.TrialCreated):
                    self._create(event)
                trial = self.trials[event.trial]
                self._change(trial, event)
                self.indexes.note_change(trial.id)
                if trial.stage == "ended":
                    self._settle(trial)
                if trial.active:
                    self.active[trial.id] = trial
                else:
                    self.active.pop(trial.id, None)
                if event.by_user and not self.paused_by_user:
                    self.status = "running"
            case events.SearchPaused():
                self.status, self.paused_by_user = "paused", bool(event.by_user)
            case events.SearchResumed():
                self.status, self.paused_by_user = "running", False
            case events.SearchCancelled():
                self.status, self.paused_by_user, self.cancelled = "running", False, True
            case events.SearchEnded():
                self.status = event.status

    def _start(self, run: events.RunStarted) -> None:
        self.cancelled &= run.limits == self.limits or not self.runs
        more_epochs = run.limits.num_epochs > self.limits.num_epochs
        self.limits, self._clock = run.limits, run.at
        self.status = "paused" if self.paused_by_user else "running"
        self.planned_epochs = run.planned_epochs or run.limits.num_models * run.limits.num_epochs
        self.runs += 1
        self.indexes.clear()
        for trial in self.trials:
            goes_on = trial.reason == "epochs" or (trial.reason == "fell back" and more_epochs)
            if goes_on and len(trial.epochs) < self._all_epochs(trial):
                trial.reason = "unpromoted"  # until the searcher extends it

    def _all_epochs(self, trial: TrialRecord) -> int:
        """The epochs at which a trial is complete."""
        return trial.target if trial.manual else max(trial.target, self.limits.num_epochs)

    def _create(self, event: events.TrialCreated) -> None:
        trial = TrialRecord(event.trial, event.point, event.params, event.epochs, event.epochs)
        trial.parent = event.like if event.parent is None else event.parent
        trial.added = trial.manual = bool(event.by_user)
        if event.parent is not None:
            parent = self.trials[event.parent]
            trial.origin = Origin(parent.id, list(parent.epochs), parent.epoch_checkpoint)
            trial.epochs = list(parent.epochs)
        self.trials.append(trial)
        if not trial.added:
            self.searched.append(trial)
        if event.replaces is not None:
            self.apply(events.TrialStopped(event.replaces, "replaced", at=event.at))

    def _change(self, trial: TrialRecord, event: events.TrialEvent) -> None:
        match event:
            case HopFinished():
                self._advance(trial, event)
            case events.HopLost():
                trial.lost_hops += 1
            case events.TrialFailed():
                self._fail(trial, event.error, event.blame)
            case events.TrialExtended():
                self._extend(trial, event)
            case events.TrialPaused() | events.TrialResumed():
                trial.paused_by_user = isinstance(event, events.TrialPaused)
            case events.TrialStopped():
                trial.reason = event.reason
                trial.manual |= event.reason == "user"
                self._rewind(trial)
            case events.TrialRewound():
                if event.to == "start":
                    trial.epochs, trial.epoch_checkpoint = trial.epochs[: trial.inherited], None
                    trial.reason = None
                self._rewind(trial)

    def _extend(self, trial: TrialRecord, event: events.TrialExtended) -> None:
        if event.falls_back and trial.fallback is None:
            if trial.closed or (event.by_user and trial.stage == "paused"):
                _keep_fallback(trial)
            elif event.by_user:
                trial.unextended_target = trial.unextended_target or trial.target
        if event.by_user and trial.closed:
            trial.manual |= trial.reason == "replaced" or event.epochs < self.limits.num_epochs
        trial.target, trial.reason, trial.extension_error = event.epochs, None, None
        if trial.closed or trial.stage == "paused":
            self._rewind(trial)

    def _rewind(self, trial: TrialRecord) -> None:
        """Stand at the end of the latest whole epoch, and face what comes next."""
        trial.checkpoint, trial.current, trial.model = trial.epoch_checkpoint, Epoch(), None
        trial.rescored = None
        scored = self.settings.held_out and len(trial.epochs) > trial.inherited
        trial.score = trial.epochs[-1].score if scored else None
        if trial.reason is None and len(trial.epochs) >= self._all_epochs(trial):
            trial.reason = "epochs"
        trial.paused_by_user &= trial.reason is None
        if trial.checkpoint is None:
            trial.stage = "ended" if trial.reason else "begin"
        elif trial.reason:
            trial.stage = "finish"
        else:
            trial.stage = "train" if len(trial.epochs) < trial.target else "paused"

    def _advance(self, trial: TrialRecord, hop: HopFinished) -> None:
        outcome = hop.outcome
        trial.checkpoint, trial.lost_hops = outcome.checkpoint, 0
        if hop.kind == "begin":
            self._begin(trial, outcome)
        elif hop.kind == "train":
            everything = range(len(self.layout.train.partitions))
            trial.current.trained += everything if trial.parallel else [hop.partition]
            if outcome.stop or len(trial.current.trained) == len(everything):
                trial.stage = "validate"
        elif hop.kind == "finish":
            trial.model, trial.model_checksums = outcome.model, outcome.model_checksums
            trial.stage = "rescore" if outcome.rescore else "ended"
        else:
            trial.current.validated.append(hop.partition)
            if outcome.logs is not None:
                self._validated(trial, outcome, outcome.logs)

    def _begin(self, trial: TrialRecord, outcome: Outcome) -> None:
        if outcome.mode and not self.mode:
            self.mode = outcome.mode
            self.indexes.clear()
        self.has_begun, trial.parallel = True, outcome.parallel
        self.uses_other_columns |= bool(outcome.other_columns)
        if outcome.point is not None and outcome.params is not None:
            trial.point, trial.params = outcome.point, outcome.params
        if trial.origin:
            trial.origin.checkpoint = None
        trial.epoch_checkpoint, trial.stage = outcome.checkpoint, "train"

    def _validated(self, trial: TrialRecord, outcome: Outcome, logs: events.Logs) -> None:
        score = math.nan if outcome.score is None else outcome.score
        held_out = self.settings.held_out
        kept = logs if held_out else {k: v for k, v in logs.items() if not k.startswith("val_")}
        if trial.stage == "rescore":
            trial.score, trial.rescored, trial.stage = score if held_out else None, kept, "ended"
        else:
            trial.current.logs, trial.current.score, trial.current.at = kept, score, self._clock
            trial.current.val_rows, trial.current.row_set = outcome.val_rows, outcome.row_set
            trial.epochs.append(trial.current)
            trial.epoch_checkpoint = outcome.checkpoint
            trial.reason = "callback" if outcome.stop else None
            self.epochs_trained += 1
            self._rewind(trial)
        if outcome.diverged:
            losses = ", ".join(f"{k} is {logs[k]}" for k in ("train_loss", "val_loss") if k in logs)
            error = f"The loss is not finite after epoch {len(trial.epochs) - 1}: {losses}."
            self._fail(trial, error, "diverged")
        elif len(trial.epochs) == trial.unextended_target:
            _keep_fallback(trial)

    def _fail(self, trial: TrialRecord, error: str, blame: Blame) -> None:
        self.uses_other_columns |= blame == "data"  # one of them may be what it lacked
        if trial.fallback:
            self._fall_back(trial, f"The cause:\n{error}")
            return
        trial.stage, trial.error, trial.blame, trial.paused_by_user = "ended", error, blame, False
        trial.score = trial.checkpoint = trial.epoch_checkpoint = trial.model = None
        if trial.origin:
            trial.origin.checkpoint = None
        self.failures.append(trial)

    def _settle(self, trial: TrialRecord) -> None:
        """Drops an ended trial's fallback, or goes back to it.

        It goes back if the trial started again and did not get as far.
        """
        if trial.fallback and (not trial.model or len(trial.epochs) < len(trial.fallback.epochs)):
            self._fall_back(trial, "It was stopped while it was training again from the start.")
        trial.fallback = trial.unextended_target = None

    def _fall_back(self, trial: TrialRecord, why: str) -> None:
        assert trial.fallback is not None
        target, manual = trial.target, trial.manual
        vars(trial).update(vars(trial.fallback))
        trial.target, trial.reason = len(trial.epochs), "fell back"
        trial.manual, trial.paused_by_user, trial.lost_hops = manual, False, 0
        trial.extension_error = (
            f"Extending it to {target} epochs failed, so it keeps the model, score and history "
            f"that it had after {trial.target}. {why}"
        )
        if trial.stage != "ended":  # its model had yet to be stored
            self._rewind(trial)


def _keep_fallback(trial: TrialRecord) -> None:
    """Keeps a copy of the trial as it stands, to go back to if its extension fails."""
    trial.unextended_target = None
    if len(trial.epochs) > trial.inherited:
        trial.fallback = replace(trial, epochs=list(trial.epochs), current=Epoch(), fallback=None)
