"""What an export computes, written once for any framework to trace.

It does with tensors what `View` and `Predictor` do with a table.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.encodings import list_scales
from cerebro.data.tensors.wiring import Wire
from cerebro.layout import Column, Encoding
from cerebro.models.artifact import average_outputs
from cerebro.models.predictions import Prediction
from cerebro.training.export.interface import Feature, Interface, class_values, no_class

Network = Callable[[list[Any]], list[Any]]
"""One model, from a tensor for each input wire to one for each output."""


class Ops(Protocol):
    """The operations on a framework's tensors that Python's operators do not give."""

    def constant(self, values: Array) -> Any:
        """An array of objects is text."""

    def cast(self, values: Any, dtype: str) -> Any: ...

    def size(self, values: Any, axis: int) -> Any: ...

    def reshape(self, values: Any, shape: Sequence[Any]) -> Any: ...

    def side_by_side(self, parts: list[Any]) -> Any:
        """A new tensor, joined along the second axis."""

    def stack(self, columns: list[Any]) -> Any:
        """Makes a matrix of columns that have one number a row."""

    def pad(self, values: Any, axis: int, length: int, cut: bool) -> Any:
        """Padded at the end with zeros or empty text, to `length`. Longer rows may be `cut`."""

    def after(self, values: Any, axis: int, length: int) -> Any:
        """What lies beyond `length` along an axis, perhaps with some padding."""

    def hash_texts(self, values: Any) -> Any:
        """An int64 for each text, which in practice no other text has."""

    def hash_constants(self, texts: Array) -> Array:
        """What `hash_texts` gives, but at once, and not in a call of the export."""

    def search_sorted(self, ordered: Any, values: Any) -> Any:
        """For each value, the first place in `ordered` that has no less."""

    def name_classes(self, name: str, classes: Array, numbers: Any) -> dict[str, Any]:
        """The outputs that tell the classes of these numbers."""

    def first_steps(self, values: Any, most: Any) -> Any:
        """Cut along the second axis to a size that is known only in a call."""

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any: ...

    def take(self, values: Any, indices: Any) -> Any:
        """Along the first axis."""

    def argmax(self, values: Any) -> Any:
        """Along the last axis, as int64."""

    def is_finite(self, values: Any) -> Any: ...

    def any_in_row(self, marks: Any) -> Any: ...

    def forbid(self, marks: Any, message: str) -> None:
        """Makes a call of the export fail if any mark is true."""

    def forbid_by_column(self, marks: Any, messages: list[str]) -> None:
        """Does what `forbid` does for each column of a matrix, with a message for each."""


def predict(
    ops: Ops, interface: Interface, networks: Sequence[Network], columns: Mapping[str, Any]
) -> dict[str, Any]:
    """The columns that `transform` adds. There is a network for each of the signatures."""
    rows = _Rows(ops, interface, columns)
    by_member = [
        network([rows.wire(wire, signature.columns) for wire in signature.input_wires])
        for network, signature in zip(networks, interface.signatures, strict=True)
    ]
    outputs = []
    for output, *values in zip(interface.signatures[0].outputs, *by_member, strict=True):
        values = [ops.cast(each, "float64") for each in values]
        outputs.append(average_outputs(values, interface.weights))
        if output.steps_of:  # the padding that the export added itself
            outputs[-1] = ops.first_steps(outputs[-1], ops.size(columns[output.steps_of], 1))
    added = (_make_columns(ops, p, outputs[p.number], rows.dropped) for p in interface.predictions)
    return {name: values for each in added for name, values in each.items()}


class _Rows:
    """A batch's columns, with their gaps found.

    Attributes:
        dropped: Marks the rows that `missing="drop"` leaves out; None if it can leave out none.
    """

    def __init__(self, ops: Ops, interface: Interface, columns: Mapping[str, Any]) -> None:
        self._ops, features = ops, interface.features
        self._features = {feature.name: feature for feature in features}
        self._hashed = {name: ops.hash_texts(columns[name]) for name in interface.coded_texts}
        self._columns = columns = dict(columns) | self._hashed
        self.dropped: Any = None
        for feature in features:
            if feature.column.drop and feature.gap is not None:
                marks = ops.any_in_row(self._find_gaps(feature, columns[feature.name]))
                self.dropped = marks if self.dropped is None else self.dropped | marks
        if self.dropped is not None:
            self._replace_dropped()

    def wire(self, wire: Wire, columns: Mapping[str, Column]) -> Any:
        """A wire's tensor, with the fills of one member's `columns`."""
        ops, parts = self._ops, []
        chosen = map(columns.__getitem__, wire.columns)
        for _, alike in groupby(chosen, partial(self._make_run_key, wire)):
            run = list(alike)
            column, values = run[0], self._encode(run, wire)
            shape = wire.padded_to or column.shape
            for axis in column.ragged:
                is_fixed = axis > 0 or not wire.stretches
                if is_fixed and not wire.truncates:
                    ops.forbid(
                        ops.after(values, axis + 1, shape[axis]) != ("" if column.is_text else 0),
                        f'Column "{column.name}" has a row of over {shape[axis]} items, which is '
                        "all that the model takes. Shorten it.",
                    )
                values = ops.pad(values, axis + 1, shape[axis], is_fixed)
            if wire.stretches:
                sizes = ops.size(values, 0), ops.size(values, 1), *wire.shape[1:]
                return ops.reshape(values, sizes)
            parts.append(ops.reshape(values, (-1, len(run) * math.prod(shape))))
        return ops.reshape(ops.side_by_side(parts), (-1, *wire.shape))

    def _make_run_key(self, wire: Wire, column: Column) -> Hashable:
        """A key that is equal for columns of single numbers that can be converted as one matrix.

        A graph with steps for each column of a wide table is slow to trace, and slow to call.
        """
        raw, feature = column.raw, self._features[column.name]
        if raw.shape or raw.is_text or (column.encoding and column.encoding.vocabulary):
            return object()
        kind = feature.dtype, feature.gap is None, column.encoding is None, wire.keeps_exact(column)
        return *kind, raw.fill is None, raw.drop

    def _find_gaps(self, feature: Feature, values: Any) -> Any:
        if feature.name in self._hashed:
            return values == int(self._ops.hash_constants(np.array([""], object))[0])
        return values == "" if feature.column.is_text else ~self._ops.is_finite(values)

    def _replace_dropped(self) -> None:
        """Puts a kept row in the place of each dropped one, on which the model might fail.

        If none is kept, each gap takes its column's least value.
        """
        ops = self._ops
        kept = ops.argmax(ops.cast(~self.dropped, "int64")[None])
        for name, feature in self._features.items():
            values = self._columns[name]
            marks = _spread_over_rows(ops, self.dropped, len(feature.shape))
            self._columns[name] = values = ops.where(marks, ops.take(values, kept), values)
            if feature.gap is not None and not feature.column.is_text:
                least = ops.constant(np.array(feature.column.low, feature.dtype))
                self._columns[name] = ops.where(
                    self._find_gaps(feature, values) & marks, least, values
                )

    def _encode(self, run: list[Column], wire: Wire) -> Any:
        """Columns as the wire takes them: as they are, as codes, or as standard scores."""
        ops, encoding, raw = self._ops, run[0].encoding, [column.raw for column in run]
        if encoding is None:
            return self._convert(raw, wire.dtype, wire.keeps_exact(run[0]))
        if encoding.vocabulary is not None:
            return ops.cast(self._find_codes(encoding), wire.dtype)
        shape = raw[0].shape or -1
        mean, deviation = (ops.constant(each.reshape(shape)) for each in list_scales(run))
        return ops.cast((self._convert(raw, "float64") - mean) / deviation, wire.dtype)

    def _find_codes(self, encoding: Encoding) -> Any:
        ops, column = self._ops, encoding.source
        feature = self._features[column.name]
        if column.is_text:
            known = ops.hash_constants(np.array(encoding.vocabulary, object))
            keys = self._columns[column.name]
            if feature.gap is not None and column.fill is not None:
                fill = ops.constant(ops.hash_constants(np.array([column.fill], object)))
                keys = ops.where(self._find_gaps(feature, keys), fill, keys)
        else:
            known, keys = np.array(encoding.vocabulary, "int64"), self._convert([column], "int64")
        order = np.argsort(known)
        ordered = ops.constant(np.append(known[order], np.iinfo("int64").max))
        places = ops.search_sorted(ordered, keys)
        codes = ops.take(ops.constant(np.append(order + 1, 0)), places)
        return codes * ops.cast(ops.take(ordered, places) == keys, "int64")

    def _convert(self, run: list[Column], dtype: str, is_exact: bool = False) -> Any:
        """Columns, filled and in a wire's type. A value that the type cannot hold is an error."""
        ops, column, feature = self._ops, run[0], self._features[run[0].name]
        values, own, fills = self._columns[column.name], feature.dtype, [each.fill for each in run]
        if len(run) > 1:
            values = ops.stack([self._columns[each.name] for each in run])
        if feature.gap is not None and column.fill is not None:
            fill = np.array(fills, object if column.is_text else "float64")
            if not column.is_text:
                values, own = ops.cast(values, "float64"), "float64"
            fill = fill.reshape(column.shape or -1) if fill.ndim > 1 else fill
            values = ops.where(self._find_gaps(feature, values), ops.constant(fill), values)
        elif feature.gap is not None and not column.drop:
            self._forbid(
                run,
                self._find_gaps(feature, values),
                "has a NaN or an infinite value, and the model has no fill for it. Fill or remove "
                "such values.",
            )
        if column.is_text:
            return values
        converted = ops.cast(values, dtype)
        if not np.can_cast(own, dtype):
            if "float" in dtype and not (is_exact and "int" in own):
                misfits = ~ops.is_finite(converted)
            else:
                misfits = ops.cast(converted, own) != values
            self._forbid(
                run,
                misfits,
                f"has a value that {dtype}, which the model takes there, cannot hold. Convert the "
                "column, or leave out those rows.",
            )
        return converted

    def _forbid(self, run: list[Column], marks: Any, fault: str) -> None:
        messages = [f'Column "{column.name}" {fault}' for column in run]
        if len(run) > 1:
            self._ops.forbid_by_column(marks, messages)
        else:
            self._ops.forbid(marks, messages[0])


