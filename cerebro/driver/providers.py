"""Where a search's rows come from, and making sure that they stay the same."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from cerebro.checks import listed
from cerebro.data.loading import hive
from cerebro.data.loading.reader import ArrowReader
from cerebro.data.prepare import replacing
from cerebro.data.prepare.manifests import Manifest
from cerebro.data.prepare.notes import Note
from cerebro.data.prepare.partitions import (
    Map,
    balance,
    identified,
    require_complete,
    require_unchanged,
    scan,
)
from cerebro.data.prepare.prepared import PreparedData
from cerebro.data.sources.source import ColumnRequest, PrepareOptions, Source, short_digest
from cerebro.data.splitting.folds import Sections
from cerebro.data.splitting.indices import lay_out_indices
from cerebro.data.splitting.sortedness import is_sorted_by
from cerebro.data.splitting.sources import SplitSource
from cerebro.data.splitting.splitters import Holdout, KFold, Validation, split_by
from cerebro.driver.requirements import (
    DataRequirements,
    check_columns,
    describe_withheld,
    lay_out,
    lay_out_folds,
    warn_of_unused_bulk,
)
from cerebro.driver.resuming.fingerprints import TABLE, Fingerprint, Parts, refuse_changes
from cerebro.errors import ConfigError, DamagedData, StoreError
from cerebro.events import Settings
from cerebro.layout import Indexing, Layout, Split, column_names
from cerebro.scheduling.state import SearchState
from cerebro.storage.formats import FORMAT
from cerebro.storage.open_store import OpenStore
from cerebro.training.datasets import PackedDatasets
from cerebro.usercode.digest import Digest

_REGROUPED = "-regrouped/"
"""Ends the name of a folder whose files have the row groups of an earlier table's."""
_CANNOT_COMPARE = (
    "The table has changed since, and only those files can show that no trial is affected. Give "
    "the table as it was, restore the folder from a copy, or use another name."
)

_log = logging.getLogger("cerebro")


class DataProvider(ABC):
    """Gives a search its layout: from a table, from prepared data, or from its journal.

    `map_tasks` applies a function that reads the store, where the workers will be.

    Attributes:
        datasets: Those that the workers need, if `fit` was given any in place of a table.
    """

    datasets: PackedDatasets | None = None

    def __init__(self, store: OpenStore, requirements: DataRequirements, map_tasks: Map) -> None:
        self._store = store
        self._requirements = requirements
        self._map = map_tasks

    @abstractmethod
    def fingerprint(self) -> Parts:
        """The parts that say which rows these are, however many workers there will be."""

    @abstractmethod
    def lay_out(self, workers: int) -> Layout:
        """A new search's layout, partitioned for this many workers."""

    def restore(self, state: SearchState) -> Layout:
        """A stored search's layout, with every column, once its files are known to be in place."""
        return self._describe_withheld(
            state, require_unchanged(self._store, state.layout, self._map)
        )

    def replace_table(self, state: SearchState) -> Layout | None:
        """Prepares the table anew if it has changed in columns that no trial has used.

        It returns the layout for the journal, or None if the stored one stands.
        """
        return None

    def confirm(self, state: SearchState) -> None:  # noqa: B027
        """Checks what the fingerprint cannot, before a finished search's result is returned."""

    def distrust(self, layout: Layout) -> None:  # noqa: B027
        """Note that a worker has found one of the layout's files damaged."""

    def close(self) -> None:  # noqa: B027
        """Free the user's table, which is no longer needed."""

    def _lay_out_splits(self, splits: tuple[Split, Split]) -> Layout:
        return lay_out(self._store, splits, self._requirements, self._map)

    def _describe_withheld(self, state: SearchState, layout: Layout) -> Layout:
        in_order = state.settings.in_order
        return describe_withheld(self._store, layout, in_order, self._requirements, self._map)


