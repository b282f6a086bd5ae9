"""A CSV file's records as text, which Arrow parses a chunk at a time."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cerebro.checks import counted
from cerebro.errors import DataError
from cerebro.storage.files import Cursor, StoredFile

LONGEST_ROW = 1 << 26
NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "\\N"]
"""What stands for a missing value, unless it is in quotes."""

_SPACES = " \t\xa0\x1a"  # the last is the mark with which DOS ends a file
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"BZh9", b"\xfd7zX", b"\x28\xb5\x2f\xfd")
"""How files start in zip, old Excel, bzip2, xz and Zstandard."""


@contextmanager
def open_text(file: StoredFile, encoding: str | None) -> Iterator[IO[str]]:
    stream: Any = io.BufferedReader(Cursor(file.read, file.size), 1 << 20)
    try:
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream)
        start = stream.peek(4)[:4]
        if start in _ARCHIVES:
            raise DataError(
                f"{file.path} is a workbook or an archive. Save the table as CSV, plain or in gzip."
            )
        yield io.TextIOWrapper(stream, encoding or json.detect_encoding(start), newline="")
    except UnicodeError as error:
        raise DataError(
            f"{file.path} is not text in {encoding or 'Unicode'} ({error}). Save it as UTF-8, or "
            'name its encoding, as in CSV(path, encoding="cp1252").'
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{file.path} is a damaged gzip file: {error}.") from error


@dataclass(frozen=True)
class Dialect:
    """A CSV file, with the settings that read it. Its rows follow `skipped` lines."""

    file: StoredFile
    encoding: str | None
    separator: str = ","
    quoted: bool = True
    skipped: int = 0

    def split(self, lines: list[str]) -> Iterator[tuple[range, list[str]]]:
        """Yields each record's cells, after the numbers of its lines among these."""
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        reader = csv.reader(
            (line.lstrip("\ufeff") for line in lines),  # each of several joined files has a BOM
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
        )
        start = 0
        for cells in reader:
            yield range(start, reader.line_num), cells
            start = reader.line_num

    def read_chunks(self, size: int) -> Iterator[tuple[int, str]]:
        """Yields runs of whole records, of about `size` characters, each after its first line."""
        line, rest = self.skipped + 1, ""
        with open_text(self.file, self.encoding) as text:
            for _ in islice(text, self.skipped):
                pass
            while more := text.read(max(size, len(rest))):
                rest += more
                if end := self._find_end(rest):
                    chunk, rest = rest[:end], rest[end:]
                    yield line, chunk
                    line += chunk.count("\n") or chunk.count("\r")
                elif len(rest) >= LONGEST_ROW:
                    break
        if len(rest) >= LONGEST_ROW and "\n" not in rest:
            raise DataError(
                f"Line {line} of {self.file.path} is over the limit of {LONGEST_ROW:,} characters "
                "in a row. Save the table as Parquet."
            )
        if self._find_end(rest + "\n") <= len(rest):
            raise DataError(
                f"Line {line} of {self.file.path} has a quote that is not closed at the end of its "
                'field. Write a quote inside a field twice, as in "5"" disk".'
            )
        if rest:
            yield line, rest

    def parse(self, chunk: str, width: int, places: list[int], nulls: list[str]) -> pa.Table:
        """Parses the columns at these places as text. Raises `ArrowInvalid` for an uneven row."""
        content, names = f"\n{chunk}".encode(), list(map(str, places))
        return pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(width))), block_size=len(content) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                quote_char=self.quoted and '"',
                newlines_in_values=self.quoted,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=names,
                null_values=nulls,
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )

    def looks_untidy(self, chunk: str, header: list[str]) -> bool:
        """Whether it may have an empty row, the header again, or a space before a quote."""
        mark, last = re.escape(self.separator), header[-1]
        patterns = [rf'\n[{mark}{_SPACES}"]+\r?(\n|$)', rf'{re.escape(last)}"?[{mark} ]*\r?(\n|$)']
        if '"' in chunk:
            patterns.append(rf'{mark} +"[^"]')
        text = "\n" + (chunk if "\n" in chunk else chunk.replace("\r", "\n"))
        return any(re.search(pattern, text) for pattern in patterns)

    def tidy(self, line: int, chunk: str, header: list[str], width: int, keeps_empty: bool) -> str:
        """Rewrites a chunk with `width` fields in each row, less empty rows and further headers."""
        lines, rows = io.StringIO(chunk, newline="").readlines(), []
        for span, cells in self.split(lines):
            text = "".join(lines[span.start : span.stop]).rstrip("\r\n")
            is_kept = len(cells) >= width and (keeps_empty or text == '""')
            if (is_blank(cells) and not is_kept) or (cells == header and width > 1):
                continue
            if len(cells) < width or not is_blank(cells[width:]):
                raise DataError(
                    f"Line {line + span.start} of {self.file.path} has "
                    f"{counted(len(cells), 'field')}, but the table has "
                    f"{counted(width, 'column')}: {text[:80]!r}. Remove it if it is a note; "
                    f"otherwise complete it, and quote values that hold {self.separator!r}. If "
                    "that is not the separator, pass CSV(path, sep=...)."
                )
            if len(cells) > width or self._is_spaced(text):
                text = self.separator.join(self._quote(cell, text) for cell in cells[:width])
            rows.append(text or '""')
        return "\n".join(rows)

    def _is_spaced(self, record: str) -> bool:
        """Whether it may have spaces that are in no cell, though Arrow would put them there."""
        before_quote = rf'(^|{re.escape(self.separator)}) +"'
        return self.separator == " " or bool(self.quoted and re.search(before_quote, record))

    def _quote(self, cell: str, record: str) -> str:
        if not self.quoted or (cell in NULLS and not (cell and f'"{cell}"' in record)):
            return cell
        return '"{}"'.format(cell.replace('"', '""'))

    def _find_end(self, text: str) -> int:
        """Finds where the last whole record ends. A line may end inside quotes."""
        mark, stop = re.escape(self.separator), len(text)
        field = rf'"(?:[^"]++|"")*+" *+(?=[{mark}\r\n])'
        sound = re.compile(rf'(?:[^"]++|(?<=[^{mark}\r\n])"|{field})*+')
        strict = rf'^(("([^"]|"")*"|[^"{mark}\r\n]*)[{mark}\r\n])*$'
        while True:
            end = (text.rfind("\n", 0, stop) + 1) or (text.rfind("\r", 0, stop) + 1)
            if not self.quoted or '"' not in text:
                return end
            # Arrow's engine is four times as quick, but cannot say where a text goes wrong.
            if pc.match_substring_regex(text[:end], strict).as_py():
                return end
            stop = sound.match(text, 0, end).end()  # type: ignore[union-attr]
            if stop == end:
                return end


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(_SPACES)
