"""Categories as codes and numbers as standard scores, by what the training rows gave."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array, decode_as
from cerebro.data.tensors.times import parse_times
from cerebro.errors import DataError
from cerebro.layout import Column, Encoding

_TELLING_ROWS = 20  # fewer may all be new by chance
_MOST_EXAMPLES = 1000


def apply_encoding(column: Column, values: Array) -> Array:
    """Turns the values of a table's column, with their gaps filled, into those of this one."""
    encoding = column.encoding
    if encoding is None:
        return values
    if encoding.vocabulary is not None:
        return find_codes(encoding, values)
    mean, deviation = (np.reshape(each, column.shape) for each in list_scales([column]))
    return np.asarray((values.reshape(-1, *column.shape).astype("float64") - mean) / deviation)


def undo_encoding(column: Column, values: Array) -> Array:
    """Gives values that `apply_encoding` turns into these, or nearly."""
    encoding = column.encoding
    if encoding is None:
        return values
    if (vocabulary := encoding.vocabulary) is not None:
        return np.take(np.array([vocabulary[0], *vocabulary], object), values.astype("int64"))
    mean, deviation = (np.reshape(each, column.shape) for each in list_scales([column]))
    return np.asarray(values * deviation + mean)


def list_scales(columns: Sequence[Column]) -> Array:
    """Gives a row of means and one of deviations, for columns that lie side by side."""
    scales = [
        (c.encoding.mean, c.encoding.deviation) if c.encoding else ([0], [1]) for c in columns
    ]
    return np.concatenate(list(map(np.array, scales)), axis=1, dtype="float64")


def find_codes(encoding: Encoding, values: Array) -> Array:
    """Gives each value's place in the vocabulary, from 1, and 0 for any other."""
    if "_known" not in vars(encoding):  # it is frozen, and this is no part of what is stored
        vars(encoding)["_known"] = pa.array(encoding.vocabulary)
    known: Any = vars(encoding)["_known"]
    flat = values.ravel()
    if flat.dtype == object:
        given = pa.array(flat).cast(known.type)
    else:
        with np.errstate(invalid="ignore"):
            given = pa.array(flat.astype("int64"), mask=flat % 1 != 0)
    codes = pc.index_in(given, known).fill_null(-1).to_numpy()
    return np.asarray(codes.astype("int64") + 1).reshape(values.shape)


def require_known_values(encodings: Mapping[str, Encoding], parts: Iterable[pa.Table]) -> None:
    """Refuses a table in which most of a category's values are not in its vocabulary.

    A few rows are refused only if their values are spelt otherwise than training's.
    """
    tallies = {name: _Tally(each) for name, each in encodings.items() if each.vocabulary}
    for part in parts if tallies else ():
        for name, tally in tallies.items():
            tally.add(part[name])
    for name, tally in tallies.items():
        encoding, examples = tally.encoding, list(tally.examples)
        if 2 * tally.unknown <= tally.total:
            if examples and encoding.source.is_text:
                _warn_of_spaces(name, examples, encoding.vocabulary or ())
        elif tally.total >= _TELLING_ROWS or _are_respelt(encoding, examples):
            raise DataError(
                f'In column "{name}", {tally.unknown:,} of {tally.total:,} values are none that '
                f"the model was trained on: it has {listed(examples[:3])}, where training had "
                f"{listed((encoding.vocabulary or ())[:3])}. Spell them as the training table did, "
                "with the same spaces and case. An empty text stands for any other value."
            )


class _Tally:
    """Counts a category's values, and those that its vocabulary lacks."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding, self.total, self.unknown = encoding, 0, 0
        self.examples: dict[Any, None] = {}

    def add(self, column: pa.ChunkedArray) -> None:
        cells = decode_as(self.encoding.source, column)
        values = cells.leaves[~cells.bad]
        if (values.dtype == object) != self.encoding.source.is_text:  # converting will say so
            return
        values = values[values != ""] if values.dtype == object else values
        unknown = values[find_codes(self.encoding, values) == 0].tolist() if len(values) else []
        self.total, self.unknown = self.total + len(values), self.unknown + len(unknown)
        if len(self.examples) < _MOST_EXAMPLES:
            self.examples |= dict.fromkeys(unknown)


def _are_respelt(encoding: Encoding, unknown: list[Any]) -> bool:
    """Whether they differ in spaces or case, or are not in ISO 8601, as a CSV's dates become."""
    if encoding.source.as_time and parse_times(pa.array(unknown)) is None:
        return True
    return not set(map(_fold, encoding.vocabulary or ())).isdisjoint(map(_fold, unknown))


def _warn_of_spaces(name: str, unknown: list[Any], vocabulary: Sequence[str]) -> None:
    """CSV's text loses the spaces around it, and a DataFrame's keeps them."""
    known = {value.strip(): value for value in vocabulary}
    for value in sorted(each for each in set(unknown) if each.strip() in known)[:1]:
        warnings.warn(
            f'Column "{name}" has {value!r} where training had {known[value.strip()]!r}, so it '
            "counts as an unknown value. Remove the spaces around the values in both tables.",
            stacklevel=1,
        )


def _fold(value: Any) -> str:
    return "".join(str(value).split()).casefold()
