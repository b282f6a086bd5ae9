"""The routes under /api/v1."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import quote

from anyio import from_thread
from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from starlette.types import Receive, Scope, Send

from cerebro.driver.follower import KEPT_HOPS
from cerebro.errors import CerebroError, ConfigError, Damaged, Untimely
from cerebro.events import Mode, TrialCreated
from cerebro.jobs.reports import as_json
from cerebro.jobs.schema import Order
from cerebro.models.artifact import Member, ModelArtifact
from cerebro.models.stored_model import StoredModel
from cerebro.scheduling import steering
from cerebro.scheduling.importances import importances
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.server import bodies, views
from cerebro.server.catalogue import Catalogue, NotFound, SearchSnapshot
from cerebro.server.metrics import params_and_costs
from cerebro.server.stream import stream
from cerebro.storage.search_folder import SearchFolder
from cerebro.training.serving.child_process import call_in_child
from cerebro.training.serving.members import dump_network, find_serving

_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": bodies.Problem, "description": description}
    for status, description in {
        400: "The body cannot be read.",
        401: "The token is missing or wrong.",
        404: "There is no such search or trial.",
        409: "The search or the trial is in no state for this.",
        413: "The body is over 1 MiB.",
        422: "A field is wrong.",
    }.items()
}
_FILE: Any = {
    200: {"content": {"application/octet-stream": {}}, "description": "The model's file."}
}
_EVENTS: Any = {200: {"content": {"text/event-stream": {}}, "description": "The journal's events."}}

router = APIRouter(
    prefix="/api/v1/searches",
    responses=_PROBLEMS,
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # only for OpenAPI: `Guards` checks it
)

Offset = Annotated[int, Query(ge=0)]
IdempotencyKey = Annotated[
    str, Header(description="The same request with the same key is carried out only once.")
]


class Reply(Response):
    """A JSON reply that skips FastAPI's validation, which is slow for thousands of trials."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return as_json(content).encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send it compressed. Doing so for the whole app would hold up models and events."""
        await GZipMiddleware(super().__call__, compresslevel=3)(scope, receive, send)


@router.post("", status_code=202, response_model=bodies.SearchSummary)
def submit_search(request: Request, job: Order, idempotency_key: IdempotencyKey = "") -> Reply:
    """Queue a search. The body is a job file's content, less `store`."""
    name = request.app.state.job_queue.submit(job, _identify_request(idempotency_key, job))
    return Reply(_search(request, name), 202, {"Location": f"{router.prefix}/{quote(name)}"})


@router.get("", response_model=bodies.SearchPage)
def list_searches(
    request: Request, offset: Offset = 0, limit: Annotated[int, Query(ge=1, le=100)] = 50
) -> Reply:
    """The store's searches, the newest first."""

    def view(name: str) -> views.Json:
        try:
            return _search(request, name)
        except CerebroError as error:  # one damaged search must not hide the others
            return views.unreadable(name, str(error))

    return _page(_catalogue(request).names(), offset, limit, view)


@router.get("/{name}", response_model=bodies.SearchSummary)
def get_search(request: Request, name: str) -> Reply:
    return Reply(_search(request, name))


@router.get("/{name}/job", response_model=dict[str, Any])
def get_job(request: Request, name: str) -> Reply:
    """The body with which the search was submitted, without its credentials."""
    with _catalogue(request).look(name) as snapshot:
        if snapshot.stored_job is None:
            raise Untimely(f'"{name}" was not submitted to the server, so it has no job.')
        return Reply(snapshot.stored_job.order)


@router.post("/{name}/pause", response_model=bodies.SearchSummary)
def pause_search(request: Request, name: str) -> Reply:
    """Let the hops under way end, and give the backend to the next search."""
    return _steer(request, name, steering.Pause())


@router.post("/{name}/resume", response_model=bodies.SearchSummary)
def resume_search(request: Request, name: str) -> Reply:
    """Undo a pause, or go on after an error that broke the run off."""
    return _steer(request, name, steering.Resume())


@router.post("/{name}/stop", response_model=bodies.SearchSummary)
def stop_search(request: Request, name: str) -> Reply:
    """Cancel the search. Each trial keeps its last whole epoch."""
    return _steer(request, name, steering.Stop())


@router.get("/{name}/trials", response_model=bodies.TrialPage)
def list_trials(
    request: Request,
    name: str,
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    after: Offset = 0,
) -> Reply:
    """The trials, the oldest first. With `after`, those that events after that number changed."""
    with _catalogue(request).look(name) as snapshot:
        state, status = snapshot.state, snapshot.status
        if state is None:
            return _page([], offset, limit, dict)
        trials = [t for t in state.trials if snapshot.follower.changed_after(t.id, after)]
        return _page(trials, offset, limit, lambda trial: views.trial(state, trial, status))


