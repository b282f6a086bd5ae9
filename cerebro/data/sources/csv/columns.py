"""Converting a CSV file's columns from text, in the first form that all cells of one have."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cerebro.data.sources.csv.dialect import NULLS
from cerebro.data.sources.formats import CSV
from cerebro.data.tensors import spellings

Form = Callable[[pa.Array], pa.Array]
"""Converts cells, or raises a `ValueError` if one is not written in this form."""

Stage = Callable[[pa.Array], dict[str, Form]]
"""Gives, for cells that no earlier stage took, the rival forms in which they may be written."""

_GAP = r"(?i)^(|na|n/a|<na>|nan|null|none|\\N|\?|-+|\.|\x{2013}|\x{2014}|#N/A|#[A-Z/0]+[!?])$"
_GROUPS = r" '\x{a0}\x{202f}\x{2019}"  # marks between thousands, beside a point or a comma
_DATE = re.compile(r"(?!\d{4}-\d\d-\d\d|(\d\.\d+|\d+\.\d)\.\d\d?$)\w{1,9}[-/., ]+\w{1,9}.*\d.{0,3}")
_TRIED_FIRST = 16


class ColumnReader:
    """Converts one column, a block at a time. A later block may rule out the form of earlier ones.

    Attributes:
        forms: Those that all cells so far have, by name. The first is the one in use.
        doubt: A cell on whose value they disagree.
        is_stale: Whether cells were converted in a form that has since been ruled out.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = list(stages)
        self.forms: dict[str, Form] = {}
        self.doubt: str | None = None
        self.is_stale = self.has_values = False
        self._used: str | None = None

    def convert(self, cells: pa.Array) -> pa.Array:
        if cells.null_count == len(cells):
            return pa.nulls(len(cells))
        while not (found := self._try_forms(cells)):
            self.forms, self.doubt = self._stages.pop(0)(cells), None
        (name, values), *rivals = found.items()
        self.forms = {each: self.forms[each] for each in found}
        self.is_stale |= self._used not in (None, name) and not (
            self._used == "int64" and name in (".", ",")  # which a cast mends
        )
        self._used, self.has_values = name, self.has_values or values.null_count < len(values)
        for _, other in () if self.doubt else rivals:
            if len(unlike := cells.filter(pc.not_equal(values, other))):
                self.doubt = unlike[0].as_py().strip()
        return values

    def fall_back_to_text(self) -> None:
        self.is_stale |= self._used is not None and len(self._stages) > 0
        self.forms, self._stages = self._stages[-1](pa.nulls(0)) if self._stages else self.forms, []

    def start_over(self) -> None:
        self.is_stale, self._used = False, None

    def _try_forms(self, cells: pa.Array) -> dict[str, pa.Array]:
        found = {}
        for name, form in self.forms.items():
            with suppress(ValueError):
                if name != self._used and len(cells) > _TRIED_FIRST:  # failing is slow in Arrow
                    form(cells[:_TRIED_FIRST])
                found[name] = form(cells)
        return found


def list_stages(stated: CSV, is_named: bool) -> list[Stage]:
    """Lists the stages of a column. Digits with leading zeros are codes, unless it `is_named`."""
    return [
        lambda _: {"int64": partial(_read_integers, "int64")},
        lambda _: {"uint64": partial(_read_integers, "uint64")},
        *[_offer_padded] * is_named,
        lambda _: {mark: partial(_read_decimals, mark) for mark in stated.decimal or ".,"},
        lambda _: {"bool": lambda cells: _require(_tidy(cells), "(?i)true|false").cast("bool")},
        *list_text_stages(stated, True),
    ]


def list_text_stages(stated: CSV, may_be_dates: bool) -> list[Stage]:
    return [*[partial(_offer_dates, stated.dayfirst)] * may_be_dates, lambda _: {"text": _trim}]


def list_exact_stages(as_text: bool) -> list[Stage]:
    """Lists the stages that keep each cell: a value must print as its cell is written."""
    typed: list[Stage] = [
        lambda _: {"integer": lambda cells: _require(cells, r"0|-?[1-9]\d*").cast("int64")},
        lambda _: {"float": _read_printed_floats},
        lambda _: {"bool": lambda cells: _require(cells, "True|False").cast("bool")},
    ]
    return [*([] if as_text else typed), lambda _: {"text": lambda cells: cells}]


def _read_integers(kind: str, cells: pa.Array) -> pa.Array:
    if not _any(pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1))):
        with suppress(pa.ArrowInvalid):
            return cells.cast(kind)
    return _require(_tidy(cells), r"-?(0|[1-9]\d*)").cast(kind)


