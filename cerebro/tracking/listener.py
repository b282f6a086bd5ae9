"""`Listener`, and the events that end an epoch or a trial."""

from typing import Protocol

from cerebro import events
from cerebro.scheduling.state import SearchState


class Listener(Protocol):
    """What the driver tells of each event, once the journal has it."""

    def hear(self, event: events.Event, state: SearchState) -> None:
        """Take one event. `state` includes it, and may include the decisions that followed."""


def ends_epoch(event: events.Event, state: SearchState) -> bool:
    """Whether the event completes an epoch. One that diverged and undid an extension does not."""
    if not (isinstance(event, events.HopFinished) and event.kind == "validate"):
        return False
    trial = state.trials[event.trial]
    awaits_others = event.fold is not None and trial.folds[event.fold].current.validated
    cut_short = event.fold is not None and event.outcome.diverged
    return not (event.outcome.logs is None or trial.extension_error or awaits_others or cut_short)


def ends_trial(event: events.Event, state: SearchState) -> bool:
    if not isinstance(event, events.TrialEvent) or state.trials[event.trial].stage != "ended":
        return False
    return isinstance(event, events.HopFinished | events.TrialFailed | events.TrialStopped)
