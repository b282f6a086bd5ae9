"""CSV files as typed tables. What could be read in two ways is refused, not guessed."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice

import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.loading import hive
from cerebro.data.prepare.spill import Spill
from cerebro.data.sources import csv_values
from cerebro.data.sources.csv_dialect import Dialect, sniff
from cerebro.data.sources.csv_header import aliases_among, names_of
from cerebro.data.sources.csv_values import Form, Forms, is_number
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import chosen_columns
from cerebro.errors import DataError
from cerebro.storage.open_store import OpenStore

_CELLS_AT_ONCE = 1 << 18
_TOTAL = re.compile(r"(grand |sub ?)?(totals?|sum|average|mean):?", re.IGNORECASE)

Record = tuple[int, list[str]]


class CSVRows:
    """The `Rows` of CSV files.

    The files are parsed once, into a scratch file, since any row may decide a column's type.
    """

    def __init__(
        self,
        store: OpenStore,
        folder: str,
        files: list[str],
        request: ColumnRequest,
        text: Collection[str],
    ) -> None:
        self._request = request
        self._spill = Spill(store.scratch_file())
        self._forms: dict[str, Forms] = {}
        self._commas_separate = True
        try:
            for file in files:
                dialect = sniff(store.open(f"{folder}/{file}"), request.required + request.optional)
                self._parse(dialect, hive.keys_in(file))
            self._chosen = {n: None if n in text else self._form(n) for n in self._forms}
        except BaseException:
            self.close()
            raise

    def tables(self) -> Iterator[pa.Table]:
        for table in self._spill.tables(0):
            forms = self._chosen.items()
            yield pa.table({name: csv_values.converted(table[name], form) for name, form in forms})

    def close(self) -> None:
        self._spill.close()

    def _parse(self, dialect: Dialect, keys: dict[str, str | None]) -> None:
        records, path = dialect.records(empty=True), dialect.file.path
        _, header = next(records)
        records = (record for record in records if len(header) == 1 or record[1] != [""])
        sample = list(islice(records, 1000))
        names = names_of(header, [cells for _, cells in sample], self._request, dialect)
        rows = _checked(chain(sample, records), header, len(names), dialect)
        keys = {key: value for key, value in keys.items() if key not in names}
        names += keys
        aliases = aliases_among(names, self._request.optional)
        chosen = chosen_columns([*names, *aliases], self._request)
        if self._forms:
            if not all(map(self._request.spares, odd := set(chosen) ^ set(self._forms))):
                raise DataError(
                    f"{path} has the columns {listed(chosen)}, unlike the files before it."
                )
            chosen = [name for name in chosen if name not in odd]
            self._forms = {name: forms for name, forms in self._forms.items() if name not in odd}
        self._commas_separate &= dialect.separator == "," and len(header) > 1
        forms = {name: self._forms.setdefault(name, Forms()) for name in chosen}
        first = True
        while (chunk := list(islice(rows, max(1, _CELLS_AT_ONCE // len(names))))) or first:
            cells = dict(zip(names, zip(*chunk, strict=True), strict=False))
            cells |= {key: (value or "",) * len(chunk) for key, value in keys.items()}
            cells |= {alias: cells.get(name, ()) for alias, name in aliases.items()}
            columns = {name: csv_values.cleaned(list(cells.get(name, ()))) for name in chosen}
            for name, column in columns.items():
                forms[name].narrow(column)
            self._spill.add(0, pa.table(columns))
            first = False

    def _form(self, name: str) -> Form | None:
        """How to read a column, going by the other columns if it is ambiguous; None for text."""
        forms = self._forms[name]
        if forms.coded and not self._request.requires(name):
            return None
        if not forms.is_ambiguous:
            return forms.possible[0] if forms.possible and forms.seen else None
        votes = {vote for other in self._forms.values() if (vote := other.vote)}
        if not votes and "." in (forms.marked or "") and self._commas_separate:
            return "point"
        if len(votes) == 1:
            return votes.pop()
        if not self._request.requires(name):
            return None
        raise DataError(
            f'Column "{name}" has numbers such as {forms.marked}, and nothing shows whether that '
            "mark stands before decimals or between thousands. Save the file without thousands "
            "separators, with commas between its fields and points before its decimals."
        )


def _checked(
    records: Iterator[Record], header: list[str], width: int, dialect: Dialect
) -> Iterator[list[str]]:
    """The records' cells. It refuses a line of the wrong width, and a row of totals."""
    path, above = dialect.file.path, header
    for line, cells in records:
        if cells == header:  # files that were joined end to end
            continue
        if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
            raise DataError(
                f"Line {line} of {path} has {len(cells)} field(s), but the table has {width} "
                f"columns: {dialect.separator.join(cells)[:80]!r}. Remove it if it is a note; "
                f"otherwise complete it, and quote values that hold {dialect.separator!r}."
            )
        if _sums_up(cells[:width], above):
            raise DataError(f"Line {line} of {path} is a row of totals, not of data. Remove it.")
        above = cells
        yield cells[:width]


def _sums_up(cells: list[str], above: list[str]) -> bool:
    """Whether this is a row of totals.

    An "average" may be a rating, so it counts only where it stands in a number's place.
    """
    if len(cells) < 2 or not (word := _TOTAL.fullmatch(cells[0].strip() or cells[1].strip())):
        return False
    others = [cell.strip() for cell in cells if cell.strip() not in ("", word[0])]
    out_of_place = is_number(above[0].strip())
    return ("total" in word[0].lower() or out_of_place) and all(map(is_number, others))
