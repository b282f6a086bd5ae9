"""The `Source` of any table that this process reads itself."""

from typing import Any

from cerebro.data.sources.arrow import ArrowSource
from cerebro.data.sources.delta import DeltaSnapshot, as_delta
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import AtVersion, ColumnRequest, Source
from cerebro.data.sources.streams import SpooledRows
from cerebro.data.sources.unordered import UnorderedSource, decode_dictionaries
from cerebro.storage.open_store import OpenStore


def open_source(
    store: OpenStore, data: Any, request: ColumnRequest, through: OpenStore | None = None
) -> Source:
    """A path is read `through` that store's connection, if it is not `store`'s.

    A Delta table has no order of rows, so its split goes by their values, as on a cluster.
    """
    reader = through or store
    if delta := as_delta(reader, data):
        snapshot = DeltaSnapshot(reader, delta)
        rows = SpooledRows(reader, map(decode_dictionaries, snapshot.tables(request)), request)
        return AtVersion(UnorderedSource(store, rows, request), snapshot.version)
    return ArrowSource(store, open_rows(reader, data, request), request)
