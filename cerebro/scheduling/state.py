"""A search as the fold of its events. Live runs, resumed runs and results all use this one."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from cerebro import events
from cerebro.events import Blame, Event, HopFinished, Limits, ModelKey, Outcome, SearchCreated
from cerebro.scheduling.builds import Builds
from cerebro.scheduling.indexes import Indexes, SortedTrials
from cerebro.scheduling.model_record import BestEpoch, Epoch, ModelRecord
from cerebro.scheduling.row_sets import align_costs
from cerebro.scheduling.step_log import CurvePoint, StepLog
from cerebro.scheduling.trial import Origin, Status, TrialRecord, mean, mean_epoch
from cerebro.seeds import derive_seed

SearchStatus = Literal["running", "paused", "completed", "stopped", "failed"]


class Result(NamedTuple):
    """A trial's cost after so many epochs. A failure has no epochs, and an infinite cost."""

    trial: int
    epochs: int
    cost: float
    row_set: str | None = None


class SearchState:
    """All that the journal says of a search. Only `apply` changes it."""

    def __init__(self, created: SearchCreated) -> None:
        self.name = created.name
        self.created_at = created.at
        self.fingerprint = created.fingerprint
        self.settings = created.settings
        self.layout = created.layout
        self.warm_start = created.warm_start or ()
        self.sampling_seed = created.settings.seed
        if self.warm_start:  # or it would draw the earlier search's points again
            self.sampling_seed = derive_seed(self.sampling_seed, "warm", repr(self.warm_start))
        self.mode = created.settings.mode
        self.limits = Limits(0, 0)
        self.status: SearchStatus = "running"
        self.paused_by_user = False  # and not just for want of a trial to run
        self.cancelled = False
        self.trials: list[TrialRecord] = []
        self.searched: list[TrialRecord] = []  # those that the searcher made
        self.active: dict[int, TrialRecord] = {}
        self.failures: list[TrialRecord] = []  # in the order that they happened
        self.results: list[Result] = []  # likewise; it only ever grows
        self.logged_names: set[str] = set()  # of all epochs so far
        self.repeats: set[tuple[int, int]] = set()  # trials and epochs with another's very logs
        self._first_to_log: dict[tuple[int, int], int] = {}  # by epochs and hash of the logs
        self.row_sets: dict[str | None, None] = {}  # of all epochs so far, as an ordered set
        self.results_at_last_draw = 0  # how many there were when the searcher last made a trial
        self.drawn_before_growth = 0  # of the searcher's trials, those of a smaller grid
        self.indexes = Indexes(self.trials)
        self.builds = Builds()
        self.refusal: str | None = None  # why it failed, if its trials cannot be in one search
        self.uses_unknown_columns = False  # a trial has failed on columns that it never named
        self.has_begun = False  # some trial has been built, and found to fit the table
        self.reasons_to_be_alone: set[str] = set()  # all that runners have given
        self.epochs_trained = 0
        self.planned_trials = self.planned_epochs = 0
        self.runs = 0
        self.elapsed = 0.0  # seconds in which a driver was running it
        self.startup_s = 0.0  # of those, the ones before its training began
        self._has_trained = False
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
    def num_folds(self) -> int:
        """0 for a holdout."""
        return len(self.layout.folds or ())

    @property
    def ended(self) -> bool:
        return self.status not in ("running", "paused")

    @property
    def has_work(self) -> bool:
        """Whether it needs a driver. A paused search still stores the models of stopped trials."""
        if self.status == "paused":
            return any(trial.closed for trial in self.active.values())
        return self.status == "running"

    def get_status(self, trial: TrialRecord) -> Status:
        return trial.status_at_rest() if self.status == "paused" else trial.status

    def get_model(self, key: ModelKey) -> ModelRecord:
        trial, number = key
        return self.trials[trial].models[number]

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

    def standings(self) -> list[TrialRecord]:
        """All trials: those of each set of rows together, best first; then those with no score."""
        places = {rows: place for place, rows in enumerate(self.row_sets)}

        def order(trial: TrialRecord) -> tuple[float, float]:
            cost = self.cost(trial.score)
            return places[trial.row_set] if cost < math.inf else math.inf, cost

        return sorted(self.trials, key=order)

    def aligned_costs(self) -> dict[int, float]:
        """By id, a cost for each trial with a score, which compares it within its set of rows."""
        trials = [trial for trial in self.trials if self.cost(trial.score) < math.inf]
        costs = align_costs([self.cost(t.score) for t in trials], [t.row_set for t in trials])
        return {trial.id: cost for trial, cost in zip(trials, costs, strict=True)}

    def rankings(self, with_discarded: bool = False) -> dict[str | None, list[TrialRecord]]:
        """For each set of rows, the `finished` records that can win there, best first."""
        finished = [
            trial.finished or trial
            for trial in self.trials
            if trial.finished or (with_discarded and trial.is_discarded)
        ]
        if not self.settings.held_out:  # each goes on from the one before
            return {None: finished[::-1]} if finished else {}
        rankings: dict[str | None, list[TrialRecord]] = {}
        for trial in finished:
            if self.cost(trial.score) < math.inf:
                rankings.setdefault(trial.row_set, []).append(trial)
        for ranking in rankings.values():
            ranking.sort(key=lambda trial: self.cost(trial.score))
        return rankings

    def ranking(self, with_discarded: bool = False) -> list[TrialRecord]:
        """The one ranking of all trials. It is empty if they were validated on different rows."""
        return next(iter(self.rankings(with_discarded).values()), []) if self.comparable else []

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
            case events.StepsTaken():
                model = self.trials[event.trial].get_model(event.fold)
                model.steps = model.steps.add_report(CurvePoint(event.at, event.report))
                self._has_trained = True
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
            case events.TableReplaced():
                self.layout = event.layout
                self.fingerprint = self.fingerprint | event.fingerprint
            case events.GridGrown():
                self._relocate(event)
            case events.ModelsDiscarded():
                for number in event.trials:
                    self.trials[number].discard()
                    self.indexes.note_change(number)
            case events.SearchPaused():
                self.status, self.paused_by_user = "paused", bool(event.by_user)
            case events.SearchResumed():
                self.status, self.paused_by_user = "running", False
            case events.SearchCancelled():
                self.status, self.paused_by_user, self.cancelled = "running", False, True
            case events.SearchEnded():
                self.status, self.refusal = event.status, event.error

    def _start(self, run: events.RunStarted) -> None:
        self.cancelled &= run.limits == self.limits or not self.runs
        more_epochs = run.limits.num_epochs > self.limits.num_epochs
        self.limits, self._clock = run.limits, run.at
        if run.fuse is not None:
            self.settings = replace(self.settings, fuse=run.fuse)
        self.status = "paused" if self.paused_by_user else "running"
        self.planned_epochs = run.planned_epochs or run.limits.num_models * run.limits.num_epochs
        self.planned_trials = run.planned_trials or run.limits.num_models
        self.runs, self.refusal = self.runs + 1, None
        self.indexes.clear()
        for trial in self.trials:
            for model in trial.models:
                model.steps = model.steps.drop_hop()
            goes_on = trial.reason == "epochs" or (trial.reason == "fell back" and more_epochs)
            if goes_on and len(trial.epochs) < self.count_all_epochs(trial):
                trial.reason = "unpromoted"  # until the searcher extends it

    def _relocate(self, grown: events.GridGrown) -> None:
        kept = {k: v for k, v in self.fingerprint.items() if not k.startswith("space:")}
        self.fingerprint, self.drawn_before_growth = kept | grown.fingerprint, len(self.searched)
        for trial, point, params in zip(self.trials, grown.points, grown.params, strict=True):
            for record in filter(None, (trial, trial.fallback)):
                record.point, record.params = point, params
        self.indexes.clear()

    def count_all_epochs(self, trial: TrialRecord) -> int:
        """The epochs at which a trial is complete."""
        return trial.target if trial.manual else max(trial.target, self.limits.num_epochs)

    def _create(self, event: events.TrialCreated) -> None:
        folds = range(self.num_folds) or [None]
        models = tuple(ModelRecord(event.trial, fold) for fold in folds)
        trial = TrialRecord(
            event.trial, event.point, event.params, event.epochs, event.epochs, models, event.like
        )
        trial.added = trial.manual = bool(event.by_user)
        if event.parent is not None:
            _inherit(trial, self.trials[event.parent])
        self.trials.append(trial)
        if not trial.added:
            self.searched.append(trial)
            self.results_at_last_draw = len(self.results)
        if event.replaces is not None:
            self.apply(events.TrialStopped(event.replaces, "replaced", at=event.at))

    def _change(self, trial: TrialRecord, event: events.TrialEvent) -> None:
        match event:
            case HopFinished():
                self._advance(trial, trial.get_model(event.fold), event)
            case events.HopLost():
                model = trial.get_model(event.fold)
                model.lost_hops, model.steps = model.lost_hops + 1, model.steps.drop_hop()
            case events.TrialFailed():
                self._fail(trial, event.error, event.blame)
                trial.failed_hop = event.hop if trial.error else None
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
                    _forget_training(trial)
                self._rewind(trial)

    def _extend(self, trial: TrialRecord, event: events.TrialExtended) -> None:
        if trial.fallback is None:
            if trial.closed or (event.by_user and trial.stage == "paused"):
                _keep_fallback(trial)
            elif event.by_user:
                trial.unextended_target = trial.unextended_target or trial.target
        if event.by_user and trial.closed:
            trial.manual |= trial.reason == "replaced" or event.epochs < self.limits.num_epochs
        trial.target, trial.reason, trial.extension_error = event.epochs, None, None
        if trial.is_discarded:
            _forget_training(trial)
        if trial.closed or trial.stage == "paused":
            self._rewind(trial)

    def _rewind(self, trial: TrialRecord) -> None:
        """Stand at the end of the latest complete epoch, and face what comes next."""
        trial.score = self._get_kept_score(trial)
        for model in trial.models:
            model.checkpoint, model.current = model.epoch_checkpoint, Epoch()
            model.steps = model.steps.drop_epoch()
            model.score, model.rescored, model.folder = self._get_kept_score(model), None, None
        if trial.reason is None and len(trial.epochs) >= self.count_all_epochs(trial):
            trial.reason = "epochs"
        trial.paused_by_user &= trial.reason is None
        if not all(model.checkpoint for model in trial.models):
            trial.stage = "ended" if trial.reason else "begin"
        elif trial.reason:
            trial.stage = "finish"
        else:
            trial.stage = "train" if len(trial.epochs) < trial.target else "paused"
        _set_model_stages(trial)

    def _get_kept_score(self, record: TrialRecord | ModelRecord) -> float | None:
        if self.settings.held_out and len(record.epochs) > record.inherited:
            return record.epochs[record.kept_epochs - 1].score
        return None

    def _advance(self, trial: TrialRecord, model: ModelRecord, hop: HopFinished) -> None:
        outcome = hop.outcome
        model.checkpoint, model.lost_hops = outcome.checkpoint, 0
        if outcome.group_key:
            model.group_key, model.state_bytes = outcome.group_key, outcome.state_bytes or 0
        if outcome.alone:
            self.reasons_to_be_alone.add(outcome.alone)
        if outcome.profiles:
            self.layout = self.layout.describing(outcome.profiles)
        if hop.kind == "begin":
            self._begin(trial, model, outcome)
        elif hop.kind == "train":
            model.is_alone, self._has_trained = outcome.alone is not None, True
            if outcome.report:
                model.steps = model.steps.end_hop(CurvePoint(hop.at, outcome.report), hop.seconds)
            model.current.planned_epochs = outcome.planned_epochs
            everything = range(len(self.layout.train.partitions))
            model.current.trained += everything if trial.parallel else [hop.partition]
            if outcome.stop or len(model.current.trained) == len(everything):
                model.stage = "validate"
        elif hop.kind == "finish":
            model.folder, model.checksums = outcome.model, outcome.model_checksums
            model.stage = "rescore" if outcome.rescore else "ended"
            model.costs = outcome.costs
            model.baseline, trial.logged_score = outcome.baseline, bool(outcome.logged_score)
        else:
            model.current.validated.append(hop.partition)
            if outcome.logs is not None:
                self._end_validation(trial, model, outcome, outcome.logs)
        if trial.stage != "ended" and all(each.stage == "ended" for each in trial.models):
            trial.stage = "ended"
            if trial.score is not None:
                trial.score = mean([each.score for each in trial.models])

    def _begin(self, trial: TrialRecord, model: ModelRecord, outcome: Outcome) -> None:
        if outcome.mode and not self.mode:
            self.mode = outcome.mode
            self.indexes.clear()
        if not self._has_trained:
            self.startup_s = self.elapsed
        self.has_begun, trial.parallel = True, outcome.parallel
        if outcome.point is not None and outcome.params is not None:
            trial.point, trial.params = outcome.point, outcome.params
        self.builds.note(trial, model.fold, outcome)
        model.parent_checkpoint, model.constants = None, outcome.constants or ()
        model.epoch_checkpoint = outcome.checkpoint
        model.stage = trial.stage = "train"

    def _end_validation(
        self, trial: TrialRecord, model: ModelRecord, outcome: Outcome, logs: events.Logs
    ) -> None:
        score = math.nan if outcome.score is None else outcome.score
        held_out, epoch = self.settings.held_out, len(trial.epochs)
        kept = logs if held_out else {k: v for k, v in logs.items() if not k.startswith("val_")}
        rescored = model.stage == "rescore"
        if rescored:
            model.score, model.rescored, model.stage = score if held_out else None, kept, "ended"
        else:
            current = model.current
            current.logs, current.score, current.at = kept, score, self._clock
            current.val_rows, current.row_set = outcome.val_rows, outcome.row_set
            current.stop, model.stage = outcome.stop, "waiting"
            if all(each.stage == "waiting" for each in trial.models):
                self._end_epoch(trial, outcome.diverged)
        if outcome.diverged and trial.best_epoch and not (rescored or trial.fallback):
            trial.reason = "diverged"
            self._rewind(trial)
        elif outcome.diverged:
            losses = ", ".join(f"{k} is {logs[k]}" for k in ("train_loss", "val_loss") if k in logs)
            where = "" if model.fold is None else f" of fold {model.fold}"
            error = f"The loss{where} is not finite after epoch {epoch - rescored}: {losses}."
            self._fail(trial, error, "diverged")
        elif len(trial.epochs) == trial.unextended_target:
            _keep_fallback(trial)

    def _end_epoch(self, trial: TrialRecord, diverged: bool) -> None:
        for model in trial.models:
            if model.current.validated:
                model.epochs.append(model.current)
                model.epoch_checkpoint, model.steps = model.checkpoint, model.steps.end_epoch()
        trial.epochs.append(mean_epoch(trial.models))
        trial.reason = "callback" if all(model.stopped_early for model in trial.models) else None
        to_beat = self.cost(trial.score if trial.best_epoch else None)
        is_best = not diverged and self.cost(trial.epochs[-1].score) < to_beat
        if self.settings.keep == "best" and is_best:
            trial.best_epoch = len(trial.epochs)
            for model in trial.models:
                model.best = BestEpoch(len(model.epochs), model.epoch_checkpoint)
        self.epochs_trained += 1
        self.logged_names.update(trial.epochs[-1].logs)
        logged = len(trial.epochs), hash(repr(sorted(trial.epochs[-1].logs.items())))
        if self._first_to_log.setdefault(logged, trial.id) != trial.id:
            self.repeats.add((trial.id, len(trial.epochs)))
        kept = trial.epochs[trial.kept_epochs - 1]
        self.results.append(
            Result(trial.id, len(trial.epochs), self.cost(kept.score), kept.row_set)
        )
        self.row_sets[trial.row_set] = None
        self._rewind(trial)

    def _fail(self, trial: TrialRecord, error: str, blame: Blame) -> None:
        self.uses_unknown_columns |= blame == "data"  # any may be what it lacked
        if trial.fallback:
            self._fall_back(trial, f"The cause:\n{error}")
            return
        trial.error, trial.blame, trial.paused_by_user = error, blame, False
        trial.stage, trial.score, trial.best_epoch = "ended", None, None
        for model in trial.models:
            model.stage, model.score, model.best, model.folder = "ended", None, None, None
            model.checkpoint = model.epoch_checkpoint = model.parent_checkpoint = None
        self.failures.append(trial)
        self.results.append(Result(trial.id, 0, math.inf))

    def _settle(self, trial: TrialRecord) -> None:
        """Drops an ended trial's fallback, or goes back to it.

        It goes back if the trial started again and did not get as far.
        """
        if trial.fallback and (
            not trial.is_stored or len(trial.epochs) < len(trial.fallback.epochs)
        ):
            self._fall_back(trial, "It was stopped while it was training again from the start.")
        trial.fallback = trial.unextended_target = None

    def _fall_back(self, trial: TrialRecord, why: str) -> None:
        assert trial.fallback is not None
        target, manual = trial.target, trial.manual
        vars(trial).update(vars(trial.fallback))
        trial.target, trial.reason = len(trial.epochs), "fell back"
        trial.manual, trial.paused_by_user = manual, False
        for model in trial.models:
            model.lost_hops = 0
        trial.extension_error = (
            f"Extending it to {target} epochs failed, so it keeps the model, score and history "
            f"that it had after {trial.target}. {why}"
        )
        if trial.stage != "ended":  # its model had yet to be stored
            self._rewind(trial)


