"""A CSV file's records, and where its header is among them."""

import csv
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from cerebro.data.sources.csv import text
from cerebro.data.sources.formats import CSV
from cerebro.errors import DataError
from cerebro.storage.files import StoredFile

Record = tuple[int, list[str]]
"""The number of the line on which a row starts, and its cells."""

_SEPARATORS = "\t;|,"  # a comma is the likeliest to be part of a value
_SAMPLED_LINES = 500
_SNIFFED_LETTERS = 1 << 12
_LONGEST_FIELD = 1 << 26


@dataclass(frozen=True)
class Dialect:
    """A CSV file, with the settings that read it."""

    file: StoredFile
    encoding: str
    separator: str = ","
    quoted: bool = True
    skipped: int = 0  # lines above the header

    def records(self, strict: bool = True, empty: bool = False) -> Iterator[Record]:
        """Yields each record that is not blank.

        With `empty`, also those of one empty field, which is how one column has a gap.
        """
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
        with text.opened(self.file, self.encoding) as lines:
            reader = csv.reader(
                # Each of several files that were joined end to end may have brought its BOM.
                (line.lstrip("\ufeff") for line in islice(lines, self.skipped, None)),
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


def detect_dialect(file: StoredFile, stated: CSV, wanted: Collection[str]) -> Dialect | None:
    """Works out what the user has not `stated` of a file. It is None for a file with no rows.

    The header is the row that has most of the `wanted` names, or else the first full one.
    """
    dialect = Dialect(file, stated.encoding or text.find_file_encoding(file))
    samples = {
        each: list(islice(replace(dialect, separator=each).records(strict=False), _SAMPLED_LINES))
        for each in stated.sep or _SEPARATORS
    }
    folded = set(() if stated.names else map(fold, wanted))
    named = {  # for each row, how many of the wanted names it has
        separator: [len(folded.intersection(map(fold, cells))) for _, cells in sample]
        for separator, sample in samples.items()
        if sample
    }
    if len(named) < len(samples):
        return None
    most = max(map(max, named.values()))
    separator = _sniff(dialect, {s: samples[s] for s in named if max(named[s]) == most})
    sample = samples[separator]
    line, _ = sample[named[separator].index(most)] if most or stated.names else _first_full(sample)
    dialect = replace(dialect, separator=separator, skipped=line - 1)
    return replace(dialect, quoted=not _quotes_are_text(dialect))


def fold(name: str) -> str:
    """A key that is equal for names that differ only in case, spaces, and marks for spaces."""
    return re.sub(r"[\s_.\ufeff-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _sniff(dialect: Dialect, samples: dict[str, list[Record]]) -> str:
    """The separator that Python's sniffer chooses, among those that make the most rows alike.

    Left to itself, it would be misled by a title, or by a column of lists such as "a|b|c".
    """
    alike = {}
    for separator, sample in samples.items():
        width = _usual_width(sample)  # R's header is one short
        alike[separator] = sum(max(2, width - 1) <= len(cells) <= width for _, cells in sample)
    sniffer = csv.Sniffer()
    sniffer.preferred = [each for each in alike if alike[each] == max(alike.values())]
    if not any(alike.values()):  # a lone column
        return sniffer.preferred[-1]
    with text.opened(dialect.file, dialect.encoding) as lines, suppress(csv.Error):
        return sniffer.sniff(lines.read(_SNIFFED_LETTERS), "".join(sniffer.preferred)).delimiter
    return sniffer.preferred[0]


def _usual_width(sample: list[Record]) -> int:
    return max(statistics.multimode(len(cells) for _, cells in sample))


def _first_full(sample: list[Record]) -> Record:
    """The first row that is no title. pandas leaves its index unnamed, even beside one column."""
    width = _usual_width(sample)
    for line, cells in sample:
        if 2 * sum(map(bool, cells)) > width or (width == len(cells) == 2 and not cells[0]):
            return line, cells
    return sample[0]


def _quotes_are_text(dialect: Dialect) -> bool:
    """Whether the file's quotes are ordinary characters. No sample can tell.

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
