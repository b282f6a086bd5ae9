"""Watching a search through its journal, from any thread or process."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from cerebro import events
from cerebro.scheduling.state import SearchState
from cerebro.storage.journal import Bookmark
from cerebro.storage.search_folder import SearchFolder

KEPT_HOPS = 2000


class Follower:
    """Keeps a search's state up to date with its journal. Each `look` reads only what is new.

    `hops` are the latest hops that have ended, and `seen` counts all events. `requests` has the
    events that name a request, by that name.
    """

    def __init__(self, folder: SearchFolder) -> None:
        self._journal = folder.journal()
        self._lock = threading.RLock()
        self._state: SearchState | None
        self._restart()

    @contextmanager
    def look(self) -> Iterator[SearchState | None]:
        """The state as of now, which stays as it is until the block ends."""
        with self._lock:
            self._catch_up()
            if self._mark.is_superseded:  # which only reading on could show
                self._catch_up()
            yield self._state

    def changed_after(self, trial: int, seen: int) -> bool:
        """Whether any but the first `seen` events may have changed the trial."""
        return max(self._last_event[trial], self._last_event_for_all) > seen

    def _catch_up(self) -> None:
        if not self._journal.holds(self._mark):
            self._restart()
        for event in self._journal.read_on(self._mark):
            self.seen += 1
            self._state = SearchState.fold([event], self._state)
            self._note(event)

    def _note(self, event: events.Event) -> None:
        if isinstance(event, events.TrialEvent):
            self._last_event[event.trial] = self.seen
        else:
            self._last_event_for_all = self.seen
        if isinstance(event, events.HopFinished | events.HopLost):
            self.hops.append(event)
        if isinstance(event, events.TrialCreated) and event.replaces is not None:
            self._last_event[event.replaces] = self.seen
        if isinstance(event, events.TrialCreated | events.TrialExtended) and event.request:
            self.requests[event.request] = event

    def _restart(self) -> None:
        self.seen = 0
        self.hops: deque[events.HopFinished | events.HopLost] = deque(maxlen=KEPT_HOPS)
        self.requests: dict[str, events.Event] = {}
        self._last_event: dict[int, int] = {}
        self._last_event_for_all = 0
        self._mark = Bookmark()
        self._state = None
