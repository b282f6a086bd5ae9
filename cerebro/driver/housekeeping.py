"""Measuring a store, deleting a search, and freeing what no search needs.

Only files with the names that Cerebro gives are counted or deleted.
"""

import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from cerebro.data.prepare.manifests import Manifest
from cerebro.data.prepare.prepared import USED_ELSEWHERE
from cerebro.errors import Damaged, StoreError, Untimely
from cerebro.events import SearchCreated, TableReplaced
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder, folder_names, list_written
from cerebro.storage.volumes.base import Entry

_TABLE = re.compile(r"[0-9a-f]{16}(-regrouped)?")


@dataclass(frozen=True)
class Garbage:
    """What no search needs.

    Attributes:
        tables: By folder, the files of each prepared table that no search uses.
        batches: By search, the batches of its journal that have a joined copy.
        obstacle: Why no table can be known to be unused, if that is so.
    """

    tables: dict[str, list[Entry]]
    batches: dict[str, list[Entry]]
    obstacle: str | None = None

    @property
    def size(self) -> int:
        return sum(map(add_sizes, [*self.tables.values(), *self.batches.values()]))


def add_sizes(files: Iterable[Entry]) -> int:
    return sum(file.size for file in files)


def remove_search(folder: SearchFolder) -> None:
    with folder.lock() as holder:
        if holder:
            raise Untimely(f'"{folder.name}" is running, in {holder}. Stop it first.')
        folder.delete_contents()
        folder.store.delete_lock(folder.path("lock"))
    folder.store.prune(folder.root)


def list_tables(store: OpenStore) -> dict[str, list[Entry]]:
    """By folder, the files of each table that `fit` has prepared."""
    names = filter(_TABLE.fullmatch, store.folders(store.absolute("data")))
    folders = (store.absolute(f"data/{name}") for name in names)
    return {folder: files for folder in folders if (files := _list_table(store, folder))}


def find_garbage(store: OpenStore) -> Garbage:
    """It takes no lock, and writes nothing."""
    batches = {}
    for folder in (SearchFolder(store, name) for name in folder_names(store)):
        with suppress(StoreError):
            joined = [] if folder.is_locked() else folder.journal().list_joined_batches()
            if joined:
                paths = (replace(e, name=folder.path(f"journal/{e.name}")) for e in joined)
                batches[folder.name] = list(paths)
    try:
        return Garbage(_find_unused_tables(store), batches)
    except (StoreError, Untimely) as error:
        return Garbage({}, batches, str(error))


def free(store: OpenStore, found: Garbage) -> Garbage:
    """Delete as much of it as is still garbage under its locks, and return that."""
    batches = {}
    for name, files in found.batches.items():
        folder = SearchFolder(store, name)
        with folder.lock() as holder:
            if not holder and len(folder.journal().list_joined_batches()) == len(files):
                batches[name] = files
                for file in files:
                    store.delete(file.name)
    with ExitStack() as stack:
        locks = {table: f"{table}/train_data/_cerebro.lock" for table in found.tables}
        held = [table for table, lock in locks.items() if not stack.enter_context(store.lock(lock))]
        now = find_garbage(store) if held else found
        tables = {table: now.tables[table] for table in held if table in now.tables}
        for table, files in tables.items():
            for file in files:
                store.delete(file.name)
            store.delete_lock(locks[table])
    for table in tables:
        store.prune(table)
    if tables:  # notes may hold their values, and any search can make its own again
        for note in list_written(store, store.absolute("data/_notes"), r"[0-9a-f]{32}\.json"):
            store.delete(note.name)
    return Garbage(tables, batches, now.obstacle)


def _list_table(store: OpenStore, folder: str) -> list[Entry]:
    """Its files, with the manifests last. A Parquet file that none names is the user's."""
    splits, names = (f"{folder}/train_data", f"{folder}/val_data"), set[str]()
    for split in splits:
        with suppress(Damaged):
            names.update(map(re.escape, Manifest.read(store, split).files))
    patterns = "|".join([*names, "_cerebro_staging/.+"]), r"_cerebro\.json"
    return [
        file for own in patterns for split in splits for file in list_written(store, split, own)
    ]


def _find_unused_tables(store: OpenStore) -> dict[str, list[Entry]]:
    tables = list_tables(store)
    for folder in (SearchFolder(store, name) for name in folder_names(store)):
        if _is_starting(folder):
            raise Untimely(f'"{folder.name}" is starting, and has yet to say which table it uses.')
        used = None
        for event in folder.journal().read():
            if isinstance(event, SearchCreated | TableReplaced):
                used = store.absolute(event.layout.val.folder).rpartition("/")[0]
        tables.pop(used or "", None)
    unseen = {table for table in tables if store.exists(f"{table}/train_data/{USED_ELSEWHERE}")}
    return {table: files for table, files in tables.items() if table not in unseen}


def _is_starting(folder: SearchFolder) -> bool:
    """Whether a driver has the search, and has not written to its journal since it took it."""
    if not folder.is_locked():
        return False
    entries = folder.store.entries(folder.path("journal"), recursive=True)
    written = max((entry.modified for entry in entries if entry.is_file), default=0)
    return written <= folder.store.find_lock_time(folder.path("lock"))
