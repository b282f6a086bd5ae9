"""Choosing how to read each column of a CSV file: as numbers of some form, as flags, or as text."""

import warnings
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from cerebro.data.sources.csv import values
from cerebro.data.sources.csv.values import Form
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.tensors.decoding import plain
from cerebro.errors import DataError

_DECIMAL_MARKS: dict[Form, str] = {"point": ".", "comma": ","}
_NEARLY_ALL = 0.9
_ID = r"^(0\d+|\d{19,}|\+\d{8,}|\d{1,3}(\.\d{1,3}){3})$"
_CODES = (r"^(\(\d+\)|\d+-)$", r"^\d[-+]?$")  # "(1)" with no plain number, and grades like "2-"


@dataclass
class _Evidence:
    """What one column's cells have shown so far.

    Attributes:
        possible: The forms that all of them have.
        is_given: Whether there has been one.
        marked: One with a point in it, and one with a comma.
        coded: Whether one has leading zeros, or is written as a long id, a phone number or an
            IP address is.
        has_both_marks: Whether one is like 1.234,5, which shows what each mark is for.
        codes: The `_CODES` that all of them fit.
        has_late_sign: Whether one is like "(1)" or "2-".
        numbers: How many are numbers. It and `others` count only in a column that is required.
    """

    possible: list[Form]
    is_given: bool = False
    marked: dict[str, str] = field(default_factory=dict)
    coded: bool = False
    has_both_marks: bool = False
    codes: tuple[str, ...] = _CODES
    has_late_sign: bool = False
    numbers: int = 0
    others: int = 0
    examples: list[str] = field(default_factory=list)

    def narrow(self, cells: pa.Array) -> None:
        self.possible = [form for form in self.possible if values.have_form(cells, form)]
        if not self.possible:
            return
        self.is_given = True
        self.coded = self.coded or bool(_first(cells, _ID))
        if codes := tuple(code for code in self.codes if pc.all(values.like(cells, code)).as_py()):
            self.has_late_sign = self.has_late_sign or bool(_first(cells, r"[-)]$"))
        self.codes = codes
        if "integer" not in self.possible:
            for mark in ".,":
                if mark not in self.marked and (cell := _first(cells, f"[{mark}]")):
                    self.marked[mark] = cell
        if len(self.marked) == 2:
            self.has_both_marks = self.has_both_marks or bool(_first(cells, "[.,].*[.,]"))

    def count(self, cells: pa.Array, forms: list[Form]) -> None:
        others = cells[:0] if self.possible else cells
        for form in forms:
            others = others.filter(pc.invert(values.in_form(others, form)))
        self.numbers += len(cells) - len(others)
        self.others += len(others)
        self.examples = self.examples or others[:1].to_pylist()


class ColumnForms:
    """The form of each column of one table, found from all of its cells."""

    def __init__(
        self, names: list[str], request: ColumnRequest, decimal: str | None, commas_separate: bool
    ) -> None:
        """`decimal` is the mark before decimals, if the user has stated it."""
        self._request = request
        self._commas_separate = commas_separate
        self._marks = [form for form, mark in _DECIMAL_MARKS.items() if decimal in (None, mark)]
        self._columns = {name: _Evidence(["integer", *self._marks, "boolean"]) for name in names}

    def narrow(self, table: pa.Table) -> None:
        """Takes in the next rows, as text."""
        for name, column in self._columns.items():
            is_required = self._request.requires(name)
            if (column.possible or is_required) and len(cells := values.given(plain(table[name]))):
                column.narrow(cells)
                if is_required:
                    column.count(cells, self._marks)

    def choose(self, name: str) -> Form | None:
        """How to read a column; None for text."""
        column = self._columns[name]
        if column.others and column.numbers >= _NEARLY_ALL * (column.numbers + column.others):
            warnings.warn(
                f'Column "{name}" is read as text, though nearly all of it is numbers: it holds '
                f"{column.examples[0][:40]!r}. Mend such cells, or leave them empty.",
                stacklevel=1,
            )
        is_code = column.codes and column.has_late_sign
        is_id = column.coded and not self._request.requires(name)
        if not (column.possible and column.is_given) or is_code or is_id:
            return None
        if column.possible == ["point", "comma"] and column.marked:
            return self._settle(name, next(iter(column.marked.values())))
        form = column.possible[0]
        if len(column.marked) == len(self._marks) == 2 and not column.has_both_marks:
            shown, doubtful = (column.marked[mark] for mark in (".," if form == "point" else ",."))
            self._warn_of_choice(name, doubtful, form, f"its {shown}")
        return form

    def _settle(self, name: str, marked: str) -> Form | None:
        """The form of a column whose numbers are all like 1.234 or 1,234.

        Where commas separate the fields, a point is a decimal point. Otherwise only the other
        columns can tell, and the user hears of it. If the two disagree, it is refused.
        """
        by_separator, shown = self._commas_separate and "." in marked, self._shown
        if by_separator and "comma" not in shown:
            return "point"
        if len(shown) == 1 and not by_separator:
            ((form, witness),) = shown.items()
            self._warn_of_choice(name, marked, form, f'column "{witness}"')
            return form
        remedy = 'Say which: pass CSV(path, decimal=".") or CSV(path, decimal=",").'
        if self._request.requires(name):
            raise DataError(f"{_doubt(name, marked)} {remedy}")
        if not self._request.spares(name):
            warnings.warn(f"{_doubt(name, marked)} It is read as text. {remedy}", stacklevel=1)
        return None

    def _warn_of_choice(self, name: str, marked: str, form: Form, witness: str) -> None:
        if not self._request.spares(name):
            number = values.convert(pa.array([marked]), form)[0].as_py()
            warnings.warn(
                f"{_doubt(name, marked)} Going by {witness}, that one is read as {number:g}. To be "
                f'sure, pass CSV(path, decimal="{_DECIMAL_MARKS[form]}").',
                stacklevel=1,
            )

    @cached_property
    def _shown(self) -> dict[Form, str]:
        """The decimal marks that some column cannot be read without, each with such a column."""
        columns = self._columns.items()
        return {c.possible[0]: name for name, c in columns if c.possible in (["point"], ["comma"])}


def _first(cells: pa.Array, pattern: str) -> str | None:
    found = cells.filter(values.like(cells, pattern))
    return str(found[0]) if len(found) else None


def _doubt(name: str, marked: str) -> str:
    return (
        f'Column "{name}" has numbers such as {marked}, whose mark may stand before decimals or '
        "between thousands."
    )
