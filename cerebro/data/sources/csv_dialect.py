"""How a CSV file was saved: its encoding, its separator, and where its header is."""

import codecs
import gzip
import importlib.util
import io
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any

from cerebro.errors import DataError
from cerebro.storage.files import Cursor, StoredFile

_SEPARATORS = "\t;|,"  # a comma is the likeliest to be part of a value
_SAMPLED_LINES = 500
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def _own_parser() -> Any:
    """A second instance of Python's parser, since its limit on a field's size is the module's."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(1 << 26)
    return parser


csv = _own_parser()


@dataclass(frozen=True)
class Dialect:
    """A CSV file, with the settings that read it."""

    file: StoredFile
    encoding: str
    separator: str = ","
    quoted: bool = True
    skipped: int = 0  # lines above the header

    def records(self, strict: bool = True, empty: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not blank, with the number of the line on which it starts.

        With `empty`, also those of one empty field, which is how one column has a gap.
        """
        with _text(self.file, self.encoding) as text:
            reader = csv.reader(
                # Each of several files that were joined end to end may have brought its BOM.
                (line.lstrip("\ufeff") for line in islice(text, self.skipped, None)),
                delimiter=self.separator,
                quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
                skipinitialspace=True,
                strict=strict,
            )
            line = self.skipped + 1
            try:
                for cells in reader:
                    if "".join(cells).strip(" \t\xa0\x1a") or (empty and cells == [""]):
                        yield line, cells
                    line = self.skipped + reader.line_num + 1
            except csv.Error as error:
                raise DataError(
                    f"Line {line} of {self.file.path} has a quote that is not closed at the end of "
                    f'its field ({error}). Write a quote inside a field twice, as in "5"" disk".'
                ) from error


def sniff(file: StoredFile, wanted: Collection[str]) -> Dialect:
    """Works out a file's dialect.

    The header is the row that has most of the `wanted` names, or else the first full one.
    """
    dialect = Dialect(file, _encoding(file))
    samples = {each: _sample(replace(dialect, separator=each)) for each in _SEPARATORS}
    if not samples[","]:
        raise DataError(f"{file.path} has no rows, so the table is empty.")
    folded = set(map(fold, wanted))

    named = {  # for each row, how many of the wanted names it has
        separator: [len(folded.intersection(map(fold, cells))) for _, cells in sample]
        for separator, sample in samples.items()
    }

    def merit(separator: str) -> tuple[int, int]:
        rows = [cells for _, cells in samples[separator]]
        width = _usual_width(rows)
        fitting = sum(len(cells) > 1 and width - 1 <= len(cells) <= width for cells in rows)
        return max(named[separator], default=0), fitting

    separator = max(_SEPARATORS, key=merit)
    if merit(separator)[1] == merit(",")[1] == 0:
        separator = ","
    sample = samples[separator]
    width = _usual_width([cells for _, cells in sample])
    full = (
        row for row in sample if 2 * sum(map(bool, row[1])) > width or _is_indexed(row[1], width)
    )
    most = max(named[separator])
    line, _ = sample[named[separator].index(most)] if most else next(full, sample[0])
    dialect = replace(dialect, separator=separator, skipped=line - 1)
    return replace(dialect, quoted=not _quotes_are_text(dialect))


def fold(name: str) -> str:
    """A key that is equal for names that differ only in case, spaces, and marks for spaces."""
    return re.sub(r"[\s_.\ufeff-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _is_indexed(cells: list[str], width: int) -> bool:
    """Whether this is the header of an unnamed index and one column, as pandas writes it."""
    return width == 2 == len(cells) and not cells[0] and bool(cells[1])


def _sample(dialect: Dialect) -> list[tuple[int, list[str]]]:
    try:
        with closing(dialect.records(strict=False)) as records:  # type: ignore[type-var]
            return list(islice(records, _SAMPLED_LINES))
    except DataError as error:
        if isinstance(error.__cause__, csv.Error):
            return []
        raise


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _quotes_are_text(dialect: Dialect) -> bool:
    """Whether the file's quotes are ordinary characters.

    Many tab-separated files use no quoting. Read as if they did, rows would merge.
    """
    if dialect.separator != "\t":
        return False
    lines = Counter(len(cells) for _, cells in replace(dialect, quoted=False).records())
    if len(lines) > 1:
        return False
    try:
        return sum(1 for _ in dialect.records()) != lines.total()
    except DataError:
        return True


def _encoding(file: StoredFile) -> str:
    with _bytes(file) as stream:
        start = stream.read(4096)
        if start.startswith(_WORKBOOKS):
            raise DataError(f"{file.path} is a workbook or an archive. Save the table as CSV.")
        for mark, encoding in _BOMS.items():
            if start.startswith(mark):
                return encoding
        for encoding, half in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
            if half and half.count(0) > 0.9 * len(half):
                return encoding
        if b"\0" in start:
            raise DataError(f"{file.path} is neither Parquet nor text. Give Parquet or CSV.")
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while start:
                decoder.decode(start)
                start = stream.read(1 << 20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8-sig"


@contextmanager
def _bytes(file: StoredFile) -> Iterator[Any]:
    stream: Any = io.BufferedReader(Cursor(file.read, file.size), 1 << 20)
    try:
        yield gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{file.path} is a damaged gzip file: {error}.") from error
    except UnicodeError as error:
        raise DataError(
            f"{file.path} is not in UTF-8, UTF-16 or Windows-1252 ({error}). Save it as UTF-8."
        ) from error


@contextmanager
def _text(file: StoredFile, encoding: str) -> Iterator[IO[str]]:
    with _bytes(file) as stream:
        yield io.TextIOWrapper(stream, encoding)  # which also makes every line ending a newline
