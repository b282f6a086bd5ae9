"""A JSON file's bytes as records: a list of them, or one after another."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.errors import DataError
from cerebro.storage.files import Cursor, StoredFile

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "zstd")),
}
ENDINGS = tuple(
    ending + packed for ending in (".json", ".jsonl", ".ndjson") for packed in ("", *_DECOMPRESSORS)
)

_MOST_RECORDS = 8192
_FORMS = "JSON must have a whole record on each line, or be one list of records."
_NO_SPACE = re.compile(r"\S")


class RecordBlock(NamedTuple):
    """Some of a file's records, with the number of each one's line, or of its place in the list."""

    path: str
    unit: str
    numbers: list[int]
    records: list[dict[str, Any]]

    def locate(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]} of {self.path}"


class _Parsed(NamedTuple):
    number: int  # of its line, or of its place in the list
    value: Any
    size: int


def starts_like_json(start: bytes) -> bool:
    return b"".join(start.removeprefix(BOM_UTF8).split()).startswith((b'{"', b'[{"'))


def read_blocks(file: StoredFile) -> Iterator[RecordBlock]:
    """Parses the file, in blocks of about `BLOCK_BYTES`."""
    values = _read_values(file)
    first = list(islice(values, 2))
    records = _unpack_table(first[0].value) if len(first) == 1 else None
    if records is None:
        return _gather(file.path, "Line", chain(first, values))
    size = first[0].size // max(len(records), 1)
    return _gather(file.path, "Item", (_Parsed(n, r, size) for n, r in enumerate(records, 1)))


def _unpack_table(value: Any) -> list[Any] | None:
    """The rows of a list, or of pandas's {column: {row number: value}}; None for anything else."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    indices = {tuple(each) if isinstance(each, dict) else () for each in value.values()}
    index = indices.pop() if len(indices) == 1 else ()
    if not index or not all(map(str.isdigit, index)):
        return None
    return [{name: column[row] for name, column in value.items()} for row in index]


def _read_values(file: StoredFile) -> Iterator[_Parsed]:
    """Parses a line at a time if a record ends the first, and otherwise all of the text at once."""
    lines = _read_lines(file)
    number, text = next(((n, line) for n, line in lines if line.strip()), (1, ""))
    if not text.rstrip().endswith("}"):
        text += "".join(line for _, line in lines)
    yield from _parse(text, file.path, number)
    for number, line in lines:
        yield from _parse(line, file.path, number)


def _read_lines(file: StoredFile) -> Iterator[tuple[int, str]]:
    """Numbers the lines. Each may start with a byte order mark, where files were joined."""
    stream: Any = io.BufferedReader(Cursor(file.read, file.size), 1 << 20)
    decompress = _DECOMPRESSORS.get(file.path[file.path.rfind(".") :].lower())
    number = 0
    try:
        runs = decompress(stream) if decompress else stream
        lines = chain.from_iterable(run.splitlines(keepends=True) for run in runs)  # at CR too
        for number, line in enumerate(lines, 1):
            yield number, line.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(
            f"Line {number} of {file.path} is not in UTF-8, as JSON must be ({error}). Save the "
            "file as UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(
            f"{file.path} is damaged or cut off after line {number}: {error}. Copy it again."
        ) from error


def _make_record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'a record has the key "{key}" twice')
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_make_record)


def _parse(text: str, path: str, first_line: int) -> Iterator[_Parsed]:
    """Parses each value in text that starts on that line."""
    text, line, start, end = text.rstrip(), first_line, 0, 0
    while found := _NO_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in what starts on line {line}" * (first_line + error.lineno - 1 > line)
            raise DataError(
                f"Line {first_line + error.lineno - 1} of {path} is not valid JSON ({error.msg}: "
                f"column {error.colno}{begun}). Mend it, or remove it if it was cut off. {_FORMS}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"Line {line} of {path} starts unreadable JSON: {error}.") from None
        yield _Parsed(line, value, end - start)


def _gather(path: str, unit: str, values: Iterator[_Parsed]) -> Iterator[RecordBlock]:
    block, total = RecordBlock(path, unit, [], []), 0
    for number, value, size in values:
        if not isinstance(value, dict):
            raise DataError(f"{unit} {number} of {path} is {value!r:.60}, and no record. {_FORMS}")
        block.numbers.append(number)
        block.records.append(value)
        total += size
        if total >= BLOCK_BYTES or len(block.records) == _MOST_RECORDS:
            yield block
            block, total = RecordBlock(path, unit, [], []), 0
    if block.records:
        yield block
