"""JSON files as typed tables, in which every value is the one that was written."""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from cerebro.data.loading import hive
from cerebro.data.sources.files import TableFiles
from cerebro.data.sources.json.parsing import RecordBlock, read_blocks
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import choose_columns
from cerebro.data.tensors.records import make_json_column
from cerebro.data.tensors.value_types import ValueTypes
from cerebro.errors import DataError

_SCALARS = {str: "text", int: "numbers", float: "numbers", bool: "booleans"}


def json_tables(files: TableFiles, request: ColumnRequest) -> Iterator[pa.Table]:
    """The files' rows. They are parsed twice, since any row may add a column, or decide its type.

    A key that a record lacks is null there.
    """
    seen: dict[str, ValueTypes] = defaultdict(ValueTypes)
    for block in _read_all(files, request):
        for name in dict.fromkeys(chain.from_iterable(block.records)):
            seen[name].add([record.get(name) for record in block.records])
    if not seen:
        raise DataError(f"{files.path} has no JSON records, so the table is empty.")
    types = {name: seen[name].find_type() for name in choose_columns(list(seen), request)}
    for name in filter(request.requires, types):
        if types[name] is None and seen[name].examples.keys() <= _SCALARS.keys():
            _warn_of_mixture(files, request, name)
    for block in _read_all(files, request):
        yield pa.table({name: _make_column(block, name, kind) for name, kind in types.items()})


def _read_all(files: TableFiles, request: ColumnRequest) -> Iterator[RecordBlock]:
    """Every file's records, with the keys that its folders' names give."""
    key_types = files.find_key_types(request)
    for name in files.names:
        texts = hive.keys_in(name).items()
        keys = {k: hive.read_key(text, key_types[k]).as_py() for k, text in texts}
        for block in read_blocks(files.store.open(f"{files.folder}/{name}")):
            for key, value in keys.items():
                for record in block.records:
                    record.setdefault(key, value)
            yield block


def _make_column(block: RecordBlock, name: str, kind: pa.DataType | None) -> pa.Array:
    values = [record.get(name) for record in block.records]
    try:
        return make_json_column(values) if kind is None else pa.array(values, kind)
    except UnicodeEncodeError:
        row = next(row for row, value in enumerate(values) if _has_half_character(value))
        raise DataError(
            f'{block.locate(row)} has half of a character in "{name}": an escape from \\ud800 to '
            "\\udfff without its partner, as where text was cut. Remove that escape."
        ) from None


def _has_half_character(value: Any) -> bool:
    return bool(re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False)))


def _warn_of_mixture(files: TableFiles, request: ColumnRequest, name: str) -> None:
    """Says where a column's single values change their type, since that is seldom meant."""
    firsts: dict[str, str] = {}
    for block in _read_all(files, request):
        for row, record in enumerate(block.records):
            kind = _SCALARS.get(type(record.get(name)))
            if kind and kind not in firsts:
                firsts[kind] = f"{block.locate(row)} has {record[name]!r:.60}"
            if len(firsts) > 1:
                warnings.warn(
                    f'Column "{name}" mixes {" with ".join(firsts)}, so only a collate_fn can take '
                    f"it. {'. '.join(firsts.values())}.",
                    stacklevel=1,
                )
                return
