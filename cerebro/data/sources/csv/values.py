"""What the text in a CSV file's columns stands for."""

import re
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
_PLAIN_NUMBER = re.compile(r"[-+(]?(\d+([., ]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?\)?")


def is_number(cell: str) -> bool:
    """A quick test of one cell, for telling headers and totals from data."""
    return bool(_PLAIN_NUMBER.fullmatch(cell))


def clean(cells: list[str]) -> pa.Array:
    """The cells without spaces around them, and null where they say that they are missing."""
    text = pc.utf8_trim_whitespace(pa.array(cells, pa.string()))
    return pc.if_else(pc.is_in(text, pa.array(_NULLS)), None, text)


def convert(cells: pa.Array, form: Form | None) -> pa.Array:
    if form is None:
        return cells
    cells = _signed(_without(cells, _NULLS_AMONG_NUMBERS))
    if form == "boolean":
        return pc.equal(pc.utf8_lower(cells), "true")
    grouping = "." if form == "comma" else ","
    cells = pc.replace_substring_regex(cells, rf"^\+|[{grouping}{_GROUPS}]", "")
    cells = pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-")
    return cells.cast(pa.int64() if form == "integer" else pa.float64())


def given(cells: pa.Array) -> pa.Array:
    """The cells that would not be missing in a column of numbers."""
    return _without(cells, _NULLS_AMONG_NUMBERS).drop_null()


def in_form(cells: pa.Array, form: Form) -> pa.Array:
    """Marks the cells that are written in this form."""
    return like(_signed(cells), _PATTERNS[form])


def have_form(cells: pa.Array, form: Form) -> bool:
    if not pc.all(in_form(cells, form)).as_py():
        return False
    if form == "integer" and pc.max(pc.binary_length(cells)).as_py() > 18:
        try:
            convert(cells, form)
        except pa.ArrowInvalid:  # beyond int64
            return False
    return True


def like(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern)


def _signed(cells: pa.Array) -> pa.Array:
    """The cells, with the accountants' negatives, (4.5) and 4.5-, written as -4.5."""
    if not pc.any(pc.or_(pc.ends_with(cells, ")"), pc.ends_with(cells, "-"))).as_py():
        return cells
    return pc.replace_substring_regex(cells, r"^\( ?(.*?) ?\)$|^(.*?) ?-$", r"-\1\2")


def _without(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(like(cells, pattern), None, cells)