def _inherit(child: TrialRecord, parent: TrialRecord) -> None:
    """Have a new trial go on from the end of its parent's latest epoch."""
    child.parent, child.origin = parent.id, Origin(parent.id, len(parent.epochs))
    child.epochs = list(parent.epochs)
    for model, source in zip(child.models, parent.models, strict=True):
        model.epochs, model.inherited = list(source.epochs), len(source.epochs)
        model.parent_checkpoint = source.epoch_checkpoint


def _forget_training(trial: TrialRecord) -> None:
    trial.epochs = trial.epochs[: trial.inherited]
    trial.best_epoch = trial.reason = None
    trial.is_discarded = False
    for model in trial.models:
        model.epochs = model.epochs[: model.inherited]
        model.epoch_checkpoint = model.best = None
        model.steps = StepLog()


def _set_model_stages(trial: TrialRecord) -> None:
    """Give each model its next hop, between epochs. One that stopped early waits for the rest."""
    some_go_on = not all(model.stopped_early for model in trial.models)
    for model in trial.models:
        if trial.stage == "paused" or (
            trial.stage == "train" and model.stopped_early and some_go_on
        ):
            model.stage = "waiting"
        elif trial.stage == "begin" and model.checkpoint:
            model.stage = "train"
        else:
            model.stage = trial.stage


def _keep_fallback(trial: TrialRecord) -> None:
    """Keeps a copy of the trial as it stands, to go back to if its extension fails."""
    trial.unextended_target = None
    if len(trial.epochs) > trial.inherited:
        trial.fallback = replace(trial.snapshot(), fallback=None)
