"""Preparing a Dask DataFrame by tasks, as an unordered table. No row comes to the driver."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cerebro.backend.dask.cluster import DaskCluster
from cerebro.backend.dask.exchange import Parcel, by_receiver, post, receive
from cerebro.backend.dask.pieces import FramePieces
from cerebro.backend.dask.strings import columns_at_risk, refuse_printed_arrays
from cerebro.data.prepare.buckets import (
    POSITION,
    Buckets,
    count_flags,
    group_rows,
    place_in_order,
    read_flags,
    write_buckets,
)
from cerebro.data.prepare.shuffling import shuffle_positions
from cerebro.data.sources import drift, source, unordered
from cerebro.data.sources.opening import Measures
from cerebro.data.sources.tables import choose_columns, to_storable
from cerebro.data.sources.unordered import HashSums
from cerebro.data.tensors.decoding import Array
from cerebro.errors import DataError
from cerebro.layout import FileVersion
from cerebro.seeds import derive_seed
from cerebro.storage.open_store import OpenStore

BUCKET_BYTES = 16 << 20
RANGE_ROWS = 1 << 21
"""How many rows' hashes one task sorts. It changes no row's position."""

_PARCEL_BYTES = 64 << 10

_Placing = Callable[[pa.Table], Array]
"""Gives the positions of one piece's rows."""


def open_frame(
    store: OpenStore, frame: Any, request: source.ColumnRequest, cluster: DaskCluster | None = None
) -> source.Source:
    """Open `frame` to be prepared.

    Without a `cluster`, it runs wherever `frame.compute()` would.
    """
    chosen = choose_columns([str(name) for name in frame.columns], request)
    taken = set(chosen)
    frame = frame[[name for name in frame.columns if str(name) in taken]]
    check = partial(refuse_printed_arrays, columns_at_risk(request.deciding or chosen))
    return DaskSource(store, FramePieces(store, frame, check, cluster), request)


class _Range(NamedTuple):
    """The hashes that one task sorts. Their rows are numbered from `first`.

    They are shuffled `among` that many rows, whose positions start at `offset`.
    """

    number: int
    parcels: list[Parcel]
    first: int
    among: int
    offset: int


