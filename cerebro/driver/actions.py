"""Getting a user's actions into the journal, whether or not a driver is running the search."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cerebro.driver.resuming.fingerprints import Fingerprint, refuse_changes
from cerebro.errors import ConfigError, Untimely
from cerebro.events import Event
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.steering import Action, plan_action
from cerebro.space.tree import Space
from cerebro.storage.search_folder import SearchFolder

Steer = Callable[[Action], list[Event]]


class Dismissed(BaseException):
    """Unwinds a run in another thread, as Ctrl-C does one in the main thread."""


@dataclass(frozen=True)
class _Handler:
    """The thread that now serves the queue, how it carries out an action, and how to wake it."""

    thread: threading.Thread
    steer: Steer
    nudge: Callable[[], None]


class ActionQueue:
    """Carries actions from any thread to the one that runs the search, in order."""

    def __init__(self) -> None:
        self.dismissed = False
        self._waiting: deque[tuple[Action, Future[list[Event]]]] = deque()
        self._handler: _Handler | None = None

    @property
    def empty(self) -> bool:
        return not self._waiting

    @property
    def handler(self) -> Steer | None:
        return handler.steer if (handler := self._handler) else None

    def post(self, action: Action) -> Future[list[Event]]:
        """Queue an action. The future gets the events that it led to, or its error."""
        answer: Future[list[Event]] = Future()
        self._waiting.append((action, answer))
        if handler := self._handler:
            handler.nudge()
            # A logger posts from the handler's own thread, and would wait for itself.
            while handler.thread is threading.current_thread() and not answer.done():
                self.serve_one()
        return answer

    def dismiss(self) -> None:
        """Make the handler's next `serve_one` raise `Dismissed`, which ends the run."""
        self.dismissed = True
        if handler := self._handler:
            handler.nudge()

    @contextmanager
    def handled_by(self, steer: Steer, nudge: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Make this thread the handler during the block, with `steer` to carry out actions.

        `nudge` tells this thread that there is something to serve.
        """
        earlier = self._handler
        self._handler = _Handler(threading.current_thread(), steer, nudge)
        try:
            yield
        finally:
            self._handler = earlier

    def serve_one(self) -> bool:
        """Carry out the oldest action. False if none was waiting."""
        assert self._handler is not None
        if self.dismissed:
            raise Dismissed
        if not self._waiting:
            return False
        action, answer = self._waiting.popleft()
        try:
            answer.set_result(self._handler.steer(action))
        except BaseException as error:
            answer.set_exception(error)
            if not isinstance(error, ConfigError):
                raise
        return True

    def refuse_all(self, error: BaseException) -> None:
        while self._waiting:
            self._waiting.popleft()[1].set_exception(error)


def steer_stored(
    folder: SearchFolder, space: Space, action: Action, fingerprint: Fingerprint | None = None
) -> list[Event]:
    """Journal an action on a search that no driver is running, and return its events.

    The next driver carries them out. With `fingerprint`, the search must still be that one.
    """
    with folder.lock() as holder:
        if holder:
            raise Untimely(f'"{folder.name}" is running in {holder}, and only that can steer it.')
        journal = folder.journal()
        state = SearchState.fold(journal.read())
        if state is None:
            raise Untimely(f'"{folder.name}" has not begun, so it has no trials yet.')
        refuse_changes(state.name, fingerprint.describe_changes(state) if fingerprint else [])
        found = [replace(event, at=time.time()) for event in plan_action(action, state, space)]
        journal.append(found)
        return found