@router.post("/{name}/trials", status_code=201, response_model=bodies.TrialDetail)
def add_trial(
    request: Request, name: str, trial: bodies.NewTrial, idempotency_key: IdempotencyKey = ""
) -> Reply:
    """Start a trial with these parameters, beside the searcher's own."""
    return _steer(request, name, steering.Add(trial.params, trial.epochs), idempotency_key)


@router.get("/{name}/trials/{trial_id}", response_model=bodies.TrialDetail)
def get_trial(request: Request, name: str, trial_id: int) -> Reply:
    return Reply(_trial_detail(request, name, trial_id))


@router.get("/{name}/trials/{trial_id}/history", response_model=dict[str, list[Any]])
def get_history(request: Request, name: str, trial_id: int) -> Reply:
    """The value of each metric at each epoch."""
    return Reply(_trial_detail(request, name, trial_id)["history"])


@router.post("/{name}/trials/{trial_id}/pause", response_model=bodies.TrialDetail)
def pause_trial(request: Request, name: str, trial_id: int) -> Reply:
    return _steer(request, name, steering.Pause(trial_id))


@router.post("/{name}/trials/{trial_id}/resume", response_model=bodies.TrialDetail)
def resume_trial(request: Request, name: str, trial_id: int) -> Reply:
    return _steer(request, name, steering.Resume(trial_id))


@router.post("/{name}/trials/{trial_id}/stop", response_model=bodies.TrialDetail)
def stop_trial(request: Request, name: str, trial_id: int) -> Reply:
    """End the trial. It keeps its last complete epoch, and can still win."""
    return _steer(request, name, steering.Stop(trial_id))


@router.post("/{name}/trials/{trial_id}/extend", response_model=bodies.TrialDetail)
def extend_trial(
    request: Request,
    name: str,
    trial_id: int,
    more: bodies.Extension,
    idempotency_key: IdempotencyKey = "",
) -> Reply:
    return _steer(request, name, steering.Prolong(trial_id, more.epochs), idempotency_key)


@router.post("/{name}/trials/{trial_id}/clone", status_code=201, response_model=bodies.TrialDetail)
def clone_trial(
    request: Request,
    name: str,
    trial_id: int,
    clone: bodies.Clone,
    idempotency_key: IdempotencyKey = "",
) -> Reply:
    """Start a copy of the trial. The reply is the copy."""
    action = steering.Clone(trial_id, clone.params, clone.weights, clone.epochs)
    return _steer(request, name, action, idempotency_key)


@router.get("/{name}/histories", response_model=dict[str, dict[str, list[Any]]])
def get_histories(
    request: Request, name: str, trial: Annotated[list[int], Query(default_factory=list)]
) -> Reply:
    """The history of each `trial` that is named, or else of all, by id."""
    with _catalogue(request).look(name) as snapshot:
        return Reply({record.id: record.history for record in _choose_records(snapshot, trial)})


@router.get("/{name}/steps", response_model=dict[str, list[bodies.StepPoint]])
def get_steps(
    request: Request, name: str, trial: Annotated[list[int], Query(default_factory=list)]
) -> Reply:
    """The curves by step of each `trial` that is named, or else of all, by id."""
    with _catalogue(request).look(name) as snapshot:
        return Reply({each.id: views.steps(each) for each in _choose_records(snapshot, trial)})


@router.get("/{name}/importances", response_model=dict[str, float])
def get_importances(
    request: Request, name: str, metric: str | None = None, mode: Mode | None = None
) -> Reply:
    """The share of each parameter in what made trials good, largest first.

    A `metric` other than the search's own needs a `mode`.
    """
    with _catalogue(request).look(name) as snapshot:
        state = snapshot.state
        params, costs = params_and_costs(state, metric, mode) if state else ([], [])
    return Reply(importances(params, costs))  # it is slow, so other requests do not wait for it


@router.get("/{name}/hops", response_model=list[bodies.Hop])
def get_hops(
    request: Request, name: str, limit: Annotated[int, Query(ge=1, le=KEPT_HOPS)] = KEPT_HOPS
) -> Reply:
    """The latest hops that have ended, the oldest first."""
    with _catalogue(request).look(name) as snapshot:
        latest = list(snapshot.follower.hops)[-limit:]
    return Reply([hop for event in latest for hop in views.hops(event)][-limit:])


@router.get("/{name}/events", response_class=StreamingResponse, responses=_EVENTS)
def get_events(
    request: Request,
    name: str,
    after: Offset = 0,
    follow: bool = True,
    last_event_id: Annotated[int, Header(ge=0)] = 0,
) -> StreamingResponse:
    """The journal's events after number `after`; with `follow`, until the search ends."""
    _search(request, name)
    lines = stream(_catalogue(request), name, max(after, last_event_id), follow)
    return StreamingResponse(lines, media_type="text/event-stream")


@router.get("/{name}/model", response_class=Response, responses=_FILE)
def download_best_model(request: Request, name: str, fold: int | None = None) -> Response:
    """The model of the best trial that has ended."""
    summary = _search(request, name)
    best = summary["best_trial"]
    if best is None and summary["best_trials"]:
        raise ConfigError(
            f'The trials of "{name}" were validated on different rows, so none is the best of '
            "all. Download the model of one of its best_trials."
        )
    if best is None:
        raise Untimely(f'No trial of "{name}" has ended with a model.')
    return download_model(request, name, best, fold)


