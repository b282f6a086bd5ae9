"""A JSON file's bytes as records: a list of them, or one on each line."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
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


class RecordBlock(NamedTuple):
    """Some of a file's records, with the number of each one's line, or of its place in the list."""

    path: str
    unit: str
    numbers: list[int]
    records: list[dict[str, Any]]

    def locate(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]} of {self.path}"


def starts_like_json(start: bytes) -> bool:
    return b"".join(start.removeprefix(BOM_UTF8).split()).startswith((b'{"', b'[{"'))


def read_blocks(file: StoredFile) -> Iterator[RecordBlock]:
    """Parses the file, in blocks of about `BLOCK_BYTES`. Only a list is held in memory whole."""
    lines = _read_lines(file)
    for number, line in lines:
        if line.lstrip().startswith("["):
            text = "".join(chain([line], (each for _, each in lines)))
            items = _parse(text, file.path, number)
            size = len(text) // max(len(items), 1)
            yield from _gather(file.path, "Item", ((n, i, size) for n, i in enumerate(items, 1)))
        elif line.strip():
            full = (each for each in chain([(number, line)], lines) if each[1].strip())
            parsed = ((n, _parse(text.rstrip(), file.path, n), len(text)) for n, text in full)
            yield from _gather(file.path, "Line", parsed)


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


def _parse(text: str, path: str, line: int) -> Any:
    """Parses text that starts on that line."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise DataError(
            f"Line {line + error.lineno - 1} of {path} is not valid JSON ({error.msg}, column "
            f"{error.colno}). Mend it, or remove it if it was cut off. {_FORMS}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"Line {line} of {path} starts unreadable JSON: {error}.") from None


def _gather(path: str, unit: str, values: Iterator[tuple[int, Any, int]]) -> Iterator[RecordBlock]:
    """Makes blocks of the values, which each come between their number and their size."""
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
