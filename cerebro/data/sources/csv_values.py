"""What the text in a CSV file's columns stands for."""

import re
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

Form = Literal["integer", "point", "comma", "boolean"]

_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "NaN", "nan", "\\N"]
_NULLS_AMONG_NUMBERS = r"(?i)^(na|n/a|nan|null|none|\?|-+|\.|\x{2013}|\x{2014}|#[A-Z/0]+[!?])$"
_GROUPS = r" '\x{a0}\x{202f}\x{2019}"  # marks between thousands, beside a point or a comma


def _number(point: str, other: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{other}{_GROUPS}]\d{{3}})+)"
    return rf"(?i)^[-+\x{{2212}}]?(({whole}([{point}]\d*)?|[{point}]\d+)(e[-+]?\d+)?|inf(inity)?)$"


_PATTERNS: dict[Form, str] = {
    "integer": r"^[-+\x{2212}]?\d{1,19}$",
    "point": _number(".", ","),
    "comma": _number(",", "."),
    "boolean": "(?i)^(true|false)$",
}
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+([., ]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?")


@dataclass
class Forms:
    """The forms that every cell of a column has so far, and a cell that two would read apart."""

    possible: list[Form] = field(default_factory=lambda: list(_PATTERNS))
    marked: str | None = None
    seen: bool = False
    coded: bool = False  # some cell has leading zeros or too many digits for a number, as ids do

    def narrow(self, cells: pa.Array) -> None:
        values = _without(cells, _NULLS_AMONG_NUMBERS).drop_null() if self.possible else []
        if len(values):
            self.seen = True
            self.coded = self.coded or pc.any(_like(values, r"^(0\d+|\d{19,})$")).as_py()
            self.possible = [form for form in self.possible if _have_form(values, form)]
            if self.possible and self.marked is None:
                marked = pc.filter(values, _like(values, "[.,]"))
                self.marked = marked[0].as_py() if len(marked) else None

    @property
    def vote(self) -> Form | None:
        """The decimal mark that this column proves the file to use."""
        return self.possible[0] if self.possible in (["point"], ["comma"]) else None

    @property
    def is_ambiguous(self) -> bool:
        """Whether a mark could stand before decimals or between thousands, as in 1,234."""
        return self.possible == ["point", "comma"] and self.marked is not None


def is_number(cell: str) -> bool:
    """A quick test of one cell, for telling headers and totals from data."""
    return bool(_PLAIN_NUMBER.fullmatch(cell))


def cleaned(cells: list[str]) -> pa.Array:
    """The cells without spaces around them, and null where they say that they are missing."""
    text = pc.utf8_trim_whitespace(pa.array(cells, pa.string()))
    return pc.if_else(pc.is_in(text, pa.array(_NULLS)), None, text)


def converted(cells: pa.Array, form: Form | None) -> pa.Array:
    if form is None:
        return cells
    cells = _without(cells, _NULLS_AMONG_NUMBERS)
    if form == "boolean":
        return pc.equal(pc.utf8_lower(cells), "true")
    grouping = "." if form == "comma" else ","
    cells = pc.replace_substring_regex(cells, rf"^\+|[{grouping}{_GROUPS}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")
    return cells.cast(pa.int64() if form == "integer" else pa.float64())


def _have_form(cells: pa.Array, form: Form) -> bool:
    if not pc.all(_like(cells, _PATTERNS[form])).as_py():
        return False
    if form == "integer" and pc.max(pc.binary_length(cells)).as_py() > 18:
        try:
            converted(cells, form)
        except pa.ArrowInvalid:  # beyond int64
            return False
    return True


def _like(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern)


def _without(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(_like(cells, pattern), None, cells)
