"""Finding a CSV file's separator and header, by the names of the columns that are wanted."""

import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.sources.csv.dialect import Dialect, is_blank, open_text
from cerebro.data.sources.formats import CSV
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import no_such_column
from cerebro.errors import DataError
from cerebro.storage.files import StoredFile

LONGEST_HEADER = 1 << 22

_SEPARATORS = "\t;|,"  # a comma is the likeliest to be part of a value
_SAMPLED_LINES = 500
_HEADERLESS = "Add a line that names its columns, or pass CSV(path, names=[...])."
_NUMBER = re.compile(r"[-+(]?(\d+([., ]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?\)?")

Sample = list[tuple[range, list[str]]]


class Header(NamedTuple):
    """The dialect of a file's rows, its header as it is written, and its columns' names."""

    dialect: Dialect
    cells: list[str]
    names: list[str]


def find_header(file: StoredFile, stated: CSV, request: ColumnRequest) -> Header | None:
    """Takes the row with most of the wanted names, or else the first full one. None for no row."""
    lines, dialect = _read_start(file, stated.encoding), Dialect(file, stated.encoding)
    samples = {s: _sample(replace(dialect, separator=s), lines) for s in stated.sep or _SEPARATORS}
    if not all(samples.values()):
        return None
    wanted = set(map(fold, () if stated.names else request.required + request.optional))
    ratings = {separator: _judge(sample, wanted) for separator, sample in samples.items()}
    separator = max(ratings, key=ratings.__getitem__)
    if not ratings[separator][1]:  # a lone column
        separator = max(reversed(ratings), key=ratings.__getitem__)
    span, cells = max(samples[separator], key=lambda row: _count_wanted(row[1], wanted))
    if not (stated.names or _count_wanted(cells, wanted)):
        span, cells = _find_first_full(samples[separator])
    dialect, lines = replace(dialect, separator=separator, skipped=span.start), lines[span.start :]
    if separator == "\t" and _are_quotes_text(dialect):
        dialect = replace(dialect, quoted=False)
    (span, cells), *rows = _sample(dialect, lines)
    below = replace(dialect, skipped=dialect.skipped + span.stop)
    if names := list(stated.names or ()):
        is_header = list(map(fold, cells)) == list(map(fold, names))
        return Header(below, cells, names) if is_header else Header(dialect, names, names)
    values = [row for _, row in rows if row != cells]
    ends = (n for row in (cells, *values) for n, cell in enumerate(row, 1) if cell.strip())
    names = [name.strip() for name in cells[: max(ends, default=1)]]
    if {len(row) for row in values} == {len(names) + 1} and any(row[-1].strip() for row in values):
        _require_row_names(dialect, names, values, lines[rows[0][0].start])
        names.insert(0, "")
    return Header(below, cells, _name_columns(names, values, request, file.path))


def fold(name: str) -> str:
    """Makes a key that ignores case, and how words are joined. "t-1" is still not "t1"."""
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return re.sub(r"[\s_]+", " ", re.sub(r"(?<=[^\W\d_])[\s_.-]+(?=[^\W\d_])", "", name))


def respell(names: list[str], wanted: Collection[str]) -> list[str]:
    """Replaces each name by a wanted one that is absent, if it alone has the same `fold`."""
    absent, asked, near = set(wanted).difference(names), set(wanted), defaultdict(list)
    for place, name in enumerate(names if absent else ()):
        if name not in asked:
            near[fold(name)].append(place)
    names = list(names)
    for name in filter(absent.__contains__, wanted):
        if len(places := near[fold(name)]) == 1:
            names[places.pop()] = name
    return names


def _read_start(file: StoredFile, encoding: str | None) -> list[str]:
    lines, room = list[str](), LONGEST_HEADER
    with open_text(file, encoding) as text:
        while len(lines) < _SAMPLED_LINES and 0 < len(line := text.readline(room)) < room:
            lines.append(line)
            room -= len(line)
    if not lines and line:
        raise DataError(
            f"The first line of {file.path} is over the limit of {LONGEST_HEADER:,} characters. "
            "Save the table as Parquet."
        )
    if lines and "\0" in lines[0]:
        raise DataError(f"{file.path} is neither Parquet nor text. Give Parquet or CSV.")
    return lines


