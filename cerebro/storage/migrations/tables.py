"""Recognising the table of a search of format 1 or 2, and finding its prepared rows."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace

import pyarrow as pa

from cerebro.data.prepare.partitions import require_unchanged
from cerebro.data.sources.hashing import column_hashes, combine_hashes
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.splitting.rules import File
from cerebro.driver.providers import DataProvider, FromTable
from cerebro.driver.resuming.fingerprints import TABLE, Parts
from cerebro.driver.run import Request
from cerebro.errors import DamagedData, DataError
from cerebro.events import Event, HopFinished
from cerebro.layout import Layout, column_names
from cerebro.scheduling.state import SearchState
from cerebro.storage.migrations.journals import EARLIER, VERSION
from cerebro.storage.open_store import OpenStore

_NANOSECONDS = pa.timestamp("ns")

_log = logging.getLogger("cerebro")


@dataclass(frozen=True)
class EarlierTable:
    """The table that a run was given, beside the stored search that it may belong to."""

    store: OpenStore
    stored: SearchState
    history: list[Event]
    request: Request
    provider: DataProvider
    open_provider: Callable[[Request], DataProvider]

    def recognise(self) -> Parts | None:
        """The data's parts of the migrated fingerprint; None if it is another table.

        There are none if the run has no table, or an earlier run has recognised it.
        """
        old, new = self.stored.fingerprint, self.provider.fingerprint()
        digest = old.get(f"{EARLIER}data")
        if digest is None or not new:
            return {}
        if not isinstance(self.provider, FromTable):
            return new if new["data"] == digest else None
        if old[VERSION] == "1":
            is_known = digest == new[TABLE] or digest in _digest_as_format_1(self.provider)
            if not (is_known or self._has_same_rows()):
                return None
        else:
            with self._open_as_then() as provider:
                as_then = provider.fingerprint()
            if as_then["data"] != digest:
                return None
            if as_then[TABLE] != old[EARLIER + TABLE]:
                if self._uses_all_columns:
                    return None
                new[TABLE] = old[EARLIER + TABLE]  # so that the run moves to the changed table
        if self._was_shuffled_once and not self.withhold_unused(self.stored.layout).other_columns:
            del new[TABLE]  # it must never move to files that are in the table's order
        return new

    def withhold_unused(self, layout: Layout) -> Layout:
        """The layout without the columns that no trial has used, as far as the journal tells."""
        if self._uses_all_columns:
            return layout
        return layout.keeping(column_names(layout.features, layout.labels))

    def find_rows(self) -> Layout:
        """The layout, with all that is known today of its files. Lost ones are prepared again."""
        layout = self.stored.layout
        try:
            return require_unchanged(self.store, layout, self.request.engine.map)
        except DamagedData as damage:
            if not isinstance(self.provider, FromTable):
                raise
            _log.warning("The table is prepared again. %s", damage.cause)
            with self._open_as_then() as provider:
                new = provider.lay_out(len(layout.train.partitions))
            for then, now in ((layout.train, new.train), (layout.val, new.val)):
                if then.partitions != now.partitions:
                    raise
            return replace(layout, train=new.train, val=new.val)

    def _has_same_rows(self) -> bool:
        """Prepare the table, and compare its rows with the search's.

        Format 1 had other digests for a Delta table, and for Parquet with Spark's timestamps.
        """
        layout = self.stored.layout
        with suppress(DataError), self._open_as_then() as provider:
            old = _list_files(self.store, layout)
            names = old[0].schema().names
            new = _list_files(self.store, provider.lay_out(len(layout.train.partitions)))
            return _sum_rows(old, names) == _sum_rows(new, names)
        return False

    @property
    def _uses_all_columns(self) -> bool:
        """Whether trials may have read other columns. These formats do not say which."""
        stored = self.stored
        if stored.fingerprint[VERSION] == "1" or stored.layout.of_fold(0).statistics:
            return True
        hops = (event for event in self.history if isinstance(event, HopFinished))
        return stored.uses_unknown_columns or any(hop.outcome.other_columns for hop in hops)

    @property
    def _was_shuffled_once(self) -> bool:
        """Whether it has shuffle=False, under which these formats still shuffled the table."""
        return not (self.stored.settings.shuffle or self.stored.settings.in_order)

    @contextmanager
    def _open_as_then(self) -> Iterator[DataProvider]:
        if not self._was_shuffled_once:
            yield self.provider
            return
        settings = replace(self.request.settings, shuffle=True)
        with closing(self.open_provider(replace(self.request, settings=settings))) as provider:
            yield provider


def _digest_as_format_1(provider: FromTable) -> Iterator[str]:
    """Both digests that format 1 may have stored: of all columns, or of the search's own."""
    columns = provider.columns
    own = tuple(dict.fromkeys([*columns.deciding, *columns.required]))
    for names, everything in ((columns.required, True), (own, False)):
        request = ColumnRequest(names, everything, columns.deciding)
        with suppress(DataError), closing(provider.open_source(request)) as source:
            yield source.digests.whole


def _list_files(store: OpenStore, layout: Layout) -> list[File]:
    paths = {f"{s.folder}/{file}" for s in (layout.train, layout.val) for file in s.rows_by_file}
    return [File(store, store.absolute(path)) for path in sorted(paths)]


def _sum_rows(files: list[File], names: list[str]) -> int:
    """A digest of the rows, whatever their order, with timestamps as microseconds."""
    total = 0
    for file in files:
        for table in file.tables(names):
            columns = [
                each.cast(pa.timestamp("us"), safe=False) if each.type == _NANOSECONDS else each
                for each in table.columns
            ]
            total += int(combine_hashes(len(table), map(column_hashes, columns)).sum())
    return total % 2**64
