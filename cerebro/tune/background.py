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

from cerebro.driver.claim import lowered, status_of
from cerebro.driver.desk import Desk, Dismissed, steer_stored
from cerebro.driver.follower import Follower
from cerebro.errors import Preempted, Untimely
from cerebro.events import Event
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.steering import Action, Pause, Resume, Stop
from cerebro.tune.launch import Launch, OpenIntake

NEVER_BEGAN = "The search was stopped before it began. The store is as it was."

_PARTING_S = 15.0

_log = logging.getLogger("cerebro")


class Background:
    """A paused or ended search has no thread, no workers and no lock. An action starts another."""

    def __init__(self, launch: Launch, open_intake: OpenIntake, verbose: int) -> None:
        self.launch = launch
        self.error: BaseException | None = None  # that ended the latest run
        self._open_intake = open_intake
        self._verbose = verbose
        self._desk = Desk()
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
        return self._desk.attendant not in (None, self._steer_stored)

    @property
    def status(self) -> str:
        early, idle, archive = self._early, self.idle, self.launch.archive
        if self._withdrawn:
            return "stopped"
        if self.error is not None:
            return "failed"
        if early and early[0] == Stop() and not idle:
            return "stopped"
        if early and early[0] == Pause() and not early[1].done():
            return "paused"
        with self.look() as state:
            if state and archive and (idle or state.status != "running"):
                return status_of(archive.folder, state)  # another handle may have taken it up
        return "queued" if self._queued else "running"

    @contextmanager
    def look(self) -> Iterator[SearchState | None]:
        if self.launch.archive is None:
            yield None
            return
        with self._follower.look() as state:
            yield state

    def act(self, action: Action) -> list[Event]:
        """Returns once the journal has it. Before there is one, only what has an answer waits."""
        if threading.current_thread() is self._thread:
            return self._desk.post(action).result()
        with self._change:
            if self._withdrawn and action != Stop():
                raise Untimely(NEVER_BEGAN)
            early = action in (Pause(), Resume(), Stop()) and self.launch.archive is None
            early &= self.error is None
            answer = self._desk.post(action)
            if early or self.launch.archive:
                self._early = (action, answer) if early else None
            self._wake()
        return [] if early else answer.result()

    def wait(self, timeout: float | None) -> bool:
        """Until the search has ended, and its workers and trackers have been seen to."""
        deadline, warned = time.monotonic() + (math.inf if timeout is None else timeout), False
        with self._change:
            while not (self.idle and self.status not in ("paused", "running")):
                if timeout is None and not warned and (warned := self.status == "paused"):
                    _log.warning("The search is paused, so result() waits until it is resumed.")
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._change.wait(min(left, 0.5))  # nothing tells it what another handle does
        return True

    def leave(self) -> None:
        """Cut the run short, as Ctrl-C does to `fit`."""
        atexit.unregister(self._at_exit)
        if thread := self._thread:
            self._desk.dismiss()
            thread.join(_PARTING_S if self.launch.archive else 0)  # preparing cannot be cut short

    @cached_property
    def _follower(self) -> Follower:
        assert self.launch.archive is not None
        return Follower(self.launch.archive.folder)

    @property
    def _withdrawn(self) -> bool:
        return self.launch.archive is None and (self._early or [None])[0] == Stop()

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
                with self._desk.attended(self._steer_stored):
                    while self._has_work():
                        self._take_turn()
            except Dismissed:
                self.error = Preempted(f"The search was cut short. {self.launch.how_to_resume()}")
            except BaseException as error:
                self.error = error
                _log.error("The search failed: %s", error)
            with self._change:
                if self.launch.archive is None or self._desk.dismissed:
                    self._desk.refuse_all(self.error or Untimely(NEVER_BEGAN))
                if self._desk.empty:
                    atexit.unregister(self._at_exit)
                    self._thread = None
                    self._change.notify_all()
                    return

    def _has_work(self) -> bool:
        if self.launch.archive is None:
            return self.error is None and not self._withdrawn
        while self._desk.serve_one():
            pass
        with self.look() as state:
            if self.error is not None or state is None or not state.has_work:
                return False
            if lowered(state.limits, self.launch.request.limits):  # another run has raised them
                self.launch.request = replace(self.launch.request, limits=state.limits)
        return not self.launch.archive.folder.is_held()

    def _steer_stored(self, action: Action) -> list[Event]:
        launch = self.launch
        assert launch.archive is not None
        found = steer_stored(launch.archive.folder, launch.code.space, action)
        if found or action == Resume():
            self.error = None
        return found

    def _take_turn(self) -> None:
        """Returns soon if the backend is busy, so that actions are served meanwhile."""
        launch, turn = self.launch, self.launch.request.backend._turn
        if self._desk.dismissed:
            raise Dismissed
        self._queued = not turn.acquire(blocking=False)
        if self._queued:
            time.sleep(0.05)
            return
        try:
            first = launch.archive is None
            intake = self._open_intake if first else launch.stored_rows
            launch.run(intake, self._verbose, self._desk)
        finally:
            turn.release()
