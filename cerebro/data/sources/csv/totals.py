"""Refusing a spreadsheet's rows of totals and averages, which are no data."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.errors import DataError

_WORDS = (
    r"(?i)^\s*(grand |sub-? ?|sous-|gesamt|zwischen)?(totals?|totale|totaal|sum|summe|somme|suma|"
    r"soma|summa|gesamt|insgesamt|razem|toplam|ergebnis|average|avg|mean|median|mittelwert|"
    r"durchschnitt|moyenne|promedio|média|gemiddelde|итого|всего|среднее|合计|合計|总计|平均|합계)"
    r"( g[eé]n[eé]ral)?:?\s*$"
)
_MOST_NAMED = 1000  # more would be a category
_COLUMNS = 8
_ROUNDING = 0.005  # a spreadsheet saves the digits that it shows, and sums those that it hides


def find_named_rows(cells: pa.Table) -> dict[int, str]:
    """Finds the rows whose first cell that is not empty is a word such as "Total"."""
    if cells.num_columns < 2:
        return {}
    firsts = pc.coalesce(cells[0], cells[1])
    rows = pc.indices_nonzero(pc.match_substring_regex(firsts, _WORDS))[:_MOST_NAMED]
    return dict(zip(rows.to_pylist(), firsts.take(rows).to_pylist(), strict=True))


def refuse_totals(path: str, named: dict[int, str], rows: int, tables: Iterable[pa.Table]) -> None:
    """Refuses one file's last row if it alone has such a word, and any row that adds up others.

    A row with no such word counts only if it is the last, and is their sum exactly. A word is a
    category, such as the grade "Average", if most of its rows add up nothing.
    """
    last, words = rows - 1, Counter[str | None](named.values())
    if last > 1 and last in named and words[named[last]] == 1:
        raise _make_error(path, last, named)
    suspects = sorted({*named, last}) if len(named) < _MOST_NAMED else [last]
    own, sums, peaks = _measure(suspects, tables)
    adding_up = defaultdict(list)
    for number, row in enumerate(suspects):
        enough, tolerance = (2, _ROUNDING) if row in named else (8, 1e-9)
        total, peak = sums.sum(0), peaks[number]
        for part in (sums[number], total, total + own.sum(0) - own[number]):
            counted = (own[number] != 0) & (part != 0)
            is_sum = np.isclose(own[number], part, tolerance, 0) & (np.abs(part) > peak)
            if rows > enough and 2 * (is_sum & counted).sum() > counted.sum():
                adding_up[named.get(row)].append(row)
                break
    for word, found in adding_up.items():
        if 2 * len(found) >= words[word]:
            raise _make_error(path, found[0], named)


def _measure(suspects: list[int], tables: Iterable[pa.Table]) -> np.ndarray:
    """Gives each suspect's numbers, and the sums and peaks of the other rows that lead up to it."""
    found, first = np.zeros((3, len(suspects), _COLUMNS)), 0
    for table in tables:
        numeric = [n for n, kind in enumerate(table.schema.types) if kind in ("int64", "double")]
        rows = np.arange(first, first + len(table))
        places, is_suspect = np.searchsorted(suspects, rows), np.isin(rows, suspects)
        for number, column in enumerate(table.select(numeric[:_COLUMNS]).columns):
            values = np.nan_to_num(column.to_numpy().astype("float64"), posinf=0, neginf=0)
            found[0, places[is_suspect], number] = values[is_suspect]
            values[is_suspect] = 0
            found[1, :, number] += np.bincount(places, values, len(suspects))
            np.maximum.at(found[2, :, number], places, np.abs(values))
        first += len(table)
    return found


def _make_error(path: str, row: int, named: dict[int, str]) -> DataError:
    sign = f'starts with "{named[row].strip()}"' if row in named else "has the others' sums"
    return DataError(
        f"Row {row + 1:,} below the header of {path} {sign}, as a row of totals does. Remove it. "
        "If it is data, move it up, or pass a DataFrame."
    )
