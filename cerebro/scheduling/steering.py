"""What a user can do to a search, and the events that record it."""

from dataclasses import dataclass, field, replace
from typing import Any

from cerebro import events
from cerebro.checks import check_integer, one_of
from cerebro.errors import ConfigError, Untimely
from cerebro.events import Event
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.seeds import derive_seed
from cerebro.space.locating import locate
from cerebro.space.tree import Space


@dataclass(frozen=True)
class Pause:
    """Pause a trial. As for `Resume` and `Stop`, no trial means the whole search."""

    trial: int | None = None


@dataclass(frozen=True)
class Resume:
    """Let a paused trial or search go on."""

    trial: int | None = None


@dataclass(frozen=True)
class Stop:
    """End a trial, or cancel the search."""

    trial: int | None = None


@dataclass(frozen=True)
class Cumulative:
    """An action that does more each time that it is taken.

    `request` goes into its event, so that the server can tell when a client has sent it again.
    """

    request: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Prolong(Cumulative):
    """Extend a trial by `epochs` more."""

    trial: int
    epochs: int


@dataclass(frozen=True)
class Add(Cumulative):
    """Add a trial with these parameters. The others are drawn at random."""

    params: Any
    epochs: int | None = None


@dataclass(frozen=True)
class Clone(Cumulative):
    """Copy a trial, with these parameters changed, and with or without its weights."""

    trial: int
    params: Any
    weights: bool = True
    epochs: int | None = None


Action = Pause | Resume | Stop | Prolong | Add | Clone


def plan_action(action: Action, state: SearchState, space: Space) -> list[Event]:
    """The events that carry out an action.

    No events if things already are as asked. Raises a ConfigError if they cannot be.
    """
    match action:
        case Pause(None):
            found = _pause(state)
        case Resume(None):
            found = _resume(state)
        case Stop(None):
            found = _cancel(state)
        case Add():
            found = [_add(action, state, space)]
        case _:
            found = _for_trial(action, trial_of(state, action.trial), state, space)
    return [replace(event, by_user=True) for event in found]


def releases(state: SearchState) -> list[Event]:
    """The events that let everything that is paused go on."""
    found: list[Event] = [
        events.TrialResumed(t.id, by_user=True) for t in state.trials if t.paused_by_user
    ]
    return [*found, events.SearchResumed(by_user=True)] if state.status == "paused" else found


def trial_of(state: SearchState, number: Any) -> TrialRecord:
    if check_integer("trial_id", number, 0) >= len(state.trials):
        known = f"are 0 to {len(state.trials) - 1}" if state.trials else "have not begun"
        raise ConfigError(f'"{state.name}" has no trial {number}. Its trials {known}.')
    return state.trials[int(number)]


def _pause(state: SearchState) -> list[Event]:
    if state.ended:
        raise Untimely(f'"{state.name}" is {state.status}, so there is nothing to pause.')
    return [] if state.paused_by_user else [events.SearchPaused()]


def _resume(state: SearchState) -> list[Event]:
    if state.ended:
        raise Untimely(
            f'"{state.name}" is {state.status}, so there is nothing to resume. Add, clone or '
            "extend a trial, or run it again with more epochs or models."
        )
    if state.paused_by_user:
        return [events.SearchResumed()]
    return releases(state) if state.status == "paused" else []


def _cancel(state: SearchState) -> list[Event]:
    stops = [events.TrialStopped(t.id, "cancelled") for t in state.trials if not t.closed]
    return [] if state.ended else [*stops, events.SearchCancelled()]


def _for_trial(action: Action, trial: TrialRecord, state: SearchState, space: Space) -> list[Event]:
    if isinstance(action, Stop):
        return [] if trial.closed else [events.TrialStopped(trial.id, "user")]
    if isinstance(action, Prolong):
        return [_prolong(action, trial, state)]
    if isinstance(action, Clone):
        return [_clone(action, trial, state, space)]
    if trial.closed:
        raise Untimely(f"Trial {trial.id} has ended. To train it further, extend or clone it.")
    if isinstance(action, Pause):
        return [] if trial.paused_by_user else [events.TrialPaused(trial.id)]
    if trial.paused_by_user:
        return [events.TrialResumed(trial.id)]
    if trial.stage == "paused":
        raise Untimely(f"Trial {trial.id} waits for the searcher. To train it now, extend it.")
    if state.paused_by_user:
        raise Untimely(f"Trial {trial.id} is paused with the whole search. Resume the search.")
    return []


def _prolong(action: Prolong, trial: TrialRecord, state: SearchState) -> Event:
    more = check_integer("epochs", action.epochs)
    if trial.error is not None:
        raise Untimely(f"Trial {trial.id} failed, and has no state. Clone it without its weights.")
    if trial.reason == "callback":
        raise Untimely(
            f"Trial {trial.id} was ended by its own callback, which would end it again. Clone it."
        )
    _require_files(trial)
    _require_time(state)
    epochs = (len(trial.epochs) if trial.closed else trial.target) + more
    return events.TrialExtended(trial.id, epochs, request=action.request)


def _add(action: Add, state: SearchState, space: Space) -> Event:
    number, epochs = len(state.trials), _epochs(action.epochs, state.limits.num_epochs)
    drawn = space.random_point(derive_seed(state.settings.seed, "added"), number)
    point = locate(space, action.params, drawn)
    _require_time(state)
    params = space.stored_params(point)
    return events.TrialCreated(number, point, params, epochs, request=action.request)


def _clone(action: Clone, source: TrialRecord, state: SearchState, space: Space) -> Event:
    weights = one_of("weights", action.weights, (True, False))
    had, limit = len(source.epochs) if weights else 0, state.limits.num_epochs
    epochs = had + _epochs(action.epochs, limit - had if had < limit else limit)
    point = locate(space, action.params, source.point)
    if weights and (source.error is not None or had == source.inherited):
        why = "failed" if source.error is not None else "has finished no epoch"
        raise Untimely(f"Trial {source.id} {why}, so it has no weights. Clone it without them.")
    if weights:
        _require_files(source)
    _require_time(state)
    params = space.stored_params(point)
    clone = events.TrialCreated(len(state.trials), point, params, epochs, request=action.request)
    return replace(clone, parent=source.id) if weights else replace(clone, like=source.id)


def _epochs(given: int | None, default: int) -> int:
    return default if given is None else check_integer("epochs", given)


def _require_files(trial: TrialRecord) -> None:
    if trial.is_discarded:
        raise Untimely(
            f"Trial {trial.id} is not among the best keep_models, so its weights are gone. Clone "
            "it without them."
        )


def _require_time(state: SearchState) -> None:
    if not state.runs:
        raise Untimely(f'"{state.name}" has not begun, so it has no trials yet.')
    budget = state.limits.time_budget_s
    if budget is not None and state.elapsed >= budget:
        raise Untimely(
            f'"{state.name}" has spent its time_budget_s of {budget:g}. Run it again with more.'
        )
