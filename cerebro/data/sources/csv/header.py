"""The names of a CSV file's columns, from its header and the rows just below it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from itertools import islice

from cerebro.data.sources.csv.dialect import Dialect, fold
from cerebro.data.sources.csv.values import is_number
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.sources.tables import no_such_column
from cerebro.errors import DataError

_HEADERLESS = "Add a line that names its columns, or pass CSV(path, names=[...])."


def name_columns(
    header: list[str], sample: list[list[str]], request: ColumnRequest, dialect: Dialect
) -> list[str]:
    """The columns' names. It refuses a file whose first row seems to be values."""
    required = request.required
    sample = [cells for cells in sample if cells != header]  # files that were joined end to end
    header = _with_row_names(_without_empty_end(header, sample), sample, dialect)
    typed = [name.strip() for name in header]
    names = _respelt([name or f"column_{n + 1}" for n, name in enumerate(typed)], required)
    if {*required, *request.optional}.intersection(names) or aliases_among(names, request.optional):
        return names
    path = dialect.file.path
    if is_number(typed[0]) and all(is_number(name) for name in typed if name):
        raise DataError(f"{path} starts with numbers, not names. {_HEADERLESS}")
    if value := _value_among(typed, sample):
        raise DataError(
            f'{path} seems to have no header: "{value}" is in its first row, and again lower in '
            f"that column. {_HEADERLESS}"
        )
    if required:
        lacking = no_such_column(next(iter(required)), names)
        raise DataError(
            f"{lacking} If those are values, {path} needs a header above them. {_HEADERLESS}"
        )
    return names


def aliases_among(names: list[str], optional: Collection[str]) -> dict[str, str]:
    """The header's name for each `optional` one that it spells otherwise, as "Label" for "label".

    Both are kept, since a trial may ask for either.
    """
    respelt = zip(_respelt(names, optional) if optional else names, names, strict=True)
    return {alias: name for alias, name in respelt if alias != name}


def _without_empty_end(header: list[str], sample: list[list[str]]) -> list[str]:
    """The header, less the unnamed and empty columns at its end.

    Spreadsheets end each line with a separator for every column that was once in use.
    """
    ends = (n for cells in (header, *sample) for n, cell in enumerate(cells, 1) if cell.strip())
    return header[: max(ends, default=1)]


def _with_row_names(header: list[str], sample: list[list[str]], dialect: Dialect) -> list[str]:
    """The header, with a blank for a first column of row names, which R leaves out of it."""
    longer = [cells for cells in sample if len(cells) == len(header) + 1]
    if not sample or len(longer) < len(sample) or not any(cells[-1].strip() for cells in longer):
        return header
    if not _are_row_names([cells[0] for cells in longer], len(header), dialect):
        raise DataError(
            f"The header of {dialect.file.path} has {len(header)} names, but its rows have "
            f"{len(header) + 1} fields, and the first does not look like a row's name. Name every "
            "column, and quote values that hold the separator."
        )
    return ["", *header]


def _are_row_names(firsts: list[str], names: int, dialect: Dialect) -> bool:
    """Whether the rows' first fields are their names.

    Unquoted numbers before a comma may just as well be the whole parts of decimals.
    """
    if len(set(firsts)) < len(firsts):
        return False
    if dialect.separator != "," or not all(map(str.isdigit, firsts)):
        return True
    _, as_typed = next(islice(replace(dialect, quoted=False).records(), 1, None))
    numbers = list(map(int, firsts))
    counting = names > 1 and numbers == list(range(max(numbers[0], 1), numbers[-1] + 1))
    return counting or as_typed[0].startswith('"')


def _respelt(names: list[str], required: Collection[str]) -> list[str]:
    """The names, each replaced by a required one that differs from it only in case and spacing."""
    present, asked, near = set(names), set(required), defaultdict(list)
    for place, name in enumerate(names):
        if name not in asked:
            near[fold(name)].append(place)
    names = list(names)
    for name in required:
        if name not in present and len(places := near[fold(name)]) == 1:
            names[places.pop()] = name
    return names


def _value_among(header: list[str], sample: list[list[str]]) -> str | None:
    """A word that recurs in its own column, unless a word above numbers shows a real header."""
    columns = [
        (name, {cell.strip() for cell in column} - {""})
        for name, column in zip(header, zip(*sample, strict=False), strict=False)
        if name and not is_number(name)
    ]
    if any(values and all(map(is_number, values)) for _, values in columns):
        return None
    return next((name for name, values in columns if name in values), None)