def _sample(dialect: Dialect, lines: list[str]) -> Sample:
    return [(span, cells) for span, cells in dialect.split(lines) if not is_blank(cells)]


def _count_wanted(cells: list[str], wanted: set[str]) -> int:
    words = (cell for cell in cells if not cell[:1].isdigit() or cell in wanted)
    return len(wanted.intersection(map(fold, words))) if wanted else 0


def _judge(sample: Sample, wanted: set[str]) -> tuple[int, int]:
    """Rates a separator by the names that it shows, and then by how many rows it makes alike."""
    width = _find_usual_width(sample)
    alike = sum(max(2, width - 1) <= len(cells) <= width for _, cells in sample)  # R's is one short
    return max(_count_wanted(cells, wanted) for _, cells in sample), alike


def _find_usual_width(sample: Sample) -> int:
    return max(statistics.multimode(len(cells) for _, cells in sample))


def _find_first_full(sample: Sample) -> tuple[range, list[str]]:
    """Finds the first row that is no title. pandas leaves its index unnamed."""
    width = _find_usual_width(sample)
    for span, cells in sample:
        if 2 * sum(map(bool, cells)) > width or (width == len(cells) == 2 and not cells[0]):
            return span, cells
    return sample[0]


def _are_quotes_text(dialect: Dialect) -> bool:
    """Many tab-separated files use no quoting. Read as if they did, their rows would merge."""
    plain = replace(dialect, quoted=False)
    stray = re.compile(r'"(?<![^\t\r\n]")(?!(?:[^"\t\r\n]++|"")*+"(?![^\t\r\n]))')
    if not any(stray.search(chunk) for _, chunk in plain.read_chunks(BLOCK_BYTES)):
        return False
    chunks = (re.split("[\r\n]+", chunk) for _, chunk in plain.read_chunks(BLOCK_BYTES))
    return len({line.count("\t") for lines in chunks for line in lines if line.strip()}) == 1


def _require_row_names(
    dialect: Dialect, names: list[str], rows: list[list[str]], first_line: str
) -> None:
    """R leaves its first column out of the header. But "1,5" may as well be one and a half."""
    firsts = [cells[0] for cells in rows]
    is_doubtful = dialect.separator == "," and all(map(str.isdigit, firsts))
    if is_doubtful and not first_line.startswith('"'):
        start = max(int(firsts[0]), 1)
        is_doubtful = len(names) < 2 or firsts != [str(start + n) for n in range(len(firsts))]
    else:
        is_doubtful = len(set(firsts)) < len(firsts)
    if is_doubtful:
        raise DataError(
            f"The header of {dialect.file.path} has {len(names)} names, but its rows have "
            f"{len(names) + 1} fields, and the first does not look like a row's name. Name every "
            "column, and quote values that hold the separator."
        )


def _name_columns(
    header: list[str], rows: list[list[str]], request: ColumnRequest, path: str
) -> list[str]:
    """Names the columns, unless the header has none of the wanted names and seems to be values."""
    names = respell([name or f"column_{n}" for n, name in enumerate(header, 1)], request.required)
    if any(map(request.requires, respell(names, request.optional))):
        return names
    if _NUMBER.fullmatch(header[0]) and all(map(_NUMBER.fullmatch, filter(None, header))):
        raise DataError(f"{path} starts with numbers, not names. {_HEADERLESS}")
    columns = zip(header, zip(*rows, strict=False), strict=False)
    words = {name: set(map(str.strip, cells)) - {""} for name, cells in columns}
    words = {name: cells for name, cells in words.items() if name and not _NUMBER.fullmatch(name)}
    has_numbers = any(cells and all(map(_NUMBER.fullmatch, cells)) for cells in words.values())
    if not has_numbers and (values := [name for name, cells in words.items() if name in cells]):
        raise DataError(
            f'{path} seems to have no header: "{values[0]}" is in its first row, and again lower '
            f"in that column. {_HEADERLESS}"
        )
    if request.required:
        hint = " If that is several names, pass CSV(path, sep=...)." * (len(names) == 1)
        raise DataError(
            f"{no_such_column(request.required[0], names)}{hint} If those are values, {path} needs "
            f"a header above them. {_HEADERLESS}"
        )
    return names
