"""The server's own searches: taking them, running one at a time, and steering them."""

import logging
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from cerebro.credentials import has_credentials
from cerebro.driver.actions import steer_stored
from cerebro.driver.resuming.locking import new_name
from cerebro.errors import CerebroError, ConfigError, Untimely
from cerebro.events import Event
from cerebro.jobs import schema
from cerebro.jobs.spaces import make_space
from cerebro.jobs.terms import explain_for_job
from cerebro.scheduling.steering import Action, Cumulative, Pause, Resume, Stop
from cerebro.server import kept_builder
from cerebro.server.admission import Admission
from cerebro.server.catalogue import FOLLOWED, Catalogue, NotFound
from cerebro.server.runner import SearchProcess
from cerebro.server.stored_job import StoredJob, map_addresses
from cerebro.space.tree import Space
from cerebro.storage.search_folder import SearchFolder

STARTING_S = 60.0
"""How long an action waits for a search whose process is starting."""

_log = logging.getLogger("cerebro")


class JobQueue:
    """Takes submitted jobs, runs them one at a time, and passes actions on to them.

    The queue is not stored: it is every submitted search that has work to do.
    """

    def __init__(self, catalogue: Catalogue, admission: Admission, store_uri: str) -> None:
        self._catalogue = catalogue
        self._store_uri = store_uri  # with its options, which the store's own path lacks
        self._admission = admission
        self._queue: OrderedDict[str, None] = OrderedDict()
        self._runners: dict[str, SearchProcess] = {}
        self._locks: dict[str, threading.RLock] = defaultdict(threading.RLock)
        self._submitting = threading.Lock()
        self._closed = False
        self._change = threading.Event()
        self._thread = threading.Thread(target=self._work, name="cerebro-job-queue", daemon=True)

    def __enter__(self) -> Self:
        self._queue = OrderedDict.fromkeys(reversed(self._catalogue.names()))
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed = True
        self._change.set()
        for runner in list(self._runners.values()):
            runner.dismiss()
        self._thread.join(5)

    def submit(self, order: schema.Order, request: str | None = None) -> str:
        """Check, store and queue a job, and return its search's name. A `request` counts once."""
        with self._submitting:
            earlier = self._find_submitted(order, request) if request else None
            return earlier or self._accept(order, request)

    def _find_submitted(self, order: schema.Order, request: str) -> str | None:
        for name in [order.name] if order.name else self._catalogue.names()[:FOLLOWED]:
            with suppress(CerebroError):
                stored_job = StoredJob.read(SearchFolder(self._catalogue.store, name))
                if stored_job and stored_job.request == request:
                    return name
        return None

    def _accept(self, order: schema.Order, request: str | None) -> str:
        store, home = self._catalogue.store, self._admission.home
        name = new_name(order.search.method) if order.name is None else order.name
        stored_job = StoredJob(order.model_dump(exclude_unset=True), str(home), time.time())
        stored_job = replace(stored_job, request=request)
        folder = SearchFolder(store, name)
        self._admission.admit(self._job(stored_job, name), home)
        if has_credentials(order.space):
            raise ConfigError(
                '"space" holds a credential, which the server would have to store. Have the '
                "builder read it from the environment."
            )
        with self._locks[name]:
            self._require_free(name, bool(order.search.overwrite))
            with folder.lock() as holder:
                if holder:
                    raise Untimely(f'The "name" "{name}" is taken by a search in {holder}.')
                folder.delete_contents()
                stored_job.write(folder)
            self._catalogue.forget(name)
        self._enqueue(name)
        return name

    def act(self, name: str, action: Action, client_has_gone: Callable[[], bool]) -> list[Event]:
        """Carry out an action, in the search's process if it has one, and return its events.

        One whose request is already in the journal is not carried out again.
        """
        with self._catalogue.look(name) as snapshot:
            if snapshot.stored_job is None:
                raise Untimely(
                    f'"{name}" was not submitted to the server, which therefore lacks its code, '
                    "and can only show it."
                )
            if action == Resume() and snapshot.status in ("running", "queued"):
                return []
        halting = action in (Pause(), Stop())
        with self._locks[name] if halting else self._once_started(name, client_has_gone):
            if isinstance(action, Cumulative) and action.request:
                with self._catalogue.look(name) as snapshot:
                    if earlier := snapshot.follower.requests.get(action.request):
                        return [earlier]
            if runner := self._runners.get(name):
                if not runner.settled.is_set():
                    runner.dismiss()
                elif (found := runner.ask(action)) is not None:
                    return found
            found = self._act_on_store(name, action)
        self._enqueue(name, first=action == Stop())  # storing models is soon done
        return found

    @contextmanager
    def _once_started(self, name: str, client_has_gone: Callable[[], bool]) -> Iterator[None]:
        """Holds a search's lock, at a time when it has no process, or one that takes actions."""
        deadline = time.monotonic() + STARTING_S
        while time.monotonic() < deadline:
            with self._locks[name]:
                runner = self._runners.get(name)
                if runner is None or runner.settled.is_set():
                    yield
                    return
            runner.settled.wait(0.1)
            if client_has_gone():
                raise Untimely(
                    "The client hung up while the search was starting, so nothing was done."
                )
        raise Untimely(f'"{name}" is still starting. Try again when it has trials.')

    def _job(self, stored_job: StoredJob, name: str) -> schema.Job:
        order = map_addresses(self._admission.restore_credentials, stored_job.order)
        return schema.parse(order | {"name": name, "store": self._store_uri})

    def _require_free(self, name: str, overwrite: bool) -> None:
        """Raise if the name is taken. A search that ended with no model does not keep its name."""
        store = self._catalogue.store
        entry = store.entry(SearchFolder(store, name).root)
        if entry and entry.is_file:
            raise Untimely(f'The "name" "{name}" is taken by a file in the store.')
        with suppress(NotFound), self._catalogue.look(name) as snapshot:
            trained = snapshot.state is not None and snapshot.state.epochs_trained
            is_kept = trained or snapshot.status not in ("failed", "stopped")
            if snapshot.running_here or (is_kept and not overwrite):
                raise Untimely(
                    f'The "name" "{name}" is taken by a search that is {snapshot.status}.'
                )

    def _act_on_store(self, name: str, action: Action) -> list[Event]:
        """Record an action on a search that has no process: in its journal, or its stored job."""
        with self._catalogue.look(name) as snapshot:
            folder, stored_job, status = snapshot.folder, snapshot.stored_job, snapshot.status
            begun = snapshot.state is not None
        assert stored_job is not None
        found: list[Event] = []
        if begun:
            found = steer_stored(
                folder, Space(make_space(self._job(stored_job, name).space)), action
            )
            changed = replace(stored_job, error=None) if action == Resume() else stored_job
            if found:
                changed = replace(changed, halted="stopped" if action == Stop() else None)
        else:
            changed = replace(stored_job, halted=_decide_halt(name, status, action), error=None)
        if changed != stored_job:
            changed.write(folder)
        return found

    def _enqueue(self, name: str, first: bool = False) -> None:
        with self._locks[name]:
            self._queue.setdefault(name)
            if first:
                self._queue.move_to_end(name, last=False)
        self._change.set()

    def _work(self) -> None:
        while not self._closed:
            self._change.clear()
            for name in list(self._queue):
                try:
                    if self._closed or self._take_turn(name):
                        break
                except Exception as error:  # one search's trouble must not stall the others
                    _log.error('"%s" cannot be run: %s', name, error)
                    self._queue.pop(name, None)
            else:
                self._change.wait(0.5)

    def _take_turn(self, name: str) -> bool:
        """Run the search, and wait. False if it had nothing to do, or another process has it."""
        with self._locks[name]:
            with self._catalogue.look(name) as snapshot:
                stored_job, begun = snapshot.stored_job, snapshot.state is not None
                if stored_job is None or not snapshot.wants_turn:
                    del self._queue[name]
                    return False
                if snapshot.folder.is_locked():
                    return False
                kept = kept_builder.can_take_up(snapshot.state)
            runner, error = None, None
            try:
                job, home = self._job(stored_job, name), Path(stored_job.home)
                if begun and not home.is_dir():  # the store has moved, with all that it needs
                    home = self._admission.home
                self._admission.admit(job, home, begun, kept)  # the roots or files may differ now
                runner = self._runners[name] = SearchProcess(
                    job, home, stored_job.mark, begun, kept
                )
                self._catalogue.running = name
            except (CerebroError, OSError) as refusal:
                error = explain_for_job(refusal)
        if runner:
            _log.info('"%s" is running.', name)
            error = runner.follow()
        with self._locks[name]:
            try:
                self._conclude(name, error)
            finally:
                self._runners.pop(name, None)
                self._catalogue.running = None
        return True

    def _conclude(self, name: str, error: str | None) -> None:
        """Log the end of a run, and store its error, if any, with the job."""
        with self._catalogue.look(name) as snapshot:
            if error and snapshot.stored_job and (snapshot.state or not snapshot.stored_job.halted):
                failed = replace(
                    snapshot.stored_job, error=error, error_after=snapshot.follower.seen
                )
                failed.write(snapshot.folder)
            _log.info('"%s" %s', name, f"failed: {error}" if error else "has left the backend.")


def _decide_halt(name: str, status: str, action: Action) -> Literal["paused", "stopped"] | None:
    """What an action makes of a search that has no journal yet."""
    if action == Stop() and status != "failed":
        return "stopped"
    if action == Pause() and status not in ("stopped", "failed"):
        return "paused"
    if action == Resume() and status != "stopped":
        return None
    raise Untimely(f'"{name}" is {status} and has not begun, so it cannot take this action.')