class FromPrepared(DataProvider):
    """Provides the rows in the store's own training and validation folders.

    A user's own files that are sorted by a label give way to `open_copy`, which shuffles them.
    """

    def __init__(
        self,
        store: OpenStore,
        requirements: DataRequirements,
        map_tasks: Map,
        open_copy: Callable[[], DataProvider] | None = None,
    ) -> None:
        super().__init__(store, requirements, map_tasks)
        self._open_copy = open_copy

    def fingerprint(self) -> Parts:
        return {"data": "-".join(split.digest for split in self._prepared.splits(1))}

    def lay_out(self, workers: int) -> Layout:
        train, val = self._prepared.splits(workers, self._map)
        if not self.is_shuffled:
            train, val = self._check_own_files(train), self._check_own_files(val)
            if self._open_copy and self._is_sorted(train):
                _log.warning("The prepared rows are sorted by label, so a shuffled copy is made.")
                with closing(self._open_copy()) as copy:
                    return copy.lay_out(workers)
        layout = self._lay_out_splits((train, val))
        check_columns(self._store, layout, self._requirements)
        return replace(layout, split_by=Manifest.read(self._store, self._prepared.train).split_by)

    def require_split_by(self, validation: float | str) -> None:
        """Refuses a fraction or a column that is not the one by which the rows were split."""
        if isinstance(validation, str):
            if validation == Manifest.read(self._store, self._prepared.train).split_by.marker:
                return
            found = "not by that column"
            if not self.is_shuffled and self._is_marked_by(validation):
                return
        else:
            train, val = (split.rows for split in self._prepared.splits(1))
            if abs(val - validation * (train + val)) <= 1 + 0.02 * (train + val):
                return
            found = f"with {val:,} of {train + val:,} rows for validation"
        raise ConfigError(
            f"The prepared data is split already, {found}, so validation={validation!r} would have "
            "no effect. Leave it out, or call fit(data)."
        )

    def _is_marked_by(self, name: str) -> bool:
        for is_val, split in enumerate(self._prepared.splits(1)):
            reader = ArrowReader.of(self._store, split)
            for span in (span for piece in split.partitions[0] for span in reader.spans(piece)):
                for table in reader.read(span, [name]):
                    if set(table[name].unique().to_pylist()) != {is_val}:
                        return False
        return True

    def _check_own_files(self, split: Split) -> Split:
        """Refuses a folder that is not whole, and types the keys that the search names."""
        folder = self._store.absolute(split.folder)
        require_complete(self._store, folder, self._store.files(folder))
        request = self._requirements.column_request(None)
        return replace(split, keys=hive.key_types(split.files or (), request.requires))

    def _is_sorted(self, train: Split) -> bool:
        labels = column_names(self._requirements.labels)
        note = Note(self._store, "sorted", train.files, train.partitions, labels)
        if not labels or (known := note.read()):
            return bool(labels and known["is_sorted"])
        found = is_sorted_by(self._store, train, labels, self._map)
        if not self._store.is_local:
            note.write({"is_sorted": found})
        return found

    def confirm(self, state: SearchState) -> None:
        """Check that the files are unchanged.

        The digest is of the files' ends, so it can miss a change to a few rows.
        """
        require_unchanged(self._store, state.layout, self._map)

    @property
    def is_shuffled(self) -> bool:
        """Whether `prepare_data` wrote the files, and not the user."""
        return self._prepared.has_manifest

    @property
    def _prepared(self) -> PreparedData:
        return PreparedData(self._store, self._store.train_path, self._store.val_path)


class FromStored(DataProvider):
    """Provides the files that a stored search trained on, whatever became of its table."""

    def fingerprint(self) -> Parts:
        return {}

    def lay_out(self, workers: int) -> Layout:
        raise StoreError(f"The search is no longer in {self._store.runs_path}. Start it again.")


class FromDatasets(DataProvider):
    """Provides data sets that are read by index. It prepares nothing, and reads no item.

    With none `given`, each trial has its Trainer's own, and lays those out for itself.
    """

    def __init__(
        self,
        store: OpenStore,
        requirements: DataRequirements,
        map_tasks: Map,
        given: list[Any],
        indexing: Indexing,
        settings: Settings,
    ) -> None:
        super().__init__(store, requirements, map_tasks)
        self._indexing, self._settings = indexing, settings
        self._lengths, self._digest = [len(each) for each in given], Digest(given).text
        self.datasets = PackedDatasets.of(given) if given else None

    def fingerprint(self) -> Parts:
        folds, is_split = self._indexing.folds, len(self._lengths) == 2
        validation = repr(KFold(folds) if folds else self._indexing.fraction)
        return {"data": self._digest, "validation": "validation_data" if is_split else validation}

    def lay_out(self, workers: int) -> Layout:
        lengths = self._lengths or [workers * (self._indexing.folds or 2)]
        indexing = replace(self._indexing, partitions=min(workers, lengths[0]))
        columns = self._requirements.features, self._requirements.labels
        return lay_out_indices(indexing, lengths, self._settings, columns)


