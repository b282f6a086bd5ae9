"""Tables that come as a stream, perhaps only once: from Polars, DuckDB, Delta and the like."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.prepare.spill import Spill
from cerebro.data.prepare.writing import gather_tables
from cerebro.data.sources.hugging_face.datasets import stream_dataset
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import blocks, choose_columns, is_instance, kind_of, to_storable
from cerebro.errors import CerebroError, DataError
from cerebro.storage.open_store import OpenStore

_ROWS_AT_ONCE = 8192
_SPARSE_CELLS_AT_ONCE = 1 << 23


class SpooledRows:
    """The `Rows` of a stream. It is read once, into a scratch file."""

    def __init__(self, store: OpenStore, parts: Iterable[Any], request: ColumnRequest) -> None:
        """`parts` are Arrow tables or DataFrames, and there is at least one."""
        self._spill = Spill(store.scratch_file())
        try:
            for part in parts:
                for block in blocks(to_storable(part, request)):
                    self._spill.add(0, block.combine_chunks())
        except BaseException:
            self.close()
            raise

    def tables(self) -> Iterator[pa.Table]:
        return self._spill.tables(0)

    def close(self) -> None:
        self._spill.close()


def stream_parts(data: Any, request: ColumnRequest) -> Iterator[Any]:
    """The parts of a Polars frame, an `IterableDataset`, or anything that offers an Arrow stream.

    It gives at least one, though that may be empty.
    """
    try:
        if kind_of(data) == "polars":
            frame = data.lazy()
            frame = frame.select(choose_columns(frame.collect_schema().names(), request))
            yield from frame.collect_batches(chunk_size=_ROWS_AT_ONCE)
            yield frame.clear().collect()
            return
        if is_instance(data, "datasets", "IterableDataset"):
            yield from stream_dataset(data)
            return
        if is_instance(data, "duckdb", "DuckDBPyRelation"):  # its own batches have a million rows
            data = data.to_arrow_reader(_ROWS_AT_ONCE)
        with pa.RecordBatchReader.from_stream(data) as reader:
            yield from gather_tables(
                (pa.Table.from_batches([batch]) for batch in reader), BLOCK_BYTES
            )
            yield pa.Table.from_batches([], reader.schema)
    except CerebroError:
        raise
    except Exception as error:  # any library's, from the query that is run only now
        raise DataError(f"Reading the table failed: {error}") from error


def dense_slices(frame: Any) -> Iterator[Any]:
    """A pandas DataFrame with sparse columns, in slices that are small enough to be made dense."""
    rows = max(1, _SPARSE_CELLS_AT_ONCE // len(frame.columns))
    return (frame.iloc[start : start + rows] for start in range(0, max(len(frame), 1), rows))
