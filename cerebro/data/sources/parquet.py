"""A user's Parquet files as one table."""

from collections.abc import Iterator

import pyarrow as pa

from cerebro.data.sources.files import TableFiles
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import choose_columns, is_storable, plain_type, without_views
from cerebro.storage.volumes.base import Entry


class ParquetRows:
    """The `Rows` of Parquet files. A column that a file lacks is null there."""

    def __init__(
        self, files: TableFiles, request: ColumnRequest, stamps: list[Entry | None]
    ) -> None:
        self._files = files
        self._stamps = stamps
        self._reader = files.reader(request)
        schemas = [self._reader.schema(file) for file in files.names]
        names = list(schemas[0].names)
        first = set(names)
        names += dict.fromkeys(n for schema in schemas for n in schema.names if n not in first)
        spare = (field for schema in schemas for field in schema if request.spares(field.name))
        unfit = {field.name for field in spare if not is_storable(plain_type(field.type))}
        self._names = [name for name in choose_columns(names, request) if name not in unfit]
        fields = {field.name: field for schema in reversed(schemas) for field in schema}
        self._schema = pa.schema(fields[name] for name in self._names)

    def tables(self) -> Iterator[pa.Table]:
        reader = self._reader
        spans = [span for file in self._files.names for span in reader.spans(reader.whole(file))]
        with self._files.unchanged_since(self._stamps):
            for span in spans:
                yield from map(without_views, reader.read(span, self._names))
        if not spans:
            yield self._schema.empty_table()

    def close(self) -> None:
        pass
