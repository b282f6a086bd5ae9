"""Reading a store's searches, whoever runs them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache

from cerebro.driver.follower import Follower
from cerebro.driver.run import explain_failure
from cerebro.errors import CerebroError, StoreError
from cerebro.jobs.terms import explain_for_job
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.status import supervised_status
from cerebro.server.stored_job import FILE, MARK, StoredJob
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder, folder_names, is_name

FOLLOWED = 200


class NotFound(CerebroError):
    """There is no such search or trial."""


@dataclass(frozen=True)
class SearchSnapshot:
    """A search as it stands now.

    It has no `state` until it begins, and a `stored_job` only if it was submitted.
    """

    folder: SearchFolder
    follower: Follower
    state: SearchState | None
    stored_job: StoredJob | None
    running_here: bool

    @property
    def error(self) -> str | None:
        stored_job, state = self.stored_job, self.state
        if stored_job and stored_job.error and stored_job.error_after == self.follower.seen:
            return stored_job.error
        return (
            explain_for_job(explain_failure(state)) if state and state.status == "failed" else None
        )

    @property
    def status(self) -> str:
        state, halt = self.state, self.stored_job.halted if self.stored_job else None
        # A search that was stopped while it waited still needs its turn, to store its models.
        stopping = halt == "stopped" and state is not None and state.cancelled and not state.ended
        return supervised_status(
            state,
            lambda: self.running_here or (state is not None and self.folder.is_locked()),
            failed=bool(self.error),
            halt=halt if state is None or stopping else None,
            will_run=self.stored_job is not None,
        )

    @property
    def wants_turn(self) -> bool:
        """Whether the server should run it: it was submitted, has work, and has no error."""
        if self.stored_job is None or self.error:
            return False
        return self.state.has_work if self.state else self.stored_job.halted is None


class Catalogue:
    """Lists a store's searches, and gives a snapshot of any.

    `running` is the name of the search that this server is running, if any.
    """

    def __init__(self, store: OpenStore) -> None:
        self.store = store
        self.running: str | None = None
        self._follower = lru_cache(FOLLOWED)(lambda name: Follower(SearchFolder(store, name)))
        self._started_at: dict[str, float] = {}

    def names(self) -> list[str]:
        """The names of the store's searches, the newest first."""
        names = folder_names(self.store)
        times = {name: self._started_at.get(name) or self._start_time(name) for name in names}
        self._started_at = {name: time for name, time in times.items() if time is not None}
        return sorted(self._started_at, key=self._started_at.__getitem__, reverse=True)

    def forget(self, name: str) -> None:
        """Drop the cached start time of a name that a new search has taken."""
        self._started_at.pop(name, None)

    @contextmanager
    def look(self, name: str) -> Iterator[SearchSnapshot]:
        if not is_name(name) or not self._is_folder(name):
            raise NotFound(f'There is no search with the name "{name}".')
        folder, follower = SearchFolder(self.store, name), self._follower(name)
        running, stored_job = self.running == name, StoredJob.read(folder)
        with follower.look() as state:
            if state is None and stored_job is None:
                raise NotFound(f'There is no search with the name "{name}".')
            if state and stored_job and state.fingerprint.get(MARK) != stored_job.mark:
                stored_job = None  # its search came to nothing, and another has taken the name
            yield SearchSnapshot(folder, follower, state, stored_job, running)

    def _is_folder(self, name: str) -> bool:
        entry = self.store.entry(SearchFolder(self.store, name).root)
        return entry is not None and not entry.is_file

    def _start_time(self, name: str) -> float | None:
        """When the search was submitted or created; 0 if it is damaged, None if there is none."""
        folder = SearchFolder(self.store, name)
        with suppress(StoreError):
            if stored_job := StoredJob.read(folder):
                return stored_job.submitted_at
            first = next(folder.journal().read(), None)
            return first.at if first else None
        return 0.0 if folder.exists(FILE) or folder.journal().exists() else None
