"""Matching a table's columns with a model's inputs and outputs, in any framework."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from cerebro.data.profiling.profiles import column_in, usable_columns
from cerebro.data.tensors import wiring
from cerebro.data.tensors.decoding import missing_error
from cerebro.data.tensors.wiring import Port, Wire, refuse_long_rows
from cerebro.errors import DataError
from cerebro.layout import RECORDS, Column, Layout, column_names
from cerebro.models.labels import LabelWiring, narrow_classes, wire_plain_labels
from cerebro.models.signature import Output, Signature, Task
from cerebro.training.estimator import BaseEstimator


class Binding:
    """Makes a `Signature` in two steps, since a model may have to see inputs to tell its outputs.

    Args:
        floatx: The type of labels and weights that are real numbers.
        transformed: Whether a user's function stands between the rows and the model, so that
            columns need not fit the model as they are.
        class_loss: What the framework calls its cross-entropy over class numbers, for messages.
        takes_records: Whether a user's function is handed the rows as Python's own values.
        looks_up: Whether the model has an embedding or another lookup of ids.
    """

    def __init__(
        self,
        estimator: BaseEstimator,
        layout: Layout,
        floatx: str = "float32",
        transformed: bool = False,
        class_loss: str = '"sparse_categorical_crossentropy"',
        takes_records: bool = False,
        looks_up: bool = False,
    ) -> None:
        self.features = estimator.feature_columns or layout.features
        self._labels = layout.labels if estimator.label_columns is None else estimator.label_columns
        self._row_filter, self._filtered = estimator.row_filter, estimator.row_filter is not None
        self._floatx, self._strict, self._class_loss = floatx, not transformed, class_loss
        self._weights = self._wire_weights(estimator.sample_weight_column, layout)
        names = column_names(self.features, self._labels, *(w.columns for w in self._weights))
        self._columns = usable_columns(layout, names, self._filtered)
        self._truncates, self._looks_up = estimator.truncate, looks_up
        self._withhold_fills_from_labels(layout.rows)
        if not takes_records:
            refuse_records(self._columns.values())
        self._inputs: list[Wire] = []
        self._nesting: Any = None

    def inputs(self, ports: Sequence[Port], nesting: Any) -> Signature:
        """Wires the inputs. The signature has no outputs, and takes the labels as they are.

        `nesting` is how the model takes its inputs, with each port's number as a leaf.
        """
        groups = wiring.route(self.features, ports, self._columns, "input")
        for group, port in zip(groups, ports, strict=True):
            self._read_times(group, port)
        self._nesting = nesting
        self._inputs = [
            wiring.wire_input(group, port, self._columns, self._strict, self._filtered)
            for group, port in zip(groups, ports, strict=True)
        ]
        if self._looks_up:
            self._inputs = [replace(w, may_be_ids="float" in w.dtype or None) for w in self._inputs]
        labels, first = self._labels, len(self._inputs)
        if len(labels) > 1 and not isinstance(labels, dict) and self._has_text(labels):
            labels = {name: (name,) for name in labels}  # text cannot stand beside another column
        if isinstance(labels, dict):
            wires = [wire_plain_labels(group, self._columns) for group in labels.values()]
            return self._make_signature(wires, {key: first + n for n, key in enumerate(labels)}, [])
        wires = [wire_plain_labels(labels, self._columns)] if labels else []
        return self._make_signature(wires, first if labels else None, [])

    def outputs(
        self,
        ports: Sequence[Port],
        losses: Sequence[Output | None],
        nested: Callable[[list[int | None]], Any],
    ) -> Signature:
        """Adds the outputs, and converts the labels to what each output's loss takes.

        Args:
            losses: For each port, the output as its loss sees it, or None if it has no loss.
            nested: From each port's wire of labels, if any, to how the model takes its labels.
        """
        # An output that has no loss needs no label, unless the labels are enough for all.
        scored = [number for number, loss in enumerate(losses) if loss is not None]
        if not scored or len(self._labels) >= len(ports):
            scored = list(range(len(ports)))
        routed: dict[int, tuple[str, ...]] = {}
        if self._labels:
            groups = wiring.route(self._labels, [ports[n] for n in scored], self._columns, "output")
            routed = dict(zip(scored, groups, strict=True))
        outputs, wires, numbers = [], list[Wire](), list[int | None]()
        for number, (port, loss) in enumerate(zip(ports, losses, strict=True)):
            output = replace(loss or describe_output(port), labels=routed.get(number, ()))
            numbers.append(len(self._inputs) + len(wires) if output.labels else None)
            if output.labels:
                wire, output = self._wire_labels(output, port)
                wires.append(wire)
            outputs.append(output)
        return self._make_signature(wires, nested(numbers) if routed else None, outputs)

    def _withhold_fills_from_labels(self, rows: int) -> None:
        """A number that fills all columns is meant for features. It must not invent labels."""
        for name in set(column_names(self._labels)).difference(column_names(self.features)):
            if (column := self._columns[name]).fills_all:
                self._columns[name] = replace(column, fill=None)
                if column.missing and not self._filtered:
                    raise missing_error(name, column.missing, rows)

    def _settle_cutting(self, wire: Wire) -> Wire:
        """Has the wire cut long rows if that was asked for, and otherwise refuses any."""
        column = self._columns[wire.columns[0]]
        if self._truncates and any(self._columns[name].ragged for name in wire.columns):
            return replace(wire, truncates=True)
        if wire.padded_to and not self._filtered:
            refuse_long_rows(column.name, column.shape, wire.padded_to)
        return wire

    def _read_times(self, names: Sequence[str], port: Port) -> None:
        """Takes text that spells dates, as in a CSV, for those, where it could not go as text."""
        has_numbers = not all(self._columns[name].is_text for name in names)
        if has_numbers or (self._strict and port.dtype not in (None, "string")):
            for name in names:
                self._columns[name] = self._columns[name].as_time or self._columns[name]

    def _has_text(self, names: Sequence[str]) -> bool:
        return any(self._columns[name].is_text for name in names)

    def _find_paired_input(self, label: Column) -> Wire | None:
        """The input that has an item for each of a ragged label's, as words have for tags."""
        lone = (wire for wire in self._inputs if wire.padded_to)
        return next((w for w in lone if label.pairs_with(self._columns[w.columns[0]])), None)

    def _find_input_of_length(self, steps: int) -> Wire | None:
        """The ragged input whose steps an output seems to follow, though its labels do not."""
        lone = (w for w in self._inputs if w.padded_to and 0 in self._columns[w.columns[0]].ragged)
        return next((wire for wire in lone if wire.shape[0] == steps), None)

    def _wire_labels(self, output: Output, port: Port) -> tuple[Wire, Output]:
        """The wire of an output's labels, and the output with what they tell of it."""
        chosen = [self._columns[name] for name in output.labels]
        if self._strict and port.image and wiring.holds_files(chosen) and not chosen[0].classes:
            if output.task == "binary":
                is_mask = chosen[0].name not in column_names(self.features)
                image = replace(port.image.as_fractions(), is_mask=is_mask or None)
                port = replace(port, image=image)
            if output.task not in ("sparse", "categorical"):
                wire = wiring.wire_images(chosen[0], replace(port, dtype=self._floatx))
                return wire, replace(output, task="elementwise")
        paired = self._find_paired_input(chosen[0])
        steps = paired.padded_to[0] if paired and paired.padded_to else None
        kept = narrow_classes(output, self._columns, self._row_filter)
        rules = self._strict, self._filtered, self._floatx, self._class_loss
        wire = LabelWiring(output, kept, *rules).wire(steps)
        output = replace(output, classes=wire.classes)
        if not wire.masked:
            return wire, output
        output = replace(output, padded_axes=max(chosen[0].ragged) + 1)
        if paired and steps == wire.shape[0]:
            return wire, replace(output, steps_of=paired.columns[0])
        if self._strict and (followed := self._find_input_of_length(wire.shape[0])):
            return wire, replace(output, steps_of=followed.columns[0])  # reading names the rows
        warnings.warn(
            f'No feature has rows as long as those of the label "{chosen[0].name}", so transform '
            f'cannot tell where a row ends, and gives every step of the output "{output.name}".',
            stacklevel=1,
        )
        return wire, output

    def _make_signature(self, labels: list[Wire], nesting: Any, outputs: list[Output]) -> Signature:
        """The signature, with these wires of labels.

        Its columns lack what only binding needs, which may be large, or private.
        """
        wires = (*self._inputs, *labels, *(self._pad_weights(w, labels) for w in self._weights))
        wires = tuple(map(self._settle_cutting, wires))
        lean = {name: replace(c, classes=None, example=None) for name, c in self._columns.items()}
        weights = len(wires) - 1 if self._weights else None
        transformed = not self._strict
        return Signature(wires, self._nesting, nesting, tuple(outputs), lean, transformed, weights)

    def _wire_weights(self, name: str | None, layout: Layout) -> list[Wire]:
        if name is None:
            return []
        column = column_in(layout, name)
        if column.is_text or column.time or (column.low < 0 and not self._filtered):
            found = "text" if column.is_text else "times" if column.time else f"{column.low:g}"
            raise DataError(
                f'sample_weight_column "{name}" holds {found}, but a weight is a number from 0.'
            )
        shape = () if column.shape == (1,) else column.shape
        return [Wire((name,), shape, self._floatx, bounds=(0, math.inf))]

    def _pad_weights(self, weights: Wire, labels: list[Wire]) -> Wire:
        """The wire of weights. Ragged ones are padded with 0, as far as their labels are."""
        column = self._columns[weights.columns[0]]
        if not column.ragged:
            return weights
        if not labels or not all(column.pairs_with(self._columns[w.columns[0]]) for w in labels):
            raise DataError(
                f'sample_weight_column "{column.name}" has rows of different lengths, which are '
                "not those of the labels. Give one weight for each row, or one for each label."
            )
        shape = (labels[0].shape[0], *column.shape[1:])
        return replace(weights, shape=shape, padded_to=shape)


def refuse_records(columns: Iterable[Column]) -> None:
    for column in columns:
        if column.dtype == RECORDS:
            raise DataError(
                f'Column "{column.name}" holds records, or values of several types, but a model '
                "takes tensors. Give each field a column of its own, with one type; or in PyTorch, "
                "convert them in a collate_fn."
            )


def describe_output(
    port: Port, task: Task = "other", from_logits: bool = False, ignores: bool = False
) -> Output:
    """A port under a loss for that task, before it has its labels."""
    return Output(port.name, port.shape or (), (), task, from_logits, ignores)
