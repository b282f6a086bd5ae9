"""A search, its trials, hops and events, in the shapes that `bodies` describes."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from cerebro import events
from cerebro.jobs.reports import describe_trial, winners
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.server.catalogue import SearchSnapshot
from cerebro.server.causes import extract_cause
from cerebro.tracking.display.standings import score_name
from cerebro.tracking.metrics import COSTS, collect_fold_metrics, collect_metrics, find_direction
from cerebro.tracking.outlook import SearchOutlook, assess_search, find_latest_point

Json = dict[str, Any]

_INTERNAL = {"fingerprint", "layout", "point", "checkpoint", "model", "model_checksums"}
_INTERNAL |= {"other_columns", "profiles", "warm_start", "request", "others", "state_bytes"}
_INTERNAL |= {"inventory", "loss", "loss_changers", "written_files", "constants", "points", "hop"}


def search(snapshot: SearchSnapshot) -> Json:
    state, stored_job, status = snapshot.state, snapshot.stored_job, snapshot.status
    view = _blank(snapshot.folder.name, status, snapshot.error)
    view |= {"steerable": stored_job is not None, "events": snapshot.follower.seen}
    if state is not None:
        view |= winners(state)
        view |= {"metric": score_name(state), "mode": state.mode, "comparable": state.comparable}
        view["modes"] = {n: find_direction(state, n) for n in (*sorted(state.logged_names), *COSTS)}
        view |= {"progress": _progress(state, status), "created_at": state.created_at}
    return view | {"created_at": stored_job.submitted_at} if stored_job else view


def unreadable(name: str, error: str) -> Json:
    """The summary of a search whose files cannot be read."""
    return _blank(name, "failed", error)


def _blank(name: str, status: str, error: str | None) -> Json:
    return {
        "name": name,
        "status": status,
        **winners(None),
        "metric": None,
        "mode": None,
        "modes": {},
        "comparable": True,
        "progress": {
            "trials": {},
            "epochs": 0,
            "elapsed_s": 0,
            **asdict(SearchOutlook(0, 0, None)),
        },
        "created_at": None,
        "error": error,
        "steerable": False,
        "events": 0,
    }


def trial(state: SearchState, record: TrialRecord, search_status: str) -> Json:
    return describe_trial(state, record, search_status == "running") | {
        "status": _status(record, search_status),
        "target_epochs": record.target,
        "held": record.paused_by_user,
        "has_model": record.finished is not None,
        "waiting": record.stage == "paused" and not record.paused_by_user,
        "plotted_at": find_latest_point(record),
        "metrics": collect_metrics(state, record),
        "fold_metrics": collect_fold_metrics(state, record),
        "cause": record.failure and extract_cause(record.failure),
    }


def trial_detail(state: SearchState, record: TrialRecord, search_status: str) -> Json:
    visits = [list(epoch.trained) for epoch in record.epochs]
    return trial(state, record, search_status) | {"history": record.history, "visits": visits}


def steps(record: TrialRecord) -> list[Json]:
    """A `bodies.StepPoint` for each point of the curves of a trial's models."""
    return [
        {"fold": model.fold, "step": report.steps, "at": at, "loss": report.loss}
        | {"learning_rate": report.rate, "steps_per_s": report.speed}
        for model in record.models
        for at, report in model.steps.curve
    ]


def hops(event: events.HopFinished | events.HopLost) -> list[Json]:
    """A `bodies.Hop` for each of the workers of the event's hop."""
    view: Json = {"trial": event.trial, "kind": "lost", "partition": None, "seconds": 0}
    view |= {"start": event.at, "end": event.at, "fold": event.fold}
    places: tuple[events.Place, ...] = (event.place,)
    if isinstance(event, events.HopFinished):
        places, partition = event.places, None if event.team else event.partition
        view |= {"kind": event.kind, "partition": partition, "seconds": event.seconds}
        view["start"], view["end"] = event.span
    return [view | {"worker": p.worker, "host": p.host, "device": p.device} for p in places]


def event(journalled: events.Event) -> Json:
    """An event's type and fields, less those that only Cerebro needs."""
    fields = asdict(
        journalled, dict_factory=lambda pairs: {k: v for k, v in pairs if k not in _INTERNAL}
    )
    return {"type": type(journalled).__name__, **fields, "by_user": bool(journalled.by_user)}


def _status(record: TrialRecord, search_status: str) -> str:
    return record.status if search_status == "running" else record.status_at_rest()


def _progress(state: SearchState, status: str) -> Json:
    return {
        "trials": Counter(_status(trial, status) for trial in state.trials),
        "epochs": state.epochs_trained,
        "elapsed_s": state.elapsed,
        **asdict(assess_search(state, status == "running")),
    }
