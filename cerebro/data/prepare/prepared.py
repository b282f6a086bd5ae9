"""Putting prepared data in place, whole, without touching files that Cerebro did not write."""

import logging
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from cerebro.checks import listed
from cerebro.data.prepare.manifests import Manifest
from cerebro.data.prepare.notes import Note
from cerebro.data.prepare.partitions import Map, data_files, identified, scan
from cerebro.data.prepare.replacing import hold_same_rows
from cerebro.data.prepare.versions import read_stored_version
from cerebro.data.sources.source import PrepareOptions, Source, is_part_name
from cerebro.errors import Damaged, DamagedData, DataError
from cerebro.layout import FileVersion, Split, SplitColumns
from cerebro.storage.open_store import OpenStore

USED_ELSEWHERE = "_cerebro_used_elsewhere"
"""Marks a cache for a search with a `runs_path` of its own, which `cerebro gc` cannot see."""

_STAGING = "_cerebro_staging"

_log = logging.getLogger("cerebro")

Staged = dict[str, dict[str, FileVersion]]
"""For each of the two folders, the files that wait to be moved into it."""


class RowCounts(NamedTuple):
    """How many rows were prepared for training and for validation."""

    train_rows: int
    val_rows: int


@dataclass(frozen=True)
class PreparedData:
    """Two folders of Parquet. One that Cerebro filled has a manifest, which names its files.

    A `cache` is one that `fit` made, and can make again. The other kind may hold a user's files.
    `split_by` goes into the manifests that it writes.
    """

    store: OpenStore
    train: str
    val: str
    cache: bool = False
    split_by: SplitColumns = field(default_factory=SplitColumns)

    def write(self, source: Source, options: PrepareOptions) -> None:
        """Prepares the source's rows. The earlier data stays until all of the new is written."""
        with self._lock():
            self._write_anew(source, options)

    def ensure(self, source: Source, options: PrepareOptions, run: Map) -> tuple[Split, Split]:
        """The splits of a cache, which is written first unless it is there and whole."""
        with self._lock():
            if self.store.runs_path != self.store.absolute("runs"):
                self.store.write(f"{self.train}/{USED_ELSEWHERE}", b"")
            try:
                if all(Manifest.read(self.store, f).whole for f in self._folders):
                    return self.splits(1, run)
            except (Damaged, DamagedData) as damage:
                _log.warning("The table is prepared again. %s", getattr(damage, "cause", damage))
            self._write_anew(source, options)
            return self.splits(1, run)

    def splits(self, workers: int, run: Map | None = None) -> tuple[Split, Split]:
        """The two splits, with as many partitions as were prepared, and at least one a worker.

        With `run`, each file gets its checksum. It reads those that the manifest does not know.
        """
        manifests, splits = self._read_manifests(), []
        for folder, manifest in zip(self._folders, manifests, strict=True):
            if manifest.files and not manifest.whole:
                raise DataError(
                    f"Preparing {folder} was interrupted, or is still going on. Call prepare_data "
                    "again, or wait for it."
                )
            if manifest.versions and not data_files(self.store, folder):
                raise DamagedData(f"The files in {folder} are gone.", "Call prepare_data again.")
            split = scan(self.store, folder, max(workers, len(manifest.files)))
            split = self._add_checksums(split, manifest, run) if run else split
            self._require_as_written(folder, split, manifest)
            splits.append(split)
        if self._read_manifests() != manifests:
            raise DataError(f"{self.train} was prepared anew while it was being read. Run again.")
        return splits[0], splits[1]

    def distrust(self) -> None:
        """Marks a cache as damaged, so that the next search that needs it must look again."""
        self.store.delete(Manifest.path(self.train))

    @property
    def has_manifest(self) -> bool:
        """Whether Cerebro wrote the files, and has not come to `distrust` them."""
        return self.store.exists(Manifest.path(self.train))

    @property
    def _folders(self) -> tuple[str, str]:
        return self.train, self.val

    def _lock(self) -> AbstractContextManager[str | None]:
        return self.store.lock(f"{self.train}/_cerebro.lock", wait=True)

    def _read_manifests(self) -> list[Manifest]:
        try:
            return [Manifest.read(self.store, folder) for folder in self._folders]
        except Damaged as damage:
            raise DamagedData(str(damage), "Call prepare_data again.") from None

    def _add_checksums(self, split: Split, manifest: Manifest, run: Map) -> Split:
        """`split`, with its checksums. Those of a user's own files are noted for later searches."""
        if manifest.versions or self.store.is_local:
            return identified(self.store, split, manifest.versions, run)
        note = Note(self.store, "versions", split.folder)
        known = {file: FileVersion(**fields) for file, fields in note.read().items()}
        split = identified(self.store, split, known, run)
        if (found := _fields(split.files or {})) != _fields(known):
            note.write(found)
        return split

    def _require_as_written(self, folder: str, split: Split, manifest: Manifest) -> None:
        """Refuses files that differ from the manifest.

        Outside a cache, a sound file of another size is one that the user has put there.
        """
        found, written = split.files or {}, manifest.versions
        for name in sorted(found.keys() | written.keys()) if written else ():
            now, then = found.get(name), written.get(name)
            if now and then and now.size == then.size:
                same = now.ends == then.ends and now.checksum in (None, then.checksum)
            else:
                same = now is not None and not self.cache
            if not same:
                raise DamagedData(
                    f"{folder}/{name} is damaged or missing, going by {Manifest.path(folder)}.",
                    "Call prepare_data again. If you changed the files on purpose, delete that "
                    "manifest.",
                )

    def _write_anew(self, source: Source, options: PrepareOptions) -> None:
        store, earlier = (
            self.store,
            {folder: self._list_own_files(folder) for folder in self._folders},
        )
        try:
            staged = self._stage(source, options)
            kept = {} if self.cache else self._find_equal_files(staged, earlier)
            for folder, files in staged.items():
                Manifest(sorted({*earlier[folder], *files})).write(store, folder)
            for folder, files in staged.items():
                for file in files:  # over the old, so that a search on equal rows never misses one
                    if f"{folder}/{file}" in kept:
                        files[file] = kept[f"{folder}/{file}"]
                    else:
                        store.move(f"{folder}/{_STAGING}/{file}", f"{folder}/{file}")
                for file in set(earlier[folder]).difference(files):
                    store.delete(f"{folder}/{file}")
            for folder, files in staged.items():
                versions = {file: self._add_time(f"{folder}/{file}", files[file]) for file in files}
                Manifest(sorted(files), True, versions, self.split_by).write(store, folder)
        finally:
            self._clear_staging()

    def _stage(self, source: Source, options: PrepareOptions) -> Staged:
        self._clear_staging()
        groups = {f"/{_STAGING}/".join(p.rsplit("/", 1)): n for p, n in options.row_groups.items()}
        staging = (f"{folder}/{_STAGING}" for folder in self._folders)
        written = source.write(replace(options, row_groups=groups), *staging)
        staged: Staged = {folder: {} for folder in self._folders}
        for path, version in written.items():
            folder, _, file = path.rpartition(f"/{_STAGING}/")
            staged[folder][file] = version
        return staged

    def _find_equal_files(
        self, staged: Staged, earlier: dict[str, list[str]]
    ) -> dict[str, FileVersion]:
        """By path, the earlier files that hold the rows of their staged namesakes in other bytes.

        They stay, since searches know them by their bytes. So a script that prepares and searches
        resumes although the library that writes Parquet has changed.
        """
        equal = {}
        for folder, files in staged.items():
            written = {}
            with suppress(Damaged):
                written = Manifest.read(self.store, folder).versions
            for file in files.keys() & earlier[folder]:
                old, new = f"{folder}/{file}", f"{folder}/{_STAGING}/{file}"
                if written.get(file) != files[file] and hold_same_rows(self.store, old, new):
                    equal[old] = read_stored_version(self.store, old)
        return equal

    def _clear_staging(self) -> None:
        for folder in self._folders:
            self.store.delete(f"{folder}/{_STAGING}")

    def _add_time(self, path: str, version: FileVersion) -> FileVersion:
        entry = self.store.entry(path)
        return replace(version, modified=entry.modified) if entry else version

    def _list_own_files(self, folder: str) -> list[str]:
        """The folder's data files. It refuses a folder with any that Cerebro did not write.

        Where the manifest cannot say which those are, their names do.
        """
        files = data_files(self.store, folder)
        own = list(filter(is_part_name, files))
        with suppress(Damaged):
            own = own if self.cache else Manifest.read(self.store, folder).files
        if foreign := sorted(set(files).difference(own)):
            raise DataError(
                f"{folder} holds files that Cerebro did not write ({listed(foreign, 3)}), "
                "and it will not delete them. Move them, give the store another train_path and "
                "val_path, or train on them as they are with fit_on_prepared_data()."
            )
        return files


def _fields(versions: dict[str, FileVersion]) -> dict[str, Any]:
    return {file: asdict(version) for file, version in versions.items()}
