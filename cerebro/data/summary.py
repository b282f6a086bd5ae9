"""What a builder with a parameter named `summary` is told of the training data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cerebro.checks import listed
from cerebro.data.profiling.profiles import MAX_CLASSES, column_in
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.wiring import natural_shape
from cerebro.errors import DataError
from cerebro.layout import Column, Layout, Statistics, column_names


@dataclass(frozen=True)
class Summary:
    """The training data, as a builder's parameter `summary` describes it.

    Index it by a column, or by a list of columns side by side, to get a `ColumnSummary`.

    >>> def build(params, summary):
    ...     x, classes = summary.features, summary.labels.classes
    ...     scale = keras.layers.Normalization(mean=x.mean, variance=x.variance)
    ...     layers = [keras.Input(x.shape), scale, keras.layers.Dense(len(classes), "softmax")]
    """

    _layout: Layout

    def __repr__(self) -> str:
        return f"Summary({self.rows:,} rows of {listed(self._layout.columns)})"

    def __getitem__(self, columns: str | Sequence[str]) -> "ColumnSummary":
        names = [columns] if isinstance(columns, str) else list(columns)
        found = [column_in(self._layout, name) for name in names]
        self._asked.update(names)
        return ColumnSummary(found, [self._layout.statistics[name] for name in names])

    @property
    def rows(self) -> int:
        """The number of training rows, before any is dropped or filtered out."""
        return self._layout.train.rows

    @property
    def features(self) -> "ColumnSummary":
        """The search's `feature_columns`, side by side."""
        return self[column_names(self._layout.features)]

    @property
    def labels(self) -> "ColumnSummary":
        """The search's `label_columns`, side by side."""
        return self[column_names(self._layout.labels)]

    @cached_property
    def _asked(self) -> set[str]:
        return set()


def get_asked_columns(summary: Summary) -> set[str]:
    """The columns that a builder, or anything that it made, has asked this summary about."""
    return set(summary._asked)


class ColumnSummary:
    """One column, or several side by side. Asking for what they do not have is a `DataError`."""

    def __init__(self, columns: list[Column], statistics: list[Statistics]) -> None:
        self._columns = columns
        self._statistics = statistics
        self._names = [column.name for column in columns]

    def __repr__(self) -> str:
        return f"ColumnSummary({listed(self._names)}, shape={self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        """A row's shape, for `keras.Input`. Ragged rows have their longest."""
        by_name = {column.name: column for column in self._columns}
        return natural_shape(self._names, by_name) or (1,)

    @property
    def mean(self) -> Array:
        """The training rows' mean, as an array of `shape`, for `Normalization`."""
        return self._moment([each.mean for each in self._statistics])

    @property
    def variance(self) -> Array:
        """The training rows' variance, as an array of `shape`, for `Normalization`."""
        return self._moment([each.variance for each in self._statistics])

    @property
    def classes(self) -> list[Any]:
        """The distinct labels of training and validation, in the order of the model's outputs."""
        lacking = f"up to {MAX_CLASSES:,} distinct integers or short texts"
        return self._one("classes", self._columns[0].classes, f"labels that are {lacking}")

    @property
    def vocabulary(self) -> list[Any]:
        """The commonest values, most common first, for `StringLookup` and `IntegerLookup`."""
        return self._one("vocabulary", self._statistics[0].vocabulary, "text or integers")

    @property
    def counts(self) -> dict[Any, int]:
        """How often each value of the vocabulary occurs."""
        return dict(zip(self.vocabulary, self._statistics[0].counts or (), strict=True))

    @property
    def words(self) -> list[str]:
        """The commonest words, most common first, as `TextVectorization` splits by default."""
        return self._one("words", self._statistics[0].words, "text")

    def _moment(self, parts: list[tuple[float, ...] | None]) -> Array:
        for name, part in zip(self._names, parts, strict=True):
            if part is None:
                raise DataError(
                    f'Column "{name}" is text, or ragged, so it has no mean or variance.'
                )
        return np.concatenate([part or () for part in parts]).reshape(self.shape)

    def _one(self, what: str, values: tuple[Any, ...] | None, needed: str) -> list[Any]:
        if len(self._names) != 1 or values is None:
            raise DataError(
                f"The summary has no {what} for {listed(self._names)}: that takes one column of "
                f"{needed}."
            )
        return list(values)
