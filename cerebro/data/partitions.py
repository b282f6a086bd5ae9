"""Cutting a folder of Parquet files into partitions of equal size."""

import hashlib
from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.errors import DataError
from cerebro.layout import Partition, Piece, Split
from cerebro.storage.retry import with_retries
from cerebro.storage.store import LocalStore

_SAMPLED_BYTES = 1 << 20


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


def data_files(store: LocalStore, folder: str) -> list[str]:
    """As in Spark, names that start with a dot or an underscore are not data."""
    files = store.files(folder)
    return [f for f in files if not any(part.startswith((".", "_")) for part in f.split("/"))]


def scan(store: LocalStore, folder: str, parts: int) -> Split:
    """Reads each file's footer, and its two ends for the digest, but not the rows between."""
    digest, rows = hashlib.sha256(), {}
    for file in data_files(store, folder):
        rows[file], sample = _inspect(store, f"{folder}/{file}")
        digest.update(sample)
    if not any(rows.values()):
        raise DataError(
            f"There are no rows of Parquet in {folder}. Write them with "
            "backend.prepare_data(store, data, validation), or call search.fit(data)."
        )
    return Split(store.relative(folder), digest.hexdigest()[:16], balance(rows, parts))


def _inspect(store: LocalStore, path: str) -> tuple[int, bytes]:
    def attempt() -> tuple[int, bytes]:
        with store.filesystem.open_input_file(path) as file:
            metadata, size = pq.read_metadata(file), file.size()
            tail = min(size, _SAMPLED_BYTES + metadata.serialized_size)
            ends = file.read_at(min(size, _SAMPLED_BYTES), 0) + file.read_at(tail, size - tail)
            return metadata.num_rows, hashlib.sha256(ends).digest()

    try:
        return with_retries(f"read {path}", attempt)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"{path} is not a Parquet file ({error}). Move it out of the data's folder."
        ) from error
