"""Reading a partition's rows with Arrow."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.data.tables import require_columns
from cerebro.errors import DataError
from cerebro.layout import Piece, Split
from cerebro.storage.retry import with_retries
from cerebro.storage.store import LocalStore


def read_partition(
    store: LocalStore, split: Split, partition: int, columns: Sequence[str]
) -> Iterator[pa.Table]:
    """The partition's rows in file order, a row group at a time."""
    for piece in split.partitions[partition]:
        path = store.absolute(f"{split.folder}/{piece.file}")
        try:
            yield from _read_piece(store, path, piece, columns)
        except pa.ArrowException as error:
            raise DataError(f"{path} cannot be read as Parquet: {error}") from error


def _read_piece(
    store: LocalStore, path: str, piece: Piece, columns: Sequence[str]
) -> Iterator[pa.Table]:
    def read(group: int | None = None, metadata: Any = None) -> Any:
        with store.filesystem.open_input_file(path) as file:
            parquet = pq.ParquetFile(file, metadata=metadata)
            if group is None:
                require_columns(columns, parquet.schema_arrow.names)
                return parquet.metadata
            return parquet.read_row_group(group, columns=list(columns), use_threads=False)

    metadata = with_retries(f"read {path}", read)
    if metadata.num_rows < piece.stop:
        raise DataError(f"{path} has lost rows since the search began. Restore it, then resume.")
    first = 0
    for group in range(metadata.num_row_groups):
        last = first + metadata.row_group(group).num_rows
        start, stop = max(piece.start, first), min(piece.stop, last)
        if start < stop:
            table = with_retries(f"read {path}", partial(read, group, metadata))
            yield table.slice(start - first, stop - start)
        first = last