class FromTable(DataProvider):
    """Provides a user's table, prepared under `data/<digest>/`, where later searches find it.

    `validation` is None if the source has its own validation rows.
    """

    holds_out = True

    def __init__(
        self,
        store: OpenStore,
        requirements: DataRequirements,
        map_tasks: Map,
        open_source: Callable[[ColumnRequest], Source],
        validation: Validation | None,
        settings: Settings,
    ) -> None:
        super().__init__(store, requirements, map_tasks)
        self.open_source = open_source
        self._validation = validation
        self._in_order, self._met_in_order = settings.keeps_order, settings.in_order
        self.columns = replace(requirements.column_request(validation), in_order=self._in_order)
        self._source = open_source(self.columns)
        if isinstance(validation, Holdout | KFold):
            self._source = SplitSource(store, self._source, validation, map_tasks, self._in_order)
            validation = None
        self._preparation = PrepareOptions(validation, settings.seed, 1)

    def fingerprint(self) -> Parts:
        own, whole, versions = self._source.digests
        validation = "validation_data" if self._validation is None else repr(self._validation)
        notes = {f"data:Delta version {number}": "" for number in versions}
        return {"data": own, TABLE: whole, "validation": validation, **notes}

    def lay_out(self, workers: int) -> Layout:
        preparation = replace(self._preparation, partitions=workers)
        choices = preparation, self._validation, self._in_order
        name = short_digest(FORMAT, *self._source.digests, *choices)
        cache = self._get_cache(f"data/{name}/val_data")
        splits = cache.ensure(self._source, preparation, self._map)
        try:
            layout = self._profile(*splits, workers)
        except DamagedData as damage:  # inside a page, where only reading it shows
            _log.warning("The table is prepared again. %s", damage.cause)
            cache.distrust()
            layout = self._profile(*cache.ensure(self._source, preparation, self._map), workers)
        check_columns(self._store, layout, self._requirements)
        warn_of_unused_bulk(layout)
        return replace(layout, split_by=split_by(self._validation))

    def replace_table(self, state: SearchState) -> Layout | None:
        if not self._has_changed(state):
            return None
        layout = state.layout
        if layout.other_columns:
            try:
                layout = require_unchanged(self._store, layout, self._map)
            except DamagedData as damage:
                raise DamagedData(damage.cause, _CANNOT_COMPARE) from None
        groups = replacing.row_groups(layout)
        choices = self._preparation, self._validation, self._in_order, groups
        name = short_digest(FORMAT, *self._source.digests, *choices)
        cache = self._get_cache(f"data/{name}{_REGROUPED}val_data")
        train, val = cache.ensure(self._source, self._match_preparation(layout, cache), self._map)
        if layout.folds or not self.holds_out:
            train = self._join(train, val, 1)
        moved = replacing.move(self._store, layout, train, val)
        if changed := replacing.changed_columns(self._store, layout, moved, self._map):
            refuse_changes(
                state.name, [f"the data ({listed(changed)}), which its trials have used"]
            )
        return moved

    def restore(self, state: SearchState) -> Layout:
        layout = state.layout
        cache = self._get_cache(layout.val.folder)
        try:
            found = require_unchanged(self._store, layout, self._map, cache.has_manifest)
            return self._describe_withheld(state, found)
        except DamagedData as damage:
            if self._has_changed(state):
                raise DamagedData(damage.cause, _CANNOT_COMPARE) from None
            _log.warning("The table is prepared again. %s", damage.cause)
        cache.write(self._source, self._match_preparation(layout, cache))
        return super().restore(state)

    def distrust(self, layout: Layout) -> None:
        with suppress(StoreError):
            self._get_cache(layout.val.folder).distrust()

    def close(self) -> None:
        self._source.close()

    def _has_changed(self, state: SearchState) -> bool:
        return Fingerprint(self.fingerprint()).differs_in(TABLE, state.fingerprint)

    def _match_preparation(self, layout: Layout, cache: PreparedData) -> PrepareOptions:
        """The options that give `cache` the files of this layout."""
        partitions = max(
            len(layout.train.partitions), len(layout.val.files or layout.val.partitions)
        )
        groups = {}
        if _REGROUPED in cache.val:
            root = cache.val.rpartition("/")[0]
            groups = {f"{root}/{file}": n for file, n in replacing.row_groups(layout).items()}
        return replace(self._preparation, partitions=partitions, row_groups=groups)

    def _profile(self, train: Split, val: Split, workers: int) -> Layout:
        if not isinstance(self._validation, KFold):
            return self._lay_out_splits((train, val))
        whole = self._join(train, val, 1)
        sections = Sections.of(self._validation, whole, workers, self._met_in_order)
        val = replace(val, partitions=balance(val.rows_by_file, len(sections.partitions[0])))
        return lay_out_folds(self._store, sections, val, self._requirements, self._map)

    def _join(self, train: Split, val: Split, workers: int) -> Split:
        """The rows of both, as one split of the folder that holds them."""
        known = {
            f"{split.folder.rpartition('/')[2]}/{file}": version
            for split in (train, val)
            for file, version in (split.files or {}).items()
        }
        both = scan(self._store, self._store.absolute(val.folder.rpartition("/")[0]), workers)
        return identified(self._store, both, known, self._map)

    def _get_cache(self, val_folder: str) -> PreparedData:
        both = self._store.absolute(val_folder.rpartition("/")[0])
        return PreparedData(self._store, f"{both}/train_data", f"{both}/val_data", cache=True)


class FromWholeTable(FromTable):
    """Provides a table for a refit, which trains on the validation rows too.

    It shares its files with a search on the same table.
    """

    holds_out = False

    def _profile(self, train: Split, val: Split, workers: int) -> Layout:
        return super()._profile(self._join(train, val, workers), val, workers)
