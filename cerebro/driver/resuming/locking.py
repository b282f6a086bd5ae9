"""Locking a search in a store for one run: a new search, or a stored one that may be resumed."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

from cerebro.driver.resuming.fingerprints import (
    PYTHON,
    TABLE,
    Fingerprint,
    OtherSearch,
    refuse_changes,
)
from cerebro.driver.resuming.grids import plan_growth
from cerebro.errors import ConfigError, StoreError
from cerebro.events import Event, Limits, SearchCreated
from cerebro.scheduling.state import SearchState
from cerebro.space.tree import Space
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder, search_names

_log = logging.getLogger("cerebro")


@dataclass(frozen=True)
class LockedSearch:
    """A search whose lock this driver has. `stored` is None for a new search."""

    folder: SearchFolder
    stored: SearchState | None


TakeUp = Callable[[SearchFolder, SearchState], SearchState]
"""Makes the checks that need workers, and gives the state to go on from. Raises `OtherSearch`."""


@contextmanager
def lock_search(
    store: OpenStore,
    name: str | None,
    fingerprint: Fingerprint,
    limits: Limits,
    take_up: TakeUp,
    space: Space,
    overwrite: bool,
) -> Iterator[LockedSearch]:
    """Lock the search against other drivers, and check that it may be resumed if it is stored.

    Without a `name`, it takes an unfinished search with the same fingerprint, or else a new name.
    With `overwrite`, one that differs counts as new, and so is deleted once the data is ready.
    """
    if name is None:
        for folder in _find_lookalikes(store, fingerprint):
            with folder.lock() as holder:
                stored = None if holder else _try_to_resume(folder, fingerprint, limits, take_up)
                if stored:
                    yield LockedSearch(folder, stored)
                    return
        searcher = fingerprint.parts["searcher"]
        name = new_name(searcher.partition("(")[0].removesuffix("Search").lower())
    folder = SearchFolder(store, name)
    with folder.lock() as holder:
        if holder:
            raise ConfigError(
                f'The search "{name}" is already running, in {holder}. Wait for it to end, or use '
                "another name."
            )
        stored = SearchState.fold(folder.journal().read())
        resumed = None
        if stored and not starts_afresh(stored):
            if growth := plan_growth(stored, fingerprint, space):
                stored.apply(growth)
            try:
                check_resumable(stored, fingerprint, limits)
                resumed = take_up(folder, stored)
            except OtherSearch as other:
                if not overwrite:
                    raise
                _log.warning("%s. So it is overwritten.", str(other).partition(". To resume")[0])
            if resumed and growth:
                record(folder, resumed, growth)
        yield LockedSearch(folder, resumed)


def record(folder: SearchFolder, state: SearchState, event: Event) -> None:
    """Journal an event of a locked search that is not being driven, and apply it."""
    event = replace(event, at=time.time())
    with closing(folder.journal()) as journal:
        journal.append([event])
    state.apply(event)


def new_name(method: str) -> str:
    return f"{method}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def starts_afresh(stored: SearchState) -> bool:
    """Whether a new search may replace the stored one, which ended with no model to lose."""
    return stored.ended and not stored.rankings()


def is_finished(stored: SearchState, limits: Limits) -> bool:
    """Whether a run with these limits would have nothing to do."""
    old = stored.limits
    if stored.cancelled and stored.ended:
        return limits == old
    if stored.status == "stopped":
        return limits.time_budget_s is not None and limits.time_budget_s <= (old.time_budget_s or 0)
    same = (old.num_models, old.num_epochs) == (limits.num_models, limits.num_epochs)
    return stored.status == "completed" and same


def check_resumable(stored: SearchState, fingerprint: Fingerprint, limits: Limits) -> None:
    """Raise an error that says what differs, unless this search may resume the stored one."""
    changes = fingerprint.describe_changes(stored)
    if changes and fingerprint.differs_in(PYTHON, stored.fingerprint):
        changes.append(
            f"Python (was {stored.fingerprint[PYTHON]}, now {fingerprint.parts[PYTHON]}), which "
            "matters for a builder that has no source file, and so is known by its bytecode"
        )
    refuse_changes(stored.name, changes or lowered(stored.limits, limits))


def lowered(old: Limits, new: Limits) -> list[str]:
    """A phrase for each limit that `new` lowers, which a resumed search may not do."""
    return [
        f"{name} (was {getattr(old, name)}, now {getattr(new, name)}; it can only be raised)"
        for name in ("num_models", "num_epochs")
        if getattr(new, name) < getattr(old, name)
    ]


def _find_lookalikes(store: OpenStore, fingerprint: Fingerprint) -> Iterator[SearchFolder]:
    """The searches that began with this fingerprint. It reads only their first events."""
    for name in reversed(search_names(store)):
        folder = SearchFolder(store, name)
        try:
            first = next(folder.journal().read(), None)
        except StoreError:  # another search's damage is no reason to refuse this one
            continue
        if not isinstance(first, SearchCreated):
            continue
        if fingerprint.resembles(first.fingerprint):
            yield folder


def _try_to_resume(
    folder: SearchFolder, fingerprint: Fingerprint, limits: Limits, take_up: TakeUp
) -> SearchState | None:
    """The stored search's state, if that is unfinished and is sure to be this search."""
    stored = SearchState.fold(folder.journal().read())
    if stored is None or stored.ended:
        return None
    if stored.layout.other_columns and fingerprint.differs_in(TABLE, stored.fingerprint):
        return None  # only preparing the table would show whether those columns have changed
    with suppress(OtherSearch):
        check_resumable(stored, fingerprint, limits)
        return take_up(folder, stored)
    return None