def _offer_padded(cells: pa.Array) -> dict[str, Form]:
    """Integers that are all padded to one width, so that "01" and "001" cannot both be there."""
    cells = _tidy(cells)
    padded = cells.filter(pc.match_substring_regex(cells, r"^0\d{1,18}$"))
    if not len(padded):
        return {}
    pattern = rf"\d{{{len(padded[0].as_py())}}}|[1-9]\d{{{len(padded[0].as_py())},}}"
    return {"padded": lambda cells: _require(_tidy(cells), pattern).cast("int64")}


def _read_decimals(mark: str, cells: pa.Array) -> pa.Array:
    """Cells that are all digits must be integers, or floats would merge codes and long ids."""
    if all(_are_digits(each) for each in (cells[:_TRIED_FIRST], cells)):
        return _read_integers("int64", cells).cast("float64", safe=False)
    other = "," if mark == "." else "."
    with suppress(pa.ArrowInvalid):
        if mark == ".":
            return cells.cast("float64")
        if not _any(pc.match_substring(cells, ".")):
            return pc.replace_substring(cells, ",", ".").cast("float64")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{other}{_GROUPS}]\d{{3}})+)"
    number = rf"(?i)-?(({whole}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|inf(inity)?)"
    plain = pc.replace_substring_regex(_require(_tidy(cells), number), f"[{other}{_GROUPS}]", "")
    return pc.replace_substring(plain, ",", ".").cast("float64")


def _read_printed_floats(cells: pa.Array) -> pa.Array:
    values = cells.cast("float64")
    is_plain = pc.and_(pc.equal(values.cast("string"), cells), pc.match_substring(cells, "."))
    others = cells.filter(pc.invert(is_plain)).unique().to_pylist()
    if any(repr(float(cell)) != cell for cell in others):
        raise ValueError
    return values


def _offer_dates(dayfirst: bool | None, cells: pa.Array) -> dict[str, Form]:
    """Dates that are spelt otherwise become text in ISO 8601."""
    first = next(iter(_tidy(cells[: 64 * _TRIED_FIRST]).drop_null()[:1].to_pylist()), "")
    found = spellings.list_spellings(first, dayfirst) if _DATE.fullmatch(first[:40]) else []
    return {each: partial(_read_dates, each) for each in found if "%z" not in each.lower()}


def _read_dates(spelling: str, cells: pa.Array) -> pa.Array:
    times = spellings.parse_spelt(_trim(cells), spelling)
    if "%y" in spelling and _any(pc.greater_equal(pc.year(times), 2050)):
        raise ValueError  # Python reads the year 65 as 2065, and a spreadsheet as 1965
    if "%M" not in spelling:
        return times.cast("date32").cast("string")
    return times.cast(pa.timestamp("us" if "%f" in spelling else "s")).cast("string")


def _trim(cells: pa.Array) -> pa.Array:
    """Removes spaces. Arrow has seen to what is missing, unless it has spaces around it."""
    trimmed = pc.utf8_trim_whitespace(cells)
    is_padded_null = pc.and_(pc.not_equal(trimmed, cells), pc.is_in(trimmed, pa.array(NULLS)))
    return pc.if_else(pc.or_(is_padded_null, pc.equal(trimmed, "")), None, trimmed)


def _tidy(cells: pa.Array) -> pa.Array:
    """Nulls what is missing among numbers, and spells signs plainly: (4.5) and 4.5- as -4.5."""
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.match_substring_regex(cells, _GAP), None, cells)
    if not _any(pc.match_substring_regex(cells, r"^[+\x{2212}]|[-)]$")):
        return cells
    cells = pc.replace_substring_regex(cells, r"^\+(\d{1,7}|\d*\D.*)$", r"\1")  # but no phone's
    return pc.replace_substring_regex(cells, r"^\( ?(.*?) ?\)$|^(..+?) ?-$|^\x{2212}", r"-\1\2")


def _are_digits(cells: pa.Array) -> bool:
    return not _any(pc.match_substring_regex(cells, r"\d[^\d\s]|[.,]|\d\s+\d|[iI]"))


def _require(cells: pa.Array, pattern: str) -> pa.Array:
    if _any(pc.invert(pc.match_substring_regex(cells, f"^(?:{pattern})$"))):
        raise ValueError
    return cells


def _any(marks: Any) -> bool:
    return bool(pc.any(marks).as_py())