def _make_columns(ops: Ops, prediction: Prediction, values: Any, dropped: Any) -> dict[str, Any]:
    """One added column, from its output, and any that it needs beside it."""
    output = prediction.output
    if prediction.part:
        values = values[:, prediction.part[0] : prediction.part[1]]
    if prediction.class_dtype and output.task == "binary":
        values = ops.cast(values > (0.0 if output.from_logits else 0.5), "int64")
    elif prediction.class_dtype:
        values = ops.argmax(values)
    if not prediction.rank:
        values = ops.reshape(values, (-1,))
    marks = None if dropped is None else _spread_over_rows(ops, dropped, prediction.rank)
    if not prediction.class_dtype:
        nan = ops.constant(np.array(math.nan))
        return {prediction.name: values if marks is None else ops.where(marks, nan, values)}
    classes, spare = class_values(prediction), no_class(prediction)
    if marks is not None and spare is None:
        ops.forbid(
            dropped,
            f'A row has a missing value, and "{prediction.name}" has no value to spare for a row '
            "with no prediction. Fill or remove such rows.",
        )
    elif marks is not None:
        values = ops.where(marks, ops.constant(np.array(len(classes), "int64")), values)
        classes = np.append(classes, np.array(spare, classes.dtype))
    if classes.dtype == object:
        return ops.name_classes(prediction.name, classes, values)
    return {prediction.name: ops.take(ops.constant(classes), values)}


def _spread_over_rows(ops: Ops, marks: Any, rank: int) -> Any:
    """A mark for each row, in a shape that broadcasts over rows of this rank."""
    return ops.reshape(marks, (-1, *[1] * rank))
