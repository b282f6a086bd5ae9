"""Proving that a written export gives what `transform` gives."""

import warnings
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.tensors.decoding import Array, decode, decode_as, flat_rows, nested
from cerebro.data.tensors.times import as_times
from cerebro.errors import CerebroError
from cerebro.models.check_rows import TOLERANCE, CheckRows
from cerebro.models.predictions import Prediction
from cerebro.models.predictor import Predictor
from cerebro.storage.open_store import OpenStore
from cerebro.training.export.interface import (
    Feature,
    Interface,
    LoadedExport,
    gist,
    no_class,
    refusal,
)

_ROWS = 16

Columns = dict[str, Array]


class Case(NamedTuple):
    """A batch as an export takes it, and the columns that `transform` adds to it."""

    columns: Columns
    expected: pa.Table
    steady: bool  # a second `transform` gave the same


def cases_of(
    interface: Interface, predictor: Predictor, store: OpenStore, prepared: str
) -> list[Case]:
    """A batch with gaps where those are allowed, and a batch of one row.

    The rows are from the folder `prepared`, or made up if that is gone.
    """
    failures = []
    for columns in _candidates(interface, store, prepared):
        batches = columns, {f.name: _one_short_row(f, columns[f.name]) for f in interface.features}
        try:
            return [_case(interface, predictor, batch) for batch in batches]
        except Exception as error:  # a model or a transformation_fn may raise anything
            failures.append(error)
    raise refusal(
        interface.trial,
        f"transform fails on the rows by which the export would be checked ({gist(failures[0])}). "
        f"They are from {prepared}, or made up if that is gone.",
    ) from failures[0]


def check(interface: Interface, export: LoadedExport, cases: list[Case], tolerance: float) -> None:
    """Refuses an export whose columns differ from those of `transform`."""
    steady, unlike = all(case.steady for case in cases), list[str]()
    for case in cases:
        try:
            found = export(case.columns)
        except Exception as error:
            raise refusal(
                interface.trial, f"the export fails on rows that transform takes ({gist(error)})."
            ) from error
        for each in interface.predictions:
            if not _agrees(
                interface, each, found, case.expected[each.name], tolerance if steady else None
            ):
                unlike.append(each.name)
    if unlike:
        raise refusal(
            interface.trial,
            f"its {listed(dict.fromkeys(unlike))} would differ from transform's. A model, a "
            "transformation_fn or a collate_fn causes that if it draws random numbers, keeps a "
            "state or combines rows. What is random belongs in augment_fn.",
        )
    if not steady:
        warnings.warn(
            "The model's predictions are random, so the export's values could not be checked.",
            stacklevel=1,
        )


def _candidates(interface: Interface, store: OpenStore, prepared: str) -> Iterator[Columns]:
    """Batches to check by, the most telling first."""
    features = interface.features
    drops = all(no_class(each) is not None for each in interface.predictions if each.class_dtype)
    plain = [{feature.name: _made_up(feature) for feature in features}]
    with suppress(CerebroError, ValueError):  # it may be deleted, or hold another table by now
        request = ColumnRequest(tuple(feature.name for feature in features), False)
        with closing(open_rows(store, prepared, request)) as rows:
            table = next(rows.tables()).slice(0, 64 * _ROWS)
        for column in (feature.column for feature in features if feature.column.fill is None):
            table = table.filter(pa.array(~decode_as(column, table[column.name]).missing))
        if len(table):
            table = table.take(np.arange(_ROWS) % len(table))
            plain.insert(0, {feature.name: _read(feature, table) for feature in features})
    for columns in plain:
        yield {f.name: _with_gaps(f, columns[f.name], drops) for f in features}
        yield columns


def _read(feature: Feature, table: pa.Table) -> Array:
    column = feature.column
    values = decode_as(column, table[column.name]).dense(column.shape, feature.gap)
    return values.astype(object if column.is_text else feature.dtype)


def _made_up(feature: Feature) -> Array:
    column = feature.column
    rng = np.random.default_rng(list(column.name.encode()))
    values = rng.uniform(column.low, column.high, (_ROWS, *column.shape))
    if column.is_text:
        return np.full(values.shape, "a" if column.dtype == "str" else b"a", object)
    return (values.round() if column.whole else values).astype(feature.dtype)


def _with_gaps(feature: Feature, values: Array, drops: bool) -> Array:
    """The last row is one to drop, if the export `drops` any, and the one before it one to fill."""
    column, values = feature.column, values.copy()
    if feature.gap is not None and ((column.drop and drops) or column.fill is not None):
        values[-1 if column.drop else -2] = feature.gap
    return values


def _one_short_row(feature: Feature, values: Array) -> Array:
    return values[:1, *(slice(2 if size is None else None) for size in feature.shape)]


def _case(interface: Interface, predictor: Predictor, columns: Columns) -> Case:
    table = pa.table({f.name: _as_arrow(f, columns[f.name]) for f in interface.features})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Column .* has rows longer")
        first, again = (predictor.predict(table, interface.predictions) for _ in range(2))
    raw = [each.name for each in interface.predictions if not each.class_dtype]
    return Case(columns, first, all(_close(_leaves(first[n]), _leaves(again[n])) for n in raw))


def _as_arrow(feature: Feature, values: Array) -> pa.Array:
    leaves = values.ravel()
    if feature.column.time:
        return nested(as_times(leaves, feature.column.time), len(values), values.shape[1:])
    nulls = np.array([not text for text in leaves]) if feature.gap == "" else None
    kind = {"str": pa.string(), "bytes": pa.binary()}.get(feature.dtype)
    return nested(pa.array(leaves, kind, nulls), len(values), values.shape[1:])


def _agrees(
    interface: Interface,
    prediction: Prediction,
    found: Columns,
    expected: pa.Array,
    tolerance: float | None,
) -> bool:
    """With no `tolerance`, only the shapes of raw outputs are compared."""
    values, kept = found[prediction.name], expected.is_valid().to_numpy()
    if len(values) != len(kept) or values.ndim != prediction.rank + 1:
        return False
    values, dropped = values[kept].ravel(), values[~kept].ravel()
    if not prediction.class_dtype:
        wanted = _leaves(expected)
        alike = _close(values, wanted, tolerance) if tolerance else values.shape == wanted.shape
        return alike and bool(np.isnan(dropped).all())
    # Rounding can turn a near tie, so the classes must be those of the export's own outputs.
    outputs = [_output(interface, prediction.number, found)[kept]] * (prediction.number + 1)
    classes = _leaves(prediction.of(outputs))
    spare = np.array([no_class(prediction)] * len(dropped), dropped.dtype)
    return _plain(values) == _plain(classes) and _plain(dropped) == _plain(spare)


def _output(interface: Interface, number: int, found: Columns) -> Array:
    """One of the model's outputs, from the columns that share it."""
    raw = [each for each in interface.predictions if each.number == number and not each.class_dtype]
    if len(raw) == 1 and raw[0].rank:
        return found[raw[0].name]
    flat = np.concatenate([flat_rows(found[each.name]) for each in raw], axis=1)
    return flat.reshape(len(flat), *(size or -1 for size in raw[0].output.shape))


def _leaves(column: pa.Array) -> Array:
    """The values in the rows that are not null."""
    return decode("", column.drop_null()).leaves


def _plain(values: Array) -> list[bytes]:
    """Values in a form that compares text with bytes, and NaN with itself."""
    return [each if isinstance(each, bytes) else str(each).encode() for each in values.tolist()]


def _close(values: Array, expected: Array, tolerance: float = TOLERANCE) -> bool:
    return CheckRows([], [expected]).agree([values], tolerance)
