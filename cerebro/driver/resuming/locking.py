"""Locking a search in a store for one run: a new search, or a stored one that may be resumed."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cerebro.driver.resuming.fingerprints import PYTHON, Fingerprint, python_version
from cerebro.errors import ConfigError, StoreError
from cerebro.events import Limits, SearchCreated, Settings
from cerebro.scheduling.state import SearchState
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder, search_names


@dataclass(frozen=True)
class LockedSearch:
    """A search whose lock this driver has. `stored` is None for a new search."""

    folder: SearchFolder
    stored: SearchState | None


@contextmanager
def lock_search(
    store: OpenStore,
    name: str | None,
    fingerprint: Fingerprint,
    limits: Limits,
    rebuild: Callable[[SearchFolder, SearchState], list[str]],
    may_begin: bool = True,
) -> Iterator[LockedSearch | None]:
    """Lock the search against other drivers, and check that it may be resumed if it is stored.

    Without a `name`, it takes an unfinished search with the same fingerprint, or else a new name.
    Unless it `may_begin` a search, it gives None in place of taking a new name.
    `rebuild` gives the differences that only building a stored search's trials can show.
    """
    if name is None:
        for folder, first in _creations(store):
            if not fingerprint.resembles(first.fingerprint):
                continue
            with folder.lock() as holder:
                stored = None if holder else SearchState.fold(folder.journal().read())
                unfinished = stored and not stored.ended and not lowered(stored.limits, limits)
                is_alike = stored and unfinished and _is_the_same(stored, fingerprint)
                if stored and is_alike and not rebuild(folder, stored):
                    yield LockedSearch(folder, stored)
                    return
        if not may_begin:
            yield None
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
        if stored and starts_afresh(stored):
            stored = None
        if stored:
            check_resumable(stored, fingerprint, limits)
            refuse_changes(name, rebuild(folder, stored))
        yield LockedSearch(folder, stored)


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


def _is_the_same(stored: SearchState, fingerprint: Fingerprint) -> bool:
    """Whether the search is sure to resume, without a look at the columns that its trials chose."""
    in_doubt = stored.layout.other_columns and fingerprint.table_differs(stored.fingerprint)
    return not (in_doubt or fingerprint.changes(stored))


def find_shuffled_once(
    store: OpenStore, name: str | None, fingerprint: Fingerprint
) -> Settings | None:
    """The settings of a search that this one may resume, whose shuffle=False shuffled its table.

    That is one of format 1 or 2. `fingerprint` has no parts of the data.
    """
    for folder, first in _creations(store, name):
        if first.settings.shuffle or first.settings.keeps_order:
            continue
        on_its_data = replace(fingerprint, parts=first.fingerprint | fingerprint.parts)
        if name or on_its_data.resembles(first.fingerprint):
            stored = SearchState.fold(folder.journal().read())
            if stored and not (starts_afresh(stored) if name else stored.ended):
                return first.settings
    return None


def _creations(
    store: OpenStore, name: str | None = None
) -> Iterator[tuple[SearchFolder, SearchCreated]]:
    """The search of this name, or else every one, with its first event."""
    for each in [name] if name else reversed(search_names(store)):
        folder = SearchFolder(store, each)
        try:
            first = next(folder.journal().read(), None)
        except StoreError:  # another search's damage is no reason to refuse this one
            continue
        if isinstance(first, SearchCreated):
            yield folder, first


def lowered(old: Limits, new: Limits) -> list[str]:
    """A phrase for each limit that `new` lowers, which a resumed search may not do."""
    return [
        f"{name} (was {getattr(old, name)}, now {getattr(new, name)}; it can only be raised)"
        for name in ("num_models", "num_epochs")
        if getattr(new, name) < getattr(old, name)
    ]


def check_resumable(stored: SearchState, fingerprint: Fingerprint, limits: Limits) -> None:
    """Raise a ConfigError that says what differs, unless this search may resume the stored one."""
    changes = fingerprint.changes(stored)
    if changes and (python := stored.fingerprint.get(PYTHON)) not in (None, python_version()):
        changes.append(
            f"Python (was {python}, now {python_version()}), which matters for a builder that is "
            "known by its bytecode: one with no source file, or one stored in format 2"
        )
    refuse_changes(stored.name, changes or lowered(stored.limits, limits))


def refuse_changes(name: str, changes: list[str]) -> None:
    """Raise a ConfigError that lists how a search differs from the stored one, if it does."""
    if changes:
        raise ConfigError(
            f'The store already has a search named "{name}", and this one differs from it in '
            f"{'; and in '.join(changes)}. To resume it, undo that. To start afresh, use another "
            f'name. To read it, call load_result(store, "{name}").'
        )
