"""A CSV file's bytes as text."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from cerebro import charsets
from cerebro.errors import DataError
from cerebro.storage.files import Cursor, StoredFile

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@contextmanager
def opened(file: StoredFile, encoding: str) -> Iterator[IO[str]]:
    """The file as text, in which every line ends with a newline."""
    with _bytes(file) as stream:
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError as error:
            raise DataError(
                f"{file.path} is not all in {encoding} ({error}). Save it as UTF-8, or pass "
                "CSV(path, encoding=...)."
            ) from error


def find_file_encoding(file: StoredFile) -> str:
    with _bytes(file) as stream:
        if stream.peek(4).startswith(_WORKBOOKS):
            raise DataError(f"{file.path} is a workbook or an archive. Save the table as CSV.")
        encoding = charsets.detect_encoding(
            stream, file.path, "To choose, pass CSV(path, encoding=...)."
        )
    if encoding is None:
        raise DataError(f"{file.path} is neither Parquet nor text. Give Parquet or CSV.")
    return encoding


@contextmanager
def _bytes(file: StoredFile) -> Iterator[Any]:
    stream: Any = io.BufferedReader(Cursor(file.read, file.size), 1 << 20)
    try:
        yield gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{file.path} is a damaged gzip file: {error}.") from error
