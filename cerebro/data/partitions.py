"""Cutting a folder of Parquet files into partitions of equal size."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

from cerebro.data import hive
from cerebro.data.reader import ArrowReader
from cerebro.errors import DataError
from cerebro.layout import Partition, Piece, Split
from cerebro.storage.open_store import OpenStore

_SAMPLED_BYTES = 1 << 16


def even_cuts(rows: int, parts: int) -> list[int]:
    """Boundaries of at most `parts` runs of rows, none empty, that differ by one row at most."""
    parts = min(parts, rows)
    size, longer = divmod(rows, parts)
    return [part * size + min(part, longer) for part in range(parts + 1)]


def balance(rows: dict[str, int], parts: int) -> tuple[Partition, ...]:
    """Partitions over files with these row counts, in the order given."""
    rows = {file: count for file, count in rows.items() if count}
    if len(rows) == parts and max(rows.values()) <= 1.05 * min(rows.values()) + 1:
        return tuple((Piece(file, 0, count),) for file, count in rows.items())
    spans = list(zip(rows, pairwise(accumulate(rows.values(), initial=0)), strict=True))
    return tuple(
        tuple(
            Piece(file, max(start, first) - first, min(stop, last) - first)
            for file, (first, last) in spans
            if first < stop and start < last
        )
        for start, stop in pairwise(even_cuts(sum(rows.values()), parts))
    )


def data_files(store: OpenStore, folder: str) -> list[str]:
    """As in Spark, names that start with a dot or an underscore are not data."""
    files = store.files(folder)
    return [f for f in files if not any(part.startswith((".", "_")) for part in f.split("/"))]


def scan(store: OpenStore, folder: str, parts: int) -> Split:
    """Reads each file's footer, and its two ends for the digest, but not the rows between."""
    files, reader = data_files(store, folder), ArrowReader(store, folder, {})

    def inspect(file: str) -> tuple[int, bytes]:
        rows, stored = reader.whole(file).stop, store.open(f"{folder}/{file}")
        footer = int.from_bytes(stored.read(stored.size - 8, 4), "little")
        tail = min(stored.size, _SAMPLED_BYTES + footer)
        head = min(stored.size, _SAMPLED_BYTES)
        ends = stored.read(0, head) + stored.read(stored.size - tail, tail)
        return rows, hashlib.sha256(ends + repr(hive.keys_in(file)).encode()).digest()

    with ThreadPoolExecutor(16) as threads:
        found = list(threads.map(inspect, files))
    rows = {file: count for file, (count, _) in zip(files, found, strict=True)}
    if not any(rows.values()):
        raise DataError(
            f"There are no rows of Parquet in {folder}. Write them with "
            "backend.prepare_data(store, data, validation), or call search.fit(data)."
        )
    digest = hashlib.sha256(b"".join(sample for _, sample in found)).hexdigest()[:16]
    return Split(store.relative(folder), digest, balance(rows, parts), hive.key_types(files))
