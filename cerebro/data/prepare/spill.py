"""Setting tables aside on disk, to read them again later."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa


class Spill:
    """Tables in a scratch file, under numbers."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._extents: dict[int, list[tuple[int, int]]] = {}

    @property
    def numbers(self) -> list[int]:
        """The numbers that have tables, from the least."""
        return sorted(self._extents)

    def add(self, number: int, table: pa.Table) -> tuple[int, int]:
        """Appends a table under `number`. Returns where in the file it starts, and its size."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        extent = self._file.seek(0, 2), self._file.write(sink.getvalue())
        self._extents.setdefault(number, []).append(extent)
        return extent

    def tables(self, number: int) -> Iterator[pa.Table]:
        for start, size in self._extents.get(number, ()):
            self._file.seek(start)
            yield pa.ipc.open_stream(self._file.read(size)).read_all()

    def close(self) -> None:
        self._file.close()
