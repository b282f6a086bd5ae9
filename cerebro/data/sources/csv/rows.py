"""CSV files as typed tables. What could be read in two ways is refused, not guessed."""

from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import chain, islice

import pyarrow as pa

from cerebro.checks import counted, listed
from cerebro.data.loading import hive
from cerebro.data.loading.stacking import join_stack, locate_blocks, stacked, stacks
from cerebro.data.prepare.spill import Spill
from cerebro.data.sources.csv import totals, values
from cerebro.data.sources.csv.dialect import Dialect, Record, detect_dialect, fold
from cerebro.data.sources.csv.forms import ColumnForms
from cerebro.data.sources.csv.header import aliases_among, name_columns
from cerebro.data.sources.files import TableFiles
from cerebro.data.sources.formats import CSV
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import choose_columns
from cerebro.data.tensors.decoding import plain
from cerebro.errors import DataError

_CELLS_AT_ONCE = 1 << 18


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
        self, files: TableFiles, stated: CSV, request: ColumnRequest, text: Collection[str]
    ) -> None:
        store, wanted = files.store, request.required + request.optional
        self._stated = stated
        self._request = request
        self._spill = Spill(store.scratch_file())
        self._names: list[str] = []
        self._rows = 0
        self._suspects: list[totals.Suspect] = []
        self._commas_separate = True
        self.dropped_bytes = 0
        try:
            with closing(Spill(store.scratch_file())) as texts:
                for file in files.names:
                    dialect = detect_dialect(store.open(f"{files.folder}/{file}"), stated, wanted)
                    for block in self._parse(dialect, hive.keys_in(file)) if dialect else ():
                        texts.add(0, block)
                if not any(True for _ in texts.tables(0)):
                    raise DataError(f"{files.path} has no rows, so the table is empty.")
                self._convert(texts, set(text))
            if self._suspects:
                totals.refuse_totals(self._suspects, stacked(self.tables()))
        except BaseException:
            self.close()
            raise

    def tables(self) -> Iterator[pa.Table]:
        return self._spill.tables(0)

    def close(self) -> None:
        self._spill.close()

    def _convert(self, texts: Spill, stay_text: set[str]) -> None:
        """Finds each column's form, and keeps the blocks in their types."""
        decimal = self._stated.decimal
        forms = ColumnForms(self._names, self._request, decimal, self._commas_separate)
        for table in stacked(texts.tables(0)):
            forms.narrow(table)
        chosen = {name: None if name in stay_text else forms.choose(name) for name in self._names}
        for stack in stacks(texts.tables(0)):
            table = join_stack(stack)
            typed = pa.table({n: values.convert(plain(table[n]), chosen[n]) for n in chosen})
            for rows in locate_blocks(stack):  # the table's digest depends on where it is cut
                self._spill.add(0, block := typed[rows])
                full = sum(not block[name].null_count for name, form in chosen.items() if form)
                self.dropped_bytes += full * -(-len(block) // 8)

    def _parse(self, dialect: Dialect, keys: dict[str, str | None]) -> Iterator[pa.Table]:
        """One file's rows as blocks of text: at least one, though it may be empty."""
        header, names, records = self._headed(dialect)
        rows = self._check(records, header, len(names), dialect)
        keys = {key: value for key, value in keys.items() if key not in names}
        names = [*names, *keys]
        aliases = aliases_among(names, self._request.optional)
        chosen = self._in_all_files(choose_columns([*names, *aliases], self._request), dialect)
        self._commas_separate &= dialect.separator == "," and len(header) > 1
        first = True
        while (chunk := list(islice(rows, max(1, _CELLS_AT_ONCE // len(names))))) or first:
            cells = dict(zip(names, zip(*chunk, strict=True), strict=False))
            cells |= {key: (value or "",) * len(chunk) for key, value in keys.items()}
            cells |= {alias: cells.get(name, ()) for alias, name in aliases.items()}
            flat = values.clean(list(chain.from_iterable(cells.get(n, ()) for n in chosen)))
            height = len(chunk)
            yield pa.table({name: flat.slice(n * height, height) for n, name in enumerate(chosen)})
            first = False

    def _headed(self, dialect: Dialect) -> tuple[list[str], list[str], Iterator[Record]]:
        """A file's header as it is written, its columns' names, and the records below."""
        records, stated = dialect.records(empty=True), list(self._stated.names or ())
        line, header = next(records)
        records = (record for record in records if len(header) == 1 or record[1] != [""])
        if not stated:
            sample = list(islice(records, 1000))
            names = name_columns(header, [cells for _, cells in sample], self._request, dialect)
            return header, names, chain(sample, records)
        if list(map(fold, header)) == list(map(fold, stated)):
            return header, stated, records
        return stated, stated, chain([(line, header)], records)

    def _in_all_files(self, names: list[str], dialect: Dialect) -> list[str]:
        """The columns of a file that the files before it have too."""
        odd = set(names) ^ set(self._names or names)
        if not all(map(self._request.spares, odd)):
            raise DataError(
                f"{dialect.file.path} has the columns {listed(names)}, unlike the files before it."
            )
        self._names = [name for name in self._names or names if name not in odd]
        return [name for name in names if name not in odd]

    def _check(
        self, records: Iterator[Record], header: list[str], width: int, dialect: Dialect
    ) -> Iterator[list[str]]:
        """The records' cells. It refuses a line of the wrong width, and notes likely totals."""
        path, start, numbered = dialect.file.path, self._rows, True
        named: list[tuple[str, int]] = []  # the first and the last tell a subtotal and a total
        for line, cells in records:
            if cells == header:  # files that were joined end to end
                continue
            if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
                raise DataError(
                    f"Line {line} of {path} has {counted(len(cells), 'field')}, but the table has "
                    f"{counted(width, 'column')}: {dialect.separator.join(cells)[:80]!r}. Remove "
                    "it if it is a note; otherwise complete it, and quote values that hold "
                    f"{dialect.separator!r}. If that is not the separator, pass CSV(path, sep=...)."
                )
            if word := totals.word_in(cells[:width]):
                where = f"Line {line} of {path}"
                if numbered and self._rows > start + 1 and cells[0].strip():
                    raise totals.row_of_totals(where)  # since the word stands in a number's place
                if word not in ("average", "mean"):  # which may be ratings
                    named[1:] = [(where, self._rows)]
            numbered = numbered and values.is_number(cells[0].strip())
            self._rows += 1
            yield cells[:width]
        self._suspects += [totals.Suspect(*each, range(start, self._rows)) for each in named]