@router.get("/{name}/trials/{trial_id}/model", response_class=Response, responses=_FILE)
def download_model(request: Request, name: str, trial_id: int, fold: int | None = None) -> Response:
    """A trial's model. That of a cross-validated one averages its folds, unless `fold` is given."""
    with _trial(request, name, trial_id) as (snapshot, _, trial):
        record = trial.finished and trial.finished.snapshot()
        if record is None:
            status = "not among the best keep_models" if trial.is_discarded else trial.status
            raise Untimely(f"Trial {trial_id} is {status}, and has no model.")
        if fold not in (None, *range(len(record.folds))):
            raise ConfigError(
                f"Trial {trial_id} has the folds 0 to {len(record.folds) - 1}; got {fold}."
                if record.folds
                else f"Trial {trial_id} is not cross-validated, so it takes no fold."
            )
    models = record.models if fold is None else [record.get_model(fold)]
    try:
        content, suffix = _read_network(snapshot.folder, trial_id, models)
    except Damaged:
        with _trial(request, name, trial_id) as (_, _, trial):
            if trial.finished and trial.finished.get_model(fold).folder == models[0].folder:
                raise
        raise Untimely(f"A newer model has just replaced trial {trial_id}'s.") from None
    file = quote(f"{name}-{trial_id}{'' if fold is None else f'-fold-{fold}'}{suffix}", safe="")
    return Response(
        content,
        headers={"Content-Disposition": f"attachment; filename*=UTF-8''{file}"},
        media_type="application/octet-stream",
    )


def _read_network(
    folder: SearchFolder, trial: int, models: Sequence[ModelRecord]
) -> tuple[bytes, str]:
    """The framework's own file with these models, and its suffix."""
    stored = [StoredModel(folder, str(model.folder), model.checksums) for model in models]
    members = [Member(trial, each.card(), each.file(each.model_file)) for each in stored]
    artifact = ModelArtifact.weigh_equally(members)
    serving = find_serving(artifact)
    if lacking := next((each for each in members if each.model_file is None), None):
        raise Untimely(f"Trial {trial} has no {serving.file_suffix} file. {lacking.card.unsaved}")
    if len(members) == 1:
        return dump_network(artifact), serving.file_suffix
    return call_in_child(dump_network, artifact), serving.file_suffix  # which loads the framework


def _catalogue(request: Request) -> Catalogue:
    catalogue: Catalogue = request.app.state.catalogue
    return catalogue


def _page(entries: list[Any], offset: int, limit: int, view: Callable[[Any], Any]) -> Reply:
    items = [view(entry) for entry in entries[offset : offset + limit]]
    return Reply({"items": items, "total": len(entries), "offset": offset, "limit": limit})


def _search(request: Request, name: str) -> views.Json:
    with _catalogue(request).look(name) as snapshot:
        return views.search(snapshot)


def _record(snapshot: SearchSnapshot, number: int) -> tuple[SearchState, TrialRecord]:
    if snapshot.state is None or not 0 <= number < len(snapshot.state.trials):
        raise NotFound(f'"{snapshot.folder.name}" has no trial with the trial_id {number}.')
    return snapshot.state, snapshot.state.trials[number]


def _choose_records(snapshot: SearchSnapshot, numbers: list[int]) -> list[TrialRecord]:
    every = snapshot.state.trials if snapshot.state else []
    return [_record(snapshot, number)[1] for number in numbers] or every


@contextmanager
def _trial(
    request: Request, name: str, number: int
) -> Iterator[tuple[SearchSnapshot, SearchState, TrialRecord]]:
    with _catalogue(request).look(name) as snapshot:
        yield snapshot, *_record(snapshot, number)


def _trial_detail(request: Request, name: str, number: int) -> views.Json:
    with _trial(request, name, number) as (snapshot, state, record):
        return views.trial_detail(state, record, snapshot.status)


def _identify_request(key: str, content: object) -> str | None:
    return hashlib.sha256(f"{key} {content}".encode()).hexdigest() if key else None


def _steer(request: Request, name: str, action: steering.Action, key: str = "") -> Reply:
    """Carry out an action. The reply is the trial that it made, or else what it was done to."""
    number = None if isinstance(action, steering.Add) else action.trial
    if number is not None:
        _trial_detail(request, name, number)
    if isinstance(action, steering.Cumulative):
        action = replace(action, request=_identify_request(key, action))
    journalled = request.app.state.job_queue.act(
        name, action, lambda: from_thread.run(request.is_disconnected)
    )
    for event in journalled:
        if isinstance(event, TrialCreated) and event.by_user:
            return Reply(_trial_detail(request, name, event.trial), 201)
    return Reply(_search(request, name) if number is None else _trial_detail(request, name, number))
