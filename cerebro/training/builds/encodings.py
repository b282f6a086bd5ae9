"""Giving a trial the columns that its Estimator's `categorical` and `standardize` ask for."""

from dataclasses import replace
from typing import Any

import numpy as np

from cerebro.checks import listed, suggestion
from cerebro.data.prepare.notes import Note
from cerebro.data.profiling import statistics
from cerebro.data.profiling.profiles import profile_partition, usable_columns
from cerebro.errors import ConfigError, DataError
from cerebro.layout import Column, Encoding, Layout, Statistics, column_names
from cerebro.storage.open_store import OpenStore
from cerebro.training.estimator import BaseEstimator


def encode_columns(estimator: BaseEstimator, layout: Layout, store: OpenStore) -> Layout:
    """Gives the layout in which those columns hold codes and standard scores."""
    categorical, standardized = estimator.categorical or (), estimator.standardize or ()
    if not (names := [*categorical, *standardized]):
        return layout
    _check_roles(estimator, layout)
    columns = usable_columns(layout, names, estimator.row_filter is not None)
    learnt = layout.statistics
    if not learnt.keys() >= columns.keys():
        learnt = _learn(store, layout, columns)
    coded = {name: _make_codes(columns[name], learnt[name]) for name in categorical}
    scored = {name: _make_scores(columns[name], learnt[name]) for name in standardized}
    return replace(layout, columns=layout.columns | coded | scored)


def _check_roles(estimator: BaseEstimator, layout: Layout) -> None:
    if layout.indexing:
        raise ConfigError("categorical and standardize are for a table's columns, not a data set.")
    features = column_names(estimator.feature_columns or layout.features)
    labels = layout.labels if estimator.label_columns is None else estimator.label_columns
    for option in ("categorical", "standardize"):
        for name in set(getattr(estimator, option) or ()).difference(features):
            raise ConfigError(
                f'{option} names "{name}", which is no feature.{suggestion(name, features)} The '
                f"features are {listed(features)}."
            )
    taken = {estimator.sample_weight_column}.intersection(estimator.standardize or ())
    taken |= {estimator.sample_weight_column, *column_names(labels)} & {
        *(estimator.categorical or ())
    }
    if taken:
        raise ConfigError(
            f"{listed(taken)} is a label or a weight too, which must keep its values. Copy the "
            "column under another name, and make the copy the feature."
        )


def _learn(store: OpenStore, layout: Layout, columns: dict[str, Column]) -> dict[str, Statistics]:
    """Reads the training rows, if the search has no summary. One worker does it for all."""
    train = layout.train
    subject = [column.fill for column in columns.values()], list(columns), train.partitions
    note = Note(store, "statistics", train.folder, train.digest, train.files, subject)
    if not (stored := note.read()):
        with note.lock():
            if not (stored := note.read()):
                found = _gather(store, layout, columns)
                stored = {name: list(vars(each).values()) for name, each in found}
                note.write(stored)
    return {name: Statistics(*map(_as_tuple, fields)) for name, fields in stored.items()}


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _gather(
    store: OpenStore, layout: Layout, columns: dict[str, Column]
) -> list[tuple[str, Statistics]]:
    totals = {name: statistics.Gatherer() for name in columns}
    for number in range(len(layout.train.partitions)):
        for name, tally in profile_partition(store, layout.train, number, True, columns).items():
            assert tally.gatherer is not None
            totals[name].merge(tally.gatherer)
    return [(name, totals[name].conclude(c, layout.train.rows)) for name, c in columns.items()]


def _make_codes(column: Column, learnt: Statistics) -> Column:
    if column.shape or not (column.dtype == "str" or column.whole) or not learnt.vocabulary:
        fill = " A mean is no category; fill it otherwise." if column.strategy == "mean" else ""
        raise DataError(
            f'categorical takes one text, integer or boolean in a row, but "{column.name}" holds '
            f"{column.dtype} of shape {column.shape}, or none in the training rows. Convert it to "
            f"text, or leave it out of categorical.{fill}"
        )
    if learnt.is_partial:
        raise DataError(
            f'Column "{column.name}" is past the limits of categorical: '
            f"{statistics.MAX_VOCABULARY:,} values, {statistics.LONGEST_TERM} characters in one, "
            f"and {statistics.MAX_VOCABULARY_LETTERS:,} in all. Join its rare values, or number "
            "them yourself."
        )
    encoding = Encoding(_without_values(column), learnt.vocabulary)
    return Column(column.name, "int64", (), 0, len(learnt.vocabulary), True, encoding=encoding)


def _make_scores(column: Column, learnt: Statistics) -> Column:
    if learnt.mean is None or learnt.variance is None:
        example = f", such as {column.example}" if column.example else ""
        found = f"text{example}" if column.is_text else "rows of different lengths"
        raise DataError(
            f'standardize takes numbers or times, but "{column.name}" holds {found}. Correct the '
            "values, or leave it out of standardize."
        )
    column, mean, deviation = (
        column.as_time or column,
        np.array(learnt.mean),
        np.sqrt(learnt.variance),
    )
    deviation[deviation <= 1e-14 * np.abs(mean)] = 1  # it is constant, to rounding
    low, high = ((column.low - mean) / deviation).min(), ((column.high - mean) / deviation).max()
    encoding = Encoding(_without_values(column), None, learnt.mean, tuple(deviation.tolist()))
    scores = Column(column.name, "float64", column.shape, float(low), float(high), False)
    return replace(scores, row_bytes=column.row_bytes, encoding=encoding)


def _without_values(column: Column) -> Column:
    return replace(column, classes=None, example=None)
