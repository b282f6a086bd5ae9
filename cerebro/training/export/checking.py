"""Proving that a written export gives what `transform` gives."""

import math
import warnings
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.tensors.decoding import Array, decode, decode_as, flat_rows, nested
from cerebro.data.tensors.encodings import undo_encoding
from cerebro.data.tensors.times import as_times
from cerebro.errors import CerebroError
from cerebro.models.artifact import ModelArtifact
from cerebro.models.check_rows import TOLERANCE, CheckRows
from cerebro.models.predictor import Predictor
from cerebro.models.signature import fill
from cerebro.storage.open_store import OpenStore
from cerebro.training.evaluation.predicted import mapped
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


class ExportCase(NamedTuple):
    """A batch as an export takes it, and the columns that `transform` adds to it."""

    columns: Columns
    expected: pa.Table
    steady: bool  # a second `transform` gave the same


def make_cases(
    artifact: ModelArtifact,
    interface: Interface,
    predictor: Predictor,
    store: OpenStore,
    prepared: str,
) -> list[ExportCase]:
    """Predicts a batch of rows, and one row with its ragged columns cut short.

    The rows are from the folder `prepared`, or else those that are stored with the model.
    """
    columns = _read_prepared(interface, store, prepared) or _read_own_rows(artifact, interface)
    if not columns:
        raise refusal(
            interface.trial,
            f"the rows by which it would be checked are gone from {prepared}. Restore them, or "
            "export a refit.",
        )
    one_row = {each.name: _cut_one_row(each, columns[each.name]) for each in interface.features}
    try:
        return [_make_case(interface, predictor, batch) for batch in (columns, one_row)]
    except Exception as error:  # a model or a transformation_fn may raise anything
        raise refusal(
            interface.trial,
            f"transform fails on the rows by which the export would be checked ({gist(error)}).",
        ) from error


def check(
    interface: Interface, export: LoadedExport, cases: list[ExportCase], tolerance: float
) -> None:
    """Refuses an export whose outputs differ from those of `transform`. Its classes follow them."""
    steady, unlike = all(case.steady for case in cases), list[str]()
    margin = tolerance if steady else None
    for case in cases:
        try:
            found = export(case.columns)
        except Exception as error:
            raise refusal(
                interface.trial, f"the export fails on rows that transform takes ({gist(error)})."
            ) from error
        for each in (each for each in interface.predictions if not each.class_dtype):
            if not _agrees(found[each.name], case.expected[each.name], each.rank, margin):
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


def _read_prepared(interface: Interface, store: OpenStore, prepared: str) -> Columns:
    """Reads some of the first rows, with gaps in up to half. It gives no column if none is left."""
    features = interface.features
    may_drop = all(no_class(p) is not None for p in interface.predictions if p.class_dtype)
    request = ColumnRequest(tuple(feature.name for feature in features), False)
    # The folder may be deleted, or hold another table by now.
    with suppress(CerebroError, ValueError), closing(open_rows(store, prepared, request)) as rows:
        table = next(rows.tables()).slice(0, 64 * _ROWS)
        has_gap, is_refused = np.zeros((2, len(table)), bool)
        for column in (feature.column for feature in features):
            missing = decode_as(column, table[column.name]).missing
            has_gap |= missing
            if column.fill is None and not (column.drop and may_drop):
                is_refused |= missing
        gappy = np.flatnonzero(has_gap & ~is_refused)[: _ROWS // 2]
        chosen = np.concatenate([np.flatnonzero(~has_gap)[: _ROWS - len(gappy)], gappy])
        if len(chosen):
            return {feature.name: _read_column(feature, table.take(chosen)) for feature in features}
    return {}


def _read_column(feature: Feature, table: pa.Table) -> Array:
    column = feature.column
    values = decode_as(column, table[column.name]).dense(column.shape, feature.gap)
    return values.astype(object if column.is_text else feature.dtype)


def _read_own_rows(artifact: ModelArtifact, interface: Interface) -> Columns:
    """Cuts the rows that are stored with the model into columns, if it has any."""
    signature, member = artifact.card.signature, artifact.members[0]
    inputs: dict[int, Array] = {}  # by wire
    if member.raw_rows:
        inputs.update(enumerate(CheckRows.loads(member.raw_rows).inputs))
    elif not signature.transformed and (leaves := member.read_check_rows().inputs):
        places = artifact.card.probe_inputs or signature.inputs
        mapped(inputs.__setitem__, signature.inputs, fill(places, leaves))
    if not inputs:
        return {}
    features, columns = {feature.name: feature for feature in interface.features}, {}
    for number, wire in enumerate(signature.input_wires):
        rest = flat_rows(inputs[number])
        for name in () if wire.lengths else wire.columns:
            column = features[name].column
            shape = wire.padded_to or column.shape
            values, rest = np.split(rest, [math.prod(shape)], axis=1)
            dtype = object if column.is_text else features[name].dtype
            values = undo_encoding(signature.columns[name], values.reshape(len(values), *shape))
            columns[name] = values.astype(dtype)
    return columns


def _cut_one_row(feature: Feature, values: Array) -> Array:
    return values[:1, *(slice(2 if size is None else None) for size in feature.shape)]


def _make_case(interface: Interface, predictor: Predictor, columns: Columns) -> ExportCase:
    table = pa.table({f.name: _convert_to_arrow(f, columns[f.name]) for f in interface.features})
    first, again = (predictor.predict(table, interface.predictions) for _ in range(2))
    raw = [each.name for each in interface.predictions if not each.class_dtype]
    return ExportCase(
        columns, first, all(_are_close(_read_leaves(first[n]), _read_leaves(again[n])) for n in raw)
    )


def _convert_to_arrow(feature: Feature, values: Array) -> pa.Array:
    leaves = values.ravel()
    if feature.column.time:
        return nested(as_times(leaves, feature.column.time), len(values), values.shape[1:])
    nulls = np.array([not text for text in leaves]) if feature.gap == "" else None
    kind = {"str": pa.string(), "bytes": pa.binary()}.get(feature.dtype)
    return nested(pa.array(leaves, kind, nulls), len(values), values.shape[1:])


def _agrees(found: Array, expected: pa.Array, rank: int, tolerance: float | None) -> bool:
    """Compares a column of outputs; with no `tolerance`, only its shape."""
    kept, wanted = expected.is_valid().to_numpy(), _read_leaves(expected)
    if len(found) != len(kept) or found.ndim != rank + 1 or not np.isnan(found[~kept]).all():
        return False
    values = found[kept].ravel()
    return _are_close(values, wanted, tolerance) if tolerance else values.shape == wanted.shape


def _read_leaves(column: pa.Array) -> Array:
    """The values in the rows that are not null."""
    return decode("", column.drop_null()).leaves


def _are_close(values: Array, expected: Array, tolerance: float = TOLERANCE) -> bool:
    return CheckRows([], [expected]).agree([values], tolerance)
