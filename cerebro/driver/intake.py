"""Where a search's rows come from, and making sure that they stay the same."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from cerebro.data.partitions import Map, identified, require_unchanged, scan
from cerebro.data.prepared import PreparedData
from cerebro.data.source import Recipe, Source, Wanted, short_digest
from cerebro.driver.fingerprints import TABLE, VERSION, Parts
from cerebro.driver.needs import Needs, lay_out, warn_of_unused_bulk
from cerebro.errors import DamagedData, DataError, StoreError
from cerebro.layout import Layout, Split
from cerebro.scheduling.state import SearchState
from cerebro.storage.formats import FORMAT
from cerebro.storage.open_store import OpenStore

_log = logging.getLogger("cerebro")


class Intake(ABC):
    """`run` applies a function that reads the store, where the workers will be."""

    def __init__(self, store: OpenStore, needs: Needs, run: Map) -> None:
        self._store = store
        self._needs = needs
        self._run = run

    @abstractmethod
    def fingerprint(self) -> Parts:
        """Says which rows these are, however many workers there will be."""

    def fingerprint_in_format_1(self, stored: Parts) -> Parts:
        """The parts that format 1 digested otherwise, to compare with those `stored`."""
        return {}

    @abstractmethod
    def lay_out(self, workers: int) -> Layout:
        """For a new search."""

    def restore(self, state: SearchState) -> Layout:
        """A stored search's layout, once its files are known to be in place, with their times."""
        return require_unchanged(self._store, state.layout, self._run)

    def confirm(self, state: SearchState) -> None:  # noqa: B027
        """Checks what the fingerprint cannot, before a finished search's result is returned."""

    def distrust(self, layout: Layout) -> None:  # noqa: B027
        """A worker has found one of the files damaged."""

    def close(self) -> None:  # noqa: B027
        """The table is no longer needed."""


class FromPrepared(Intake):
    """The store's own training and validation folders."""

    def fingerprint(self) -> Parts:
        return {"data": "-".join(split.digest for split in self._prepared.splits(1))}

    def lay_out(self, workers: int) -> Layout:
        splits = self._prepared.splits(workers, self._run)
        return lay_out(self._store, splits, self._needs, self._run)

    def confirm(self, state: SearchState) -> None:
        """The digest is of the files' ends, so it can miss a change to a few rows."""
        if state.layout.train.files:
            self.restore(state)

    @property
    def _prepared(self) -> PreparedData:
        return PreparedData(self._store, self._store.train_path, self._store.val_path)


class FromStored(Intake):
    """For a search that has begun: the files that it trained on, whatever became of its table."""

    def fingerprint(self) -> Parts:
        return {}

    def lay_out(self, workers: int) -> Layout:
        raise StoreError(f"The search is no longer in {self._store.runs_path}. Start it again.")


class FromTable(Intake):
    """Prepared under `data/<digest>/`, where later searches on the same table find it."""

    holds_out = True

    def __init__(
        self,
        store: OpenStore,
        needs: Needs,
        run: Map,
        open_source: Callable[[Wanted], Source],
        recipe: Recipe,
    ) -> None:
        super().__init__(store, needs, run)
        self._open_source = open_source
        self._recipe = recipe
        self._source = open_source(needs.wanted(recipe.validation))

    def fingerprint(self) -> Parts:
        own, whole = self._source.digests
        return {"data": own, TABLE: whole, "validation": repr(self._recipe.validation)}

    def fingerprint_in_format_1(self, stored: Parts) -> Parts:
        return {"data": stored["data"]} if self._wanted_in_format_1(stored) else {}

    def lay_out(self, workers: int) -> Layout:
        recipe = replace(self._recipe, partitions=workers)
        name = short_digest(FORMAT, *self._source.digests, recipe)
        cache = self._cache(f"data/{name}/val_data")
        splits = cache.ensure(self._source, recipe, self._run)
        try:
            layout = self._surveyed(*splits, workers)
        except DamagedData as damage:  # inside a page, where only reading it shows
            _log.warning("The table is prepared again. %s", damage.cause)
            cache.distrust()
            layout = self._surveyed(*cache.ensure(self._source, recipe, self._run), workers)
        warn_of_unused_bulk(layout)
        return layout

    def restore(self, state: SearchState) -> Layout:
        layout, stored = state.layout, state.fingerprint
        cache = self._cache(layout.val.folder)
        differs = VERSION in stored and stored.get(TABLE) != self._source.digests.whole
        if differs:
            _log.warning(
                "The table has changed, but only in columns that no trial has used. The search "
                "goes on with those as they first were."
            )
        try:
            return require_unchanged(self._store, layout, self._run, cache.is_trusted)
        except DamagedData as damage:
            if differs:
                raise
            _log.warning("The table is prepared again. %s", damage.cause)
        partitions = max(len(layout.train.partitions), len(layout.val.partitions))
        recipe = replace(self._recipe, partitions=partitions)
        if wanted := VERSION not in stored and self._wanted_in_format_1(stored):
            with closing(self._open_source(wanted)) as source:
                cache.write(source, replace(recipe, page_checksums=False))
        else:
            cache.write(self._source, recipe)
        return require_unchanged(self._store, layout, self._run)

    def distrust(self, layout: Layout) -> None:
        with suppress(StoreError):
            self._cache(layout.val.folder).distrust()

    def close(self) -> None:
        self._source.close()

    def _surveyed(self, train: Split, val: Split, workers: int) -> Layout:
        return lay_out(self._store, (train, val), self._needs, self._run)

    def _cache(self, val_folder: str) -> PreparedData:
        both = self._store.absolute(val_folder.rpartition("/")[0])
        return PreparedData(self._store, f"{both}/train_data", f"{both}/val_data", cache=True)

    def _wanted_in_format_1(self, stored: Parts) -> Wanted | None:
        """That format kept either the search's own columns or all, and does not say which."""
        for wanted in self._needs.wanted_in_format_1(self._recipe.validation):
            with suppress(DataError), closing(self._open_source(wanted)) as source:
                if source.digests.whole == stored["data"]:
                    return wanted
        return None


class FromWholeTable(FromTable):
    """Trains on the validation rows too. It shares its files with a search on the same table."""

    holds_out = False

    def _surveyed(self, train: Split, val: Split, workers: int) -> Layout:
        known = {
            f"{split.folder.rpartition('/')[2]}/{file}": version
            for split in (train, val)
            for file, version in (split.files or {}).items()
        }
        both = scan(self._store, self._store.absolute(val.folder.rpartition("/")[0]), workers)
        return super()._surveyed(identified(self._store, both, known, self._run), val, workers)
