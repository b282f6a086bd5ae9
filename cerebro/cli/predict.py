"""`cerebro predict`: add a model's predictions to a table, as CSV, JSON Lines or Parquet."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from cerebro.cli.chosen import choose_model
from cerebro.cli.output import replace_when_written
from cerebro.data import Images
from cerebro.data.tensors.records import list_rows, list_values
from cerebro.errors import ConfigError
from cerebro.jobs.tables import table_at
from cerebro.tune.trained import transform_file


def main(arguments: Namespace) -> None:
    output: Path | None = arguments.output
    if output and output.suffix.lower() not in _WRITERS:
        raise ConfigError(f"--output must end in .csv, .jsonl, .ndjson or .parquet; got {output}.")
    if output and output.resolve().is_relative_to(Path(arguments.data).resolve()):
        raise ConfigError(f"--output {output} would change the data itself. Give another path.")
    data = table_at(arguments.data, vars(arguments), "--{}")
    as_text = output is None or output.suffix.lower() == ".csv"
    tables = transform_file(choose_model(arguments), data, as_text)
    if isinstance(data, Images):  # each row's path says which file it is
        tables = (table.drop_columns("image") for table in tables)
    if output is None:
        _write_csv(tables, sys.stdout.buffer)
        return
    with replace_when_written(output) as path, path.open("wb") as file:
        _WRITERS[output.suffix.lower()](tables, file)


def _write_parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_csv(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    for number, table in enumerate(tables):
        plain = pa.table([*map(_flat, table.columns)], table.column_names)
        pyarrow.csv.write_csv(plain, file, pyarrow.csv.WriteOptions(include_header=not number))


def _write_json_lines(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    for table in tables:
        file.writelines(f"{_as_json(row)}\n".encode() for row in list_rows(table))


_WRITERS = {
    ".csv": _write_csv,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
    ".parquet": _write_parquet,
}


def _as_json(value: Any) -> str:
    return json.dumps(_make_strict(value), ensure_ascii=False, default=str)


def _make_strict(value: Any) -> Any:
    """The value as JSON can take it: bytes in hexadecimal, and null for what is not finite."""
    if isinstance(value, dict):
        return {str(key): _make_strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_make_strict(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flat(column: pa.ChunkedArray) -> pa.Array:
    """The column as CSV can take it: arrays as JSON, and bytes that are no text in hexadecimal."""
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return pa.array([c if c is None else _as_json(c) for c in list_values(column)], pa.string())
    if "binary" in str(column.type):
        try:
            return column.cast(pa.string())
        except pa.ArrowException:
            return pa.array([cell and cell.hex() for cell in column.to_pylist()], pa.string())
    return column
