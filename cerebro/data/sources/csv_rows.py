"""CSV files as typed tables. What could be read in two ways is refused, not guessed."""

import re
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import chain, islice

import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.loading import hive
from cerebro.data.loading.stacking import joined, rows_of, stacked, stacks
from cerebro.data.prepare.spill import Spill
from cerebro.data.sources import csv_values
from cerebro.data.sources.csv_dialect import Dialect, sniff
from cerebro.data.sources.csv_header import aliases_among, names_of
from cerebro.data.sources.csv_values import Form, Forms, is_number
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import chosen_columns
from cerebro.data.tensors.decoding import plain
from cerebro.errors import DataError
from cerebro.storage.open_store import OpenStore

_CELLS_AT_ONCE = 1 << 18
_TOTAL = re.compile(r"(grand |sub ?)?(totals?|sum|average|mean):?", re.IGNORECASE)

Record = tuple[int, list[str]]


class CSVRows:
    """The `Rows` of CSV files.

    The files are parsed once, into a scratch file, since any row may decide a column's type. Then
    they are converted once, into another.

    Attributes:
        dropped_bytes: The size of the validity bitmaps of converted columns that have no null,
            which a scratch file drops. They count towards the table's size, since that decides
            the prepared files' row groups, and those must be the same in every release.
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
        self.dropped_bytes = 0
        try:
            with closing(Spill(store.scratch_file())) as texts:
                for file in files:
                    wanted = request.required + request.optional
                    dialect = sniff(store.open(f"{folder}/{file}"), wanted)
                    for block in self._parsed(dialect, hive.keys_in(file)):
                        texts.add(0, block)
                self._convert(texts, set(text))
        except BaseException:
            self.close()
            raise

    def tables(self) -> Iterator[pa.Table]:
        return self._spill.tables(0)

    def close(self) -> None:
        self._spill.close()

    def _convert(self, texts: Spill, stay_text: set[str]) -> None:
        """Finds each column's form, and keeps the blocks in their types."""
        for table in stacked(texts.tables(0)):
            for name, forms in self._forms.items():
                forms.narrow(plain(table[name]))
        votes = {forms.vote for forms in self._forms.values() if forms.vote}
        chosen = {n: None if n in stay_text else self._form(n, votes) for n in self._forms}
        for stack in stacks(texts.tables(0)):
            table = joined(stack)
            typed = pa.table({n: csv_values.converted(plain(table[n]), chosen[n]) for n in chosen})
            for rows in rows_of(stack):  # the table's digest depends on where it is cut
                self._spill.add(0, block := typed[rows])
                full = sum(not block[name].null_count for name, form in chosen.items() if form)
                self.dropped_bytes += full * -(-len(block) // 8)

    def _parsed(self, dialect: Dialect, keys: dict[str, str | None]) -> Iterator[pa.Table]:
        """One file's rows as blocks of text: at least one, though it may be empty."""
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
        self._forms = self._forms or {name: Forms() for name in chosen}
        first = True
        while (chunk := list(islice(rows, max(1, _CELLS_AT_ONCE // len(names))))) or first:
            cells = dict(zip(names, zip(*chunk, strict=True), strict=False))
            cells |= {key: (value or "",) * len(chunk) for key, value in keys.items()}
            cells |= {alias: cells.get(name, ()) for alias, name in aliases.items()}
            flat = csv_values.cleaned(list(chain.from_iterable(cells.get(n, ()) for n in chosen)))
            height = len(chunk)
            yield pa.table({name: flat.slice(n * height, height) for n, name in enumerate(chosen)})
            first = False

    def _form(self, name: str, votes: set[Form]) -> Form | None:
        """How to read a column, by the others' `votes` if it is ambiguous; None for text."""
        forms = self._forms[name]
        if forms.coded and not self._request.requires(name):
            return None
        if not forms.is_ambiguous:
            return forms.possible[0] if forms.possible and forms.seen else None
        if not votes and "." in (forms.marked or "") and self._commas_separate:
            return "point"
        if len(votes) == 1:
            return next(iter(votes))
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
