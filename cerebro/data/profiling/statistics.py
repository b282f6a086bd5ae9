"""Gathering the means, variances and vocabularies of a column, in bounded memory."""

import math
import re
import string
from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from typing import Any

import numpy as np

from cerebro.data.loading.reader import BLOCK_BYTES
from cerebro.data.tensors.decoding import Array, Cells, decode, flat_rows
from cerebro.layout import Column, Statistics

MAX_VOCABULARY, MAX_VOCABULARY_LETTERS, LONGEST_TERM = 200_000, 4_000_000, 200
MAX_WORDS = 20_000

_NO_PUNCTUATION = str.maketrans(string.ascii_uppercase, string.ascii_lowercase, string.punctuation)
_WORD = re.compile(r"\S+", re.ASCII)  # as TextVectorization splits by default


class Gatherer:
    """Running statistics of the values that are present in one column.

    Those of two partitions merge into that of both.
    """

    def __init__(self) -> None:
        self._moments: tuple[Any, Any, Any] | None = None  # count, mean, sum of squares about it
        self._uneven = False
        self._terms: Counter[Any] = Counter()
        self._words: Counter[str] = Counter()
        self._is_partial = False

    def add(self, name: str, column: Any, cells: Cells) -> None:
        present = cells.leaves[~cells.bad]
        if cells.dtype == "bytes":
            texts = (term.decode(errors="ignore") for term in present if len(term) <= LONGEST_TERM)
            self._count(Counter(texts), Counter())
        elif cells.dtype == "str":
            words = _WORD.findall(" ".join(present).translate(_NO_PUNCTUATION))
            terms = Counter(term for term in present if len(term) <= LONGEST_TERM)
            self._is_partial |= terms.total() < len(present)
            self._count(terms, Counter(words))
        else:
            if (not cells.axes or present.dtype.kind in "iu") and (present % 1 == 0).all():
                values, counts = np.unique(present.astype("int64"), return_counts=True)
                self._count(
                    Counter(dict(zip(values.tolist(), counts.tolist(), strict=True))), Counter()
                )
            self._uneven |= cells.ragged
            rows = max(1, BLOCK_BYTES // 8 // max(1, math.prod(cells.shape)))
            for start in range(0, cells.rows if len(present) and not self._uneven else 0, rows):
                part = cells if rows >= cells.rows else decode(name, column.slice(start, rows))
                self.measure(flat_rows(part.dense(cells.shape, math.nan)).astype("float64"))

    def merge(self, other: "Gatherer") -> None:
        self._uneven |= other._uneven
        self._is_partial |= other._is_partial
        self._count(other._terms, other._words)
        if other._moments:
            self._combine(*other._moments)

    def conclude(self, column: Column, rows: int) -> Statistics:
        """The statistics of all training `rows`. A fill value counts wherever it will stand."""
        mean = variance = None
        numbers = column.as_time or column
        if self._moments and not (self._uneven or numbers.ragged or numbers.is_text):
            if numbers.fill is not None:
                self._combine(rows - self._moments[0], np.asarray(numbers.fill), 0)
            count, means, squares = self._moments
            mean, variance = (
                tuple(means.tolist()),
                tuple((squares / np.maximum(count, 1)).tolist()),
            )
        if not (column.is_text or column.whole):
            return Statistics(mean, variance)
        if column.fill is not None and not column.shape and rows > self._terms.total():
            self._terms[column.fill] += min(column.missing, rows - self._terms.total())
        self._terms.pop("", None)  # lookup layers keep it for padding
        terms = _commonest(self._terms, MAX_VOCABULARY)
        words = tuple(_commonest(self._words, MAX_WORDS)) if column.dtype == "str" else None
        is_partial = self._is_partial or len(terms) < len(self._terms) or None
        return Statistics(mean, variance, tuple(terms), tuple(terms.values()), words, is_partial)

    def _count(self, terms: Counter[Any], words: Counter[str]) -> None:
        self._terms.update(terms)
        self._words.update({w: n for w, n in words.items() if len(w) <= LONGEST_TERM})
        if len(self._terms) > 2 * MAX_VOCABULARY:
            self._terms, self._is_partial = Counter(_commonest(self._terms, MAX_VOCABULARY)), True
        if len(self._words) > 10 * MAX_WORDS:
            self._words = Counter(_commonest(self._words, 5 * MAX_WORDS))

    def measure(self, values: Array) -> None:
        """Adds flat rows to the means and variances. A NaN is left out."""
        count = (~np.isnan(values)).sum(axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        self._combine(count, mean, np.nansum((values - mean) ** 2, axis=0))

    def _combine(self, count: Any, mean: Any, squares: Any) -> None:
        """Adds other rows' moments, by Chan's update, which loses nothing to a large mean."""
        if self._moments is None:
            self._moments = count, mean, squares
        elif count.shape != self._moments[0].shape:
            self._uneven = True
        else:
            own_count, own_mean, own_squares = self._moments
            share, step = count / np.maximum(own_count + count, 1), mean - own_mean
            squares = own_squares + squares + step**2 * own_count * share
            self._moments = own_count + count, own_mean + step * share, squares


def _commonest(counts: Counter[Any], most: int) -> dict[Any, int]:
    found = sorted(counts.items(), key=lambda item: (-item[1], str(item[0])))[:most]
    letters = accumulate(len(term) if isinstance(term, str) else 0 for term, _ in found)
    return dict(found[: bisect_right(list(letters), MAX_VOCABULARY_LETTERS)])
