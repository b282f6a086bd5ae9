"""CSV files as typed tables. What could be read in two ways is refused, not guessed."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from cerebro.checks import listed
from cerebro.data.loading import hive
from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.prepare.spill import Spill
from cerebro.data.sources.csv import columns, totals
from cerebro.data.sources.csv.dialect import NULLS
from cerebro.data.sources.csv.header import Header, find_header, respell
from cerebro.data.sources.files import TableFiles
from cerebro.data.sources.formats import CSV
from cerebro.data.sources.source import AS_WRITTEN, ColumnRequest
from cerebro.data.sources.tables import blocks, choose_columns, require_columns
from cerebro.data.tensors.decoding import plain
from cerebro.errors import DataError

_COLUMNS_TO_A_BLOCK, _MOST_BLOCKS = 256, 8  # each column of each chunk has a fixed cost


class CSVRows:
    """The `Rows` of CSV files, which are converted into a scratch file.

    They are read again if a late row changes a column's type. A model took `times` as such.
    """

    def __init__(
        self, files: TableFiles, stated: CSV, request: ColumnRequest, times: Collection[str]
    ) -> None:
        self._stated, self._request, self._times = stated, request, times
        opened = {name: files.store.open(f"{files.folder}/{name}") for name in files.names}
        found = {name: find_header(file, stated, request) for name, file in opened.items()}
        self._headers = {name: header for name, header in found.items() if header}
        if not self._headers:
            raise DataError(f"{files.path} has no rows, so the table is empty.")
        separators = {header.dialect.separator for header in self._headers.values()}
        self._marks_may_differ = len(separators) > 1 and not stated.decimal
        self._keys = files.find_key_types(request)
        self._places = {name: self._place_columns(each) for name, each in self._headers.items()}
        self._names = self._find_common_columns()
        self._readers = {name: self._make_reader(name) for name in self._names}
        self._types = dict.fromkeys(self._names, pa.string())
        while True:
            self._spill = Spill(files.store.scratch_file())
            try:
                if self._read():
                    return
            except BaseException:
                self.close()
                raise
            self.close()

    def tables(self) -> Iterator[pa.Table]:
        for number in range(len(self._headers)):
            yield from self._list_tables(number)
        if not self._spill.numbers:
            yield pa.schema(self._types).empty_table()

    def close(self) -> None:
        self._spill.close()

    def _list_tables(self, number: int) -> Iterator[pa.Table]:
        schema = pa.schema(self._types)
        for table in self._spill.tables(number):
            yield table if table.schema == schema else table.cast(schema, safe=False)

    def _place_columns(self, header: Header) -> dict[str, int | None]:
        """Gives the place in a row of each column to take. A folder's key has none."""
        request, names = self._request, header.names
        if request.carries:
            require_columns([name for name in request.required if name in names], names)
            names = _number_repeats(names)
        aliases = [
            (alias, place)
            for place, alias in enumerate(respell(names, request.optional))
            if alias != names[place]  # both "Label" and "label" stay, since a trial may name either
        ]
        keys = [(key, None) for key in self._keys if key not in names]
        pairs = [*((name, place) for place, name in enumerate(names)), *keys, *aliases]
        places = dict(pairs)
        chosen = {name: places[name] for name in choose_columns([n for n, _ in pairs], request)}
        if request.carries == "text":
            chosen |= {name + AS_WRITTEN: chosen[name] for name in request.required}
        return chosen

    def _find_common_columns(self) -> list[str]:
        names = list(next(iter(self._places.values())))
        for file, places in self._places.items():
            if not all(map(self._request.spares, places.keys() ^ set(names))):
                raise DataError(
                    f"{self._headers[file].dialect.file.path} has the columns {listed(places)}, "
                    "unlike the files before it."
                )
            names = [name for name in names if name in places]
        return names

    def _is_carried(self, name: str) -> bool:
        return self._request.carries is not None and not self._request.requires(name)

    def _make_reader(self, name: str) -> columns.ColumnReader:
        if self._is_carried(name):
            stages = columns.list_exact_stages(self._request.carries == "text")
        elif name in self._request.texts or name in self._times:
            stages = columns.list_text_stages(self._stated, name in self._times)
        else:
            stages = columns.list_stages(self._stated, self._request.requires(name))
        return columns.ColumnReader(stages)

    def _read(self) -> bool:
        """Reads all files into the scratch file. Returns whether every column kept one form."""
        found = [self._read_file(number, file) for number, file in enumerate(self._headers)]
        for name, reader in self._readers.items():
            if not reader.has_values or self._is_in_doubt(name, reader):
                reader.fall_back_to_text()
        if any(reader.is_stale for reader in self._readers.values()):
            for reader in self._readers.values():
                reader.start_over()
            return False
        for number, header in enumerate(() if self._request.carries else self._headers.values()):
            totals.refuse_totals(
                header.dialect.file.path, *found[number], self._list_tables(number)
            )
        return True

    def _read_file(self, number: int, file: str) -> tuple[dict[int, str], int]:
        """Returns the file's rows that are named as totals, and how many rows it has."""
        header, places, keys = self._headers[file], self._places[file], hive.keys_in(file)
        named, rows = dict[int, str](), 0
        size = BLOCK_BYTES * max(1, min(len(header.names) // _COLUMNS_TO_A_BLOCK, _MOST_BLOCKS))
        for line, chunk in header.dialect.read_chunks(size):
            read, carried = self._parse(header, places, line, chunk)
            named |= {rows + row: word for row, word in totals.find_named_rows(read).items()}
            converted = {}
            for name in self._names:
                if places[name] is None:
                    key = name.removesuffix(AS_WRITTEN)
                    values = pa.repeat(hive.read_key(keys.get(key), self._keys[key]), len(read))
                else:
                    cells = (carried if self._is_carried(name) else read)[str(places[name])]
                    values = self._readers[name].convert(plain(cells))
                    if self._marks_may_differ and values.type == pa.float64():
                        self._refuse_doubtful_marks(name, cells)
                converted[name] = values
                self._types[name] = values.type if values.type != pa.null() else self._types[name]
            for block in blocks(pa.table(converted)) if len(read) else ():
                self._spill.add(number, block)
            rows += len(read)
        return named, rows

    def _parse(
        self, header: Header, places: dict[str, int | None], line: int, chunk: str
    ) -> tuple[pa.Table, pa.Table]:
        """Parses the columns to convert, after the first two, and those to carry as they are."""
        dialect, width = header.dialect, len(header.names)
        own = {name: place for name, place in places.items() if place is not None}
        read = sorted(
            {0, min(1, width - 1), *(p for n, p in own.items() if not self._is_carried(n))}
        )
        carried = [place for name, place in own.items() if self._is_carried(name)]

        def parse(text: str) -> tuple[pa.Table, pa.Table]:
            table = dialect.parse(text, width, read, NULLS)
            return table, dialect.parse(text, width, carried, [""]) if carried else table

        if not dialect.looks_untidy(chunk, header.cells):
            with suppress(pa.ArrowInvalid):
                return parse(chunk)
        return parse(dialect.tidy(line, chunk, header.cells, width, bool(self._request.carries)))

    def _is_in_doubt(self, name: str, reader: columns.ColumnReader) -> bool:
        """Whether a column has two readings. That is an error, if it is one that was asked for."""
        if len(reader.forms) < 2 or reader.doubt is None:
            return False
        if "." not in reader.forms:
            doubt = f"dates such as {reader.doubt}, which may have the day or the month first"
            remedy = "dayfirst=True) or CSV(path, dayfirst=False"
        elif "." in reader.doubt and self._are_points_decimal():
            return False
        else:
            doubt = (
                f"numbers such as {reader.doubt}, whose mark may stand before decimals or between "
                "thousands"
            )
            remedy = 'decimal=".") or CSV(path, decimal=","'
        message = f'Column "{name}" has {doubt}. Say which: pass CSV(path, {remedy}).'
        if self._request.requires(name):
            raise DataError(message)
        if not self._request.spares(name):
            warnings.warn(f"{message} Until then it is text.", stacklevel=1)
        return True

    def _refuse_doubtful_marks(self, name: str, cells: pa.ChunkedArray) -> None:
        """Files with other separators come from other places, so one cannot settle another's."""
        doubtful = cells.filter(pc.match_substring_regex(cells, r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$"))
        if len(doubtful) and self._request.requires(name):
            raise DataError(
                f'Column "{name}" has numbers such as {doubtful[0]}, in files whose separators '
                "differ, so their decimal marks may too. Save all alike, or pass CSV(path, "
                'decimal=".") or CSV(path, decimal=",").'
            )

    def _are_points_decimal(self) -> bool:
        """They are where commas separate the fields, unless some column has decimal commas."""
        headers = self._headers.values()
        by_commas = all(each.dialect.separator == "," and len(each.names) > 1 for each in headers)
        return by_commas and not any([*each.forms] == [","] for each in self._readers.values())


def _number_repeats(names: list[str]) -> list[str]:
    """Tells equal names apart as pandas does: "note", "note.1"."""
    counts, taken, found = Counter[str](), set(names), []
    for name in names:
        while counts[name] and f"{name}.{counts[name]}" in taken:
            counts[name] += 1
        found.append(f"{name}.{counts[name]}" if counts[name] else name)
        counts[name] += 1
    return found
