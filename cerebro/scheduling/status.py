"""A search's status, as every handle, route and tracker reports it."""

from collections.abc import Callable
from typing import Literal

from cerebro.scheduling.state import SearchState, SearchStatus

Halt = Literal["paused", "stopped"]


def search_status(state: SearchState, is_driven: Callable[[], bool]) -> SearchStatus:
    """What the journal says, except that an unfinished search with no driver is paused.

    `is_driven` may have to ask the store, and so is called only when its answer matters.
    """
    return "paused" if state.status == "running" and not is_driven() else state.status


def supervised_status(
    state: SearchState | None,
    is_driven: Callable[[], bool],
    *,
    failed: bool,
    halt: Halt | None,
    will_run: bool,
) -> SearchStatus | Literal["queued"]:
    """`search_status`, with what a live handle or a server knows and the journal does not.

    Args:
        state: None if the search has not begun.
        is_driven: Whether a driver has it now.
        failed: Whether an error ended its latest run.
        halt: What its user has asked for, until a driver has carried that out.
        will_run: Whether it gets a driver as soon as workers are free.
    """
    if failed:
        return "failed"
    if halt:
        return halt
    if state is None or (will_run and state.status == "running"):
        return "running" if is_driven() else "queued"
    return search_status(state, is_driven)
