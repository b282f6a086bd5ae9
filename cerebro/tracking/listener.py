"""What the driver tells of a search, once the journal has it."""

from typing import Protocol

from cerebro import events
from cerebro.scheduling.state import SearchState


class Listener(Protocol):
    def hear(self, event: events.Event, state: SearchState) -> None:
        """`state` includes the event, and may include the decisions that followed from it."""


def ends_epoch(event: events.Event, state: SearchState) -> bool:
    """An epoch that diverged does not count if it undid an extension."""
    if isinstance(event, events.HopFinished) and event.kind == "validate":
        return event.outcome.logs is not None and not state.trials[event.trial].extension_error
    return False


def ends_trial(event: events.Event, state: SearchState) -> bool:
    if not isinstance(event, events.TrialEvent) or state.trials[event.trial].stage != "ended":
        return False
    return isinstance(event, events.HopFinished | events.TrialFailed | events.TrialStopped)