class DaskSource(source.Source):
    """A Dask DataFrame, which is prepared where its partitions are."""

    def __init__(
        self, store: OpenStore, pieces: FramePieces, request: source.ColumnRequest
    ) -> None:
        self._store = store
        self._pieces = pieces
        self._request = request

    def _digests(self) -> source.Digests:
        measures, all_sums = self._hashed
        return unordered.digest_sums(measures.schema, self._request, all_sums)

    def write(
        self, options: source.PrepareOptions, train_folder: str, val_folder: str
    ) -> dict[str, FileVersion]:
        (measures, all_sums), store, pieces = self._hashed, self._store, self._pieces
        folder = f"{train_folder}/_exchange"
        if isinstance(options.validation, str):
            flag: str | None = options.validation
            counts = pieces.gather(count_flags, [options.validation] * len(pieces))
            val_rows = source.count_marked_rows(options.validation, measures.rows, counts)
        else:
            flag, counts = None, [(0, sums.rows) for sums in all_sums]
            val_rows = source.validation_rows(measures.rows, options.validation)
        if self._request.in_order:
            placings = _place_in_order(counts, flag, val_rows)
        else:
            placings = self._place_shuffled(options.seed, flag, val_rows, folder)
        size = max(BUCKET_BYTES, _PARCEL_BYTES * len(pieces))
        buckets = Buckets(options, measures, val_rows, train_folder, val_folder, size)
        orders = list(zip(range(len(pieces)), all_sums, placings, strict=True))
        rows = by_receiver(pieces.gather(partial(_post_rows, store, folder, buckets), orders))
        files = [(path, [rows[edge] for edge in edges]) for path, edges in buckets.files.items()]
        versions = pieces.map(partial(_write_file, store, options), files)
        self._require_seen(list(buckets.files))
        return dict(zip(buckets.files, versions, strict=True))

    def close(self) -> None:
        self._pieces.close()

    @cached_property
    def _hashed(self) -> tuple[Measures, list[HashSums]]:
        """Hashes the rows, once all pieces have the same types. Gives each piece's sums too."""
        pieces, request, nothing = self._pieces, self._request, [None] * len(self._pieces)
        pieces.replace(partial(_convert, request))
        measured = pieces.gather(_measure, nothing)
        found = [each for each in measured if each.rows]
        source.require_rows(sum(each.rows for each in found))
        schemas = [each.schema for each in found]
        schema = drift.common_schema(schemas, request, "partitions", self._find_misfits)
        pieces.replace(partial(_conform_and_hash, schema, request))
        firsts = accumulate((each.rows for each in measured[:-1]), initial=0)
        all_sums = pieces.gather(
            unordered.sum_hashes, [first if request.in_order else None for first in firsts]
        )
        rows, size = sum(sums.rows for sums in all_sums), sum(each.nbytes for each in found)
        return Measures(rows, size + 1, schema), all_sums

    def _find_misfits(self, choices: dict[str, drift.TypeChoice]) -> Iterator[str]:
        return chain.from_iterable(
            self._pieces.gather(drift.misfits, [choices] * len(self._pieces))
        )

    def _place_shuffled(
        self, seed: int, flag: str | None, val_rows: int, folder: str
    ) -> list[_Placing]:
        """Finds each piece's shuffled positions, by exchanging only hashes."""
        (measures, all_sums), store = self._hashed, self._store
        each_side = -(-measures.rows // RANGE_ROWS)
        send = partial(_post_hashes, store, folder, flag, each_side)
        posted = self._pieces.gather(send, list(enumerate(all_sums)))
        self._require_seen([parcels[0].path for parcels in posted if parcels])
        ahead, ranges, seen = val_rows if flag else 0, [], 0
        for number, parcels in by_receiver(posted).items():
            count, offset = (ahead, 0) if number < each_side else (measures.rows - ahead, ahead)
            ranges.append(_Range(number, parcels, seen - offset, count, offset))
            seen += sum(parcel.rows for parcel in parcels)
        answer = partial(_post_positions, store, folder, derive_seed(seed, "split"))
        answers = by_receiver(self._pieces.map(answer, ranges))
        return [
            partial(_receive_positions, store, answers.get(n, [])) for n in range(len(all_sums))
        ]

    def _require_seen(self, paths: list[str]) -> None:
        """Refuses a store in which the driver does not find the files that tasks wrote."""
        for folder in {path.rpartition("/")[0] for path in paths}:
            seen = {f"{folder}/{file}" for file in self._store.files(folder)}
            for path in paths:
                if path.rpartition("/")[0] == folder and path not in seen:
                    raise DataError(
                        f"A task wrote {path}, but the driver does not find it. On a cluster, the "
                        "driver and every worker must see the store at the same path."
                    )


def _convert(request: source.ColumnRequest, piece: Any) -> pa.Table:
    return unordered.decode_dictionaries(to_storable(piece, request))


def _measure(table: pa.Table, _: None) -> Measures:
    return Measures(len(table), table.nbytes, table.schema)


def _conform_and_hash(
    schema: pa.Schema, request: source.ColumnRequest, table: pa.Table
) -> pa.Table:
    table = drift.conform(table, schema) if len(table) else schema.empty_table()
    return unordered.add_hashes(table, request)


def _require_unchanged(table: pa.Table, sums: HashSums) -> None:
    """A cluster makes a lost piece again, perhaps in another order, or even with other rows."""
    if unordered.sum_hashes(table, sums.first) != sums:
        raise source.table_changed()


def _place_in_order(
    counts: list[tuple[int, int]], flag: str | None, val_rows: int
) -> list[_Placing]:
    """Positions in the table's order. `counts` has each piece's marked rows, and its others."""
    *before, total = np.cumsum([(0, 0), *counts], axis=0).tolist()
    place = partial(place_in_order, flag=flag, val_rows=val_rows, rows=sum(total))
    return [partial(place, before=own) for own in before]


def _receive_positions(store: OpenStore, parcels: list[Parcel], table: pa.Table) -> Array:
    """The positions that `_post_positions` sent for a piece's rows."""
    answers, positions = receive(store, parcels), np.empty(len(table), "int64")
    positions[unordered.order_by_hashes(table)[answers["row"].to_numpy()]] = answers[
        POSITION
    ].to_numpy()
    return positions


def _post_hashes(
    store: OpenStore,
    folder: str,
    flag: str | None,
    each_side: int,
    table: pa.Table,
    order: tuple[int, HashSums],
) -> list[Parcel]:
    """Sends a piece's hashes to the ranges that will sort them.

    The rows that `flag` marks go to the first `each_side` ranges, and the others to the next.
    """
    piece, sums = order
    _require_unchanged(table, sums)
    by_hash = unordered.order_by_hashes(table)
    hashes = table.select([unordered.DECIDING, unordered.CONTENT]).take(by_hash)
    hashes = hashes.append_column("piece", pa.array(np.full(len(table), piece, "int32")))
    hashes = hashes.append_column("row", pa.array(np.arange(len(table))))
    high = (hashes[unordered.DECIDING].to_numpy() >> np.uint64(33)).astype("int64")
    marked = read_flags(table, flag)[by_hash] == 1 if flag else False
    ranges = (high * each_side >> 31) + np.where(marked, 0, each_side)
    return post(store, f"{folder}/hashes-{piece}", group_rows(hashes, ranges))


def _post_positions(store: OpenStore, folder: str, seed: int, own: _Range) -> list[Parcel]:
    """Sorts one range's hashes, and sends each row's position back to its piece."""
    hashes = receive(store, own.parcels)
    hashes = hashes.take(unordered.order_by_hashes(hashes))
    positions = own.offset + shuffle_positions(own.first + np.arange(len(hashes)), own.among, seed)
    answers = group_rows(
        pa.table({"row": hashes["row"], POSITION: positions}), hashes["piece"].to_numpy()
    )
    return post(store, f"{folder}/places-{own.number}", answers)


def _post_rows(
    store: OpenStore,
    folder: str,
    buckets: Buckets,
    table: pa.Table,
    order: tuple[int, HashSums, _Placing],
) -> list[Parcel]:
    """Sends a piece's rows to their buckets."""
    piece, sums, placing = order
    if not sums.rows:
        return []
    _require_unchanged(table, sums)
    positioned = table.drop_columns(unordered.HASHES)
    positioned = positioned.append_column(POSITION, pa.array(placing(table)))
    return post(store, f"{folder}/rows-{piece}", buckets.cut(positioned))


def _write_file(
    store: OpenStore, options: source.PrepareOptions, file: tuple[str, list[list[Parcel]]]
) -> FileVersion:
    path, buckets = file
    return write_buckets(store, path, (receive(store, parcels) for parcels in buckets), options)
