"""The thread behind a live search: it runs the search whenever that has work to do."""

import atexit
import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from cerebro.driver.actions import ActionQueue, Dismissed, steer_stored
from cerebro.driver.follower import Follower
from cerebro.driver.resuming.fingerprints import refuse_changes
from cerebro.driver.resuming.locking import lowered
from cerebro.errors import Preempted, Untimely
from cerebro.events import Event
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.status import Halt, supervised_status
from cerebro.scheduling.steering import Action, Pause, Resume, Stop
from cerebro.tune.launch import Launch, OpenProvider

NEVER_BEGAN = "The search was stopped before it began. The store is as it was."

_EXIT_WAIT_S = 15.0

_log = logging.getLogger("cerebro")


class Background:
    """Runs a live search in a thread, and takes actions on it from any other.

    A paused or ended search has no thread, no workers and no lock. An action starts another.
    """

    def __init__(self, launch: Launch, open_provider: OpenProvider, verbose: int) -> None:
        self.launch = launch
        self.error: BaseException | None = None  # that ended the latest run
        self._open_provider = open_provider
        self._verbose = verbose
        self._action_queue = ActionQueue()
        self._change = threading.Condition()
        self._thread: threading.Thread | None = None
        self._queued = False
        self._early: tuple[Action, Future[list[Event]]] | None = None
        self._wake()

    @property
    def idle(self) -> bool:
        return self._thread is None

    @property
    def steerable(self) -> bool:
        """Whether an action would be taken at once, by a driver's loop."""
        return self._action_queue.handler not in (None, self._steer_stored)

    @property
    def status(self) -> str:
        early, idle, stored = self._early, self.idle, self.launch.stored_search
        halt: Halt | None = None
        if self._withdrawn or (early and early[0] == Stop() and not idle):
            halt = "stopped"
        elif early and early[0] == Pause() and not early[1].done():
            halt = "paused"

        def is_driven() -> bool:
            # Once this thread has ended, another handle may have taken the search up.
            return stored.folder.is_locked() if idle and stored else not self._queued

        failed = self.error is not None and not self._withdrawn
        with self.look() as state:
            return supervised_status(state, is_driven, failed=failed, halt=halt, will_run=not idle)

    @contextmanager
    def look(self) -> Iterator[SearchState | None]:
        """The search's state, unchanged until the block ends; None until it has a journal."""
        if self.launch.stored_search is None:
            yield None
            return
        with self._follower.look() as state:
            if state:  # another run may have overwritten it, or moved its trials to a larger grid
                refuse_changes(state.name, self.launch.fingerprint.describe_changes(state))
            yield state

    def act(self, action: Action) -> list[Event]:
        """Carry out an action, and return its events once the journal has them.

        Before there is a journal, an action that pauses, resumes or stops the whole search returns
        at once, with no events.
        """
        if threading.current_thread() is self._thread:
            return self._action_queue.post(action).result()
        with self._change:
            if self._withdrawn and action != Stop():
                raise Untimely(NEVER_BEGAN)
            early = action in (Pause(), Resume(), Stop()) and self.launch.stored_search is None
            early &= self.error is None
            answer = self._action_queue.post(action)
            if early or self.launch.stored_search:
                self._early = (action, answer) if early else None
            self._wake()
        return [] if early else answer.result()

    def wait(self, timeout: float | None) -> bool:
        """Wait until the search has ended, and its workers and trackers have been seen to.

        False if `timeout` comes first.
        """
        deadline, warned = time.monotonic() + (math.inf if timeout is None else timeout), False
        with self._change:
            while not (self.idle and self.status not in ("paused", "running")):
                if timeout is None and not warned and self.status == "paused":
                    warned = True
                    _log.warning("The search is paused, so result() waits until it is resumed.")
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                self._change.wait(min(left, 0.5))  # nothing tells it what another handle does
        return True

    def leave(self) -> None:
        """Cut the run short, as Ctrl-C does to `fit`."""
        atexit.unregister(self._at_exit)
        if thread := self._thread:
            self._action_queue.dismiss()
            # Preparing the data cannot be cut short, so it is not waited for.
            thread.join(_EXIT_WAIT_S if self.launch.stored_search else 0)

    @cached_property
    def _follower(self) -> Follower:
        assert self.launch.stored_search is not None
        return Follower(self.launch.stored_search.folder)

    @property
    def _withdrawn(self) -> bool:
        """Whether the search was stopped before it began."""
        return self.launch.stored_search is None and (self._early or [None])[0] == Stop()

    def _wake(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="cerebro-search", daemon=True)
            atexit.register(self._at_exit)
            self._thread.start()

    def _at_exit(self) -> None:
        _log.warning("Python is exiting before the search's end. %s", self.launch.how_to_resume())
        self.leave()

    def _work(self) -> None:
        while True:
            try:
                with self._action_queue.handled_by(self._steer_stored):
                    while self._has_work():
                        self._take_turn()
            except Dismissed:
                self.error = Preempted(f"The search was cut short. {self.launch.how_to_resume()}")
            except BaseException as error:
                self.error = error
                _log.error("The search failed: %s", error)
            with self._change:
                if self.launch.stored_search is None or self._action_queue.dismissed:
                    self._action_queue.refuse_all(self.error or Untimely(NEVER_BEGAN))
                if self._action_queue.empty:
                    atexit.unregister(self._at_exit)
                    self._thread = None
                    self._change.notify_all()
                    return

    def _has_work(self) -> bool:
        if self.launch.stored_search is None:
            return self.error is None and not self._withdrawn
        while self._action_queue.serve_one():
            pass
        with self.look() as state:
            if self.error is not None or state is None or not state.has_work:
                return False
            if lowered(state.limits, self.launch.request.limits):  # another run has raised them
                self.launch.request = replace(self.launch.request, limits=state.limits)
        return not self.launch.stored_search.folder.is_locked()

    def _steer_stored(self, action: Action) -> list[Event]:
        launch = self.launch
        assert launch.stored_search is not None
        found = steer_stored(
            launch.stored_search.folder, launch.code.space, action, launch.fingerprint
        )
        if found or action == Resume():
            self.error = None
        return found

    def _take_turn(self) -> None:
        """Run the search once. If the backend is busy it returns soon, so actions are served."""
        launch, turn = self.launch, self.launch.request.engine.turn
        if self._action_queue.dismissed:
            raise Dismissed
        self._queued = not turn.acquire(blocking=False)
        if self._queued:
            time.sleep(0.05)
            return
        try:
            first = launch.stored_search is None
            provider = self._open_provider if first else launch.stored_rows
            launch.run(provider, self._verbose, self._action_queue)
        finally:
            turn.release()
