"""How far a trial and a search have come, and how long they will take. Every display uses this."""

from dataclasses import dataclass
from statistics import fmean

from cerebro.events import StepReport
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord


@dataclass(frozen=True)
class TrialOutlook:
    """Where a running trial stands. Its folds' steps are added up, and the rest is their mean.

    `seconds_left` are of its own training, without validation or waiting for a worker.
    """

    steps: int
    planned_steps: int | None
    loss: float | None
    learning_rate: float | None
    steps_per_s: float
    seconds_left: float | None
    validating: bool


@dataclass(frozen=True)
class SearchOutlook:
    """Where a search stands. Its `fraction` counts parts of epochs too."""

    planned_epochs: int
    fraction: float
    seconds_left: float | None


def assess_trial(trial: TrialRecord, is_driven: bool) -> TrialOutlook | None:
    """None unless the trial is under way, in a search that is running, and has reported steps."""
    reports = [model.steps.latest for model in trial.models if model.steps.latest]
    if not (is_driven and reports and trial.active and trial.stage == "train"):
        return None
    steps, planned = _count_steps(trial)
    speed = fmean(report.speed for report in reports)
    return TrialOutlook(
        steps,
        planned,
        _average([report.loss for report in reports]),
        _average([report.rate for report in reports]),
        speed,
        estimate_seconds_left(StepReport(steps, speed, planned)),
        all(model.stage != "train" for model in trial.models),
    )


def find_latest_point(trial: TrialRecord) -> float | None:
    """When its curves by step last grew. None if it has trained too briefly to have any."""
    return max((each.steps.curve[-1].at for each in trial.models if each.steps.curve), default=None)


def estimate_seconds_left(report: StepReport) -> float | None:
    if report.planned is None or not report.speed:
        return None
    return (report.planned - report.steps) / report.speed


def assess_search(state: SearchState, is_driven: bool) -> SearchOutlook:
    """The time left assumes that the rest will go as fast as what has been trained so far."""
    if state.ended:
        return SearchOutlook(state.epochs_trained, 1.0, None)
    open_trials = [trial for trial in state.trials if not trial.closed]
    planned = state.epochs_trained + sum(t.target - len(t.epochs) for t in open_trials)
    # A trial that ends itself early is a sign that those to come will too.
    spared = sum(t.target - len(t.epochs) for t in state.trials if t.reason == "callback")
    more_to_create = state.planned_trials > len(state.searched) and not state.cancelled
    if more_to_create or any(trial.stage == "paused" for trial in open_trials):
        planned = max(planned, state.planned_epochs - spared)
    begun = sum(map(_measure_epochs_begun, open_trials))
    done, left = state.epochs_trained + spared + begun, planned - state.epochs_trained - begun
    seconds = None
    if is_driven and done and left > 0:
        seconds = (state.elapsed - state.startup_s) * left / done
        if state.limits.time_budget_s is not None:
            seconds = min(seconds, max(0, state.limits.time_budget_s - state.elapsed))
    return SearchOutlook(planned, min(done / max(done + left, 1), 0.99), seconds)


def _measure_epochs_begun(trial: TrialRecord) -> float:
    """How much of its epochs an open trial has trained, beyond those that have ended."""
    steps, planned = _count_steps(trial)
    if not planned:
        return 0
    reached = trial.inherited + (trial.target - trial.inherited) * steps / planned
    return max(0, reached - len(trial.epochs))


def _count_steps(trial: TrialRecord) -> tuple[int, int | None]:
    """The steps that its models have taken, and are to take. Folds are taken to be alike."""
    steps = sum(model.steps.latest.steps for model in trial.models if model.steps.latest)
    planned = _average([_plan_steps(model, trial.target) for model in trial.models])
    return steps, None if planned is None else max(steps, round(planned * len(trial.models)))


def _plan_steps(model: ModelRecord, target: int) -> float | None:
    """What the model said in this epoch, or else what its earlier epochs suggest."""
    latest, ended = model.steps.latest, model.steps.at_epoch
    if latest and latest.planned and (latest is not ended or latest.steps < latest.planned):
        return latest.planned
    if ended is None:
        return None
    return ended.steps * (target - model.inherited) / (len(model.epochs) - model.inherited)


def _average(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
