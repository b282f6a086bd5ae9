"""Digesting and shipping a `datasets.Dataset`, whose own pickle may only name its cache files."""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import pyarrow as pa

from cerebro.errors import DataError

_MOST_SHIPPED_BYTES = 256 << 20

_digests = WeakKeyDictionary[Any, str]()  # a Dataset's rows never change
_received = WeakValueDictionary[bytes, Any]()  # so that all builds of a process share one table


def is_arrow_dataset(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", ()))


def read_dataset_state(dataset: Any) -> Any:
    """Its rows and its format. Its fingerprint will not do: that is often drawn at random."""
    if dataset not in _digests:
        digest = hashlib.sha256()
        for table in dataset.with_format("arrow").iter(4096):
            for column in table.columns:
                for part in _read_values(column.combine_chunks()):
                    digest.update(part)
        _digests[dataset] = digest.hexdigest()
    return [_digests[dataset], repr(dataset.features), dataset.format]


def _read_values(values: pa.Array) -> Iterator[bytes]:
    """Yields what an array holds, whatever its buffers hold beside that."""
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    yield values.is_null().to_numpy(zero_copy_only=False).tobytes()
    values = values.drop_null()
    if isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        yield values.value_lengths().to_numpy().tobytes()
        yield from _read_values(values.flatten())
    elif isinstance(values, pa.StructArray):
        for field in values.flatten():
            yield from _read_values(field)
    elif isinstance(values, pa.NumericArray):
        yield values.to_numpy(zero_copy_only=False).tobytes()
    else:
        for value in values.to_pylist():
            content = value if isinstance(value, bytes) else repr(value).encode()
            yield len(content).to_bytes(8) + content


class TableReducer:
    """Pickles the tables of the Datasets in one pickle.

    Those that are mapped from files take their rows along, for a machine that lacks the files,
    up to `_MOST_SHIPPED_BYTES` in all.
    """

    def __init__(self) -> None:
        self._room = _MOST_SHIPPED_BYTES

    def reduce(self, value: Any) -> Any:
        """The `__reduce__` of a Dataset's table, or None for anything else."""
        kind = type(value)
        if kind.__module__ != "datasets.table":
            return None
        in_memory = sys.modules[kind.__module__].InMemoryTable
        if kind is in_memory:
            return receive_table, (in_memory, _dump(value.table))
        if kind.__name__ != "MemoryMappedTable":
            return None
        content = None
        if value.table.nbytes <= self._room:
            content = _dump(value.table)
            self._room -= len(content)
        return map_table, (kind, value.path, _stamp(value.path), value.replays, in_memory, content)


def map_table(
    kind: Any, path: str, stamp: Any, replays: Any, in_memory: Any, content: bytes | None
) -> Any:
    """Maps the driver's file if this machine has that. Stored pickles name this."""
    found = _stamp(path)
    if found and (found == stamp or content is None):
        return kind.from_file(path, replays)
    if content is None:
        raise DataError(
            f"The data sets take over {_MOST_SHIPPED_BYTES >> 20} MiB, and one is mapped from "
            f"{path}, which this worker lacks. Keep HF_DATASETS_CACHE on a disk that all workers "
            "have, load the data set inside the builder, or give it to fit."
        )
    return receive_table(in_memory, content)


def receive_table(in_memory: Any, content: bytes) -> Any:
    """Reads a table that `_dump` wrote. Stored pickles name this."""
    key = hashlib.sha256(content).digest()
    table = _received.get(key)
    if table is None:
        table = _received[key] = in_memory(pa.ipc.open_stream(content).read_all())
    return table


def _dump(table: pa.Table) -> bytes:
    """Arrow's own pickle of a slice would hold all that it was cut from."""
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return bytes(stream.getvalue())


def _stamp(path: str) -> tuple[int, float] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime
