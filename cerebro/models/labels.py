"""Turning label columns into what an output's loss takes, or saying why they cannot be."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.profiling.profiles import LONGEST_CLASS, MAX_CLASS_BYTES, MAX_CLASSES
from cerebro.data.tensors import wiring
from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError, DataError
from cerebro.layout import Column
from cerebro.models.signature import Output, Signature


def wire_plain_labels(names: tuple[str, ...], columns: Mapping[str, Column]) -> Wire:
    """Wires the labels as they are, except that text classes are numbered."""
    chosen, shape = [columns[name] for name in names], wiring.natural_shape(names, columns)
    text = [column for column in chosen if column.is_text]
    if text and len(chosen) > 1:
        raise DataError(
            f'The label "{text[0].name}" is text, so it needs an output of its own; it has to '
            f"share one among {listed(names)}."
        )
    if text and text[0].classes is not None:
        return Wire(names, shape, "int64", classes=text[0].classes)
    return Wire(names, shape, wiring.natural_dtype(chosen))


def narrow_classes(
    output: Output, columns: Mapping[str, Column], row_filter: Any
) -> dict[str, Column]:
    """Returns `columns`, with the label's classes cut to those that the filter keeps.

    That is done only if the filter is on the label alone, and leaves a class for each unit.
    """
    column = columns[output.labels[0]]
    if row_filter is not None and column.classes and output.shape:
        with suppress(pa.ArrowException):
            kept = pa.table({column.name: column.classes}).filter(row_filter)[column.name]
            if len(kept) == _count_classes(output):
                classes = tuple(sorted(kept.to_pylist()))
                low, high = (0, 0) if column.is_text else (classes[0], classes[-1])
                column = replace(column, classes=classes, low=low, high=high)
    return {**columns, column.name: column}


def no_labels_error(signature: Signature, exception: str) -> ConfigError:
    """The error for a loss that has failed without labels. `exception` is what can do without."""
    return ConfigError(
        "label_columns is empty, but the loss compares the model's output with labels. For an "
        "autoencoder, name the features as the labels too: "
        f"label_columns={signature.input_columns!r:.200}. Only {exception} needs none."
    )


@dataclass
class LabelWiring:
    """Wires one output's labels, in the form that its loss takes.

    Attributes:
        strict: False if a user's function may change the labels before the loss gets them.
        filtered: Whether a filter leaves rows out, so that labels are checked only as read.
        floatx: The type of labels that are real numbers.
        class_loss: What the framework calls its cross-entropy over class numbers, for messages.
    """

    output: Output
    columns: Mapping[str, Column]
    strict: bool
    filtered: bool
    floatx: str
    class_loss: str

    def __post_init__(self) -> None:
        self._chosen = [self.columns[name] for name in self.output.labels]
        self._low = min(column.low for column in self._chosen)
        self._high = max(column.high for column in self._chosen)
        self._subject = f"The labels in {listed(self.output.labels)}"
        self._loss = f"a {'binary ' * (self.output.task == 'binary')}cross-entropy"

    def wire(self, steps: int | None = None) -> Wire:
        """Makes the wire. `steps` is the padded length of a feature that pairs with the labels."""
        output, plain = self.output, wire_plain_labels(self.output.labels, self.columns)
        if self.strict:
            self._refuse_text(plain)
        if any(column.ragged for column in self._chosen):
            plain = self._pad(plain, steps)
        if not self.strict:
            return self._number(plain) if plain.classes and output.classifies else plain
        # A (n,) label against a (n, 1) output would broadcast to (n, n) in a user's own loss.
        shape = wiring.fitted_shape(plain.shape, output.shape)
        if plain.masked and shape and shape[0] != plain.shape[0]:  # steps never fold together
            shape = None
        if output.task == "sparse" or (output.task == "categorical" and shape is None):
            return self._wire_class_numbers(plain)
        if output.task == "other" and (shape is None or plain.classes):
            return replace(plain, shape=shape or plain.shape)
        if shape is None:
            hint = "" if plain.shape else f" For classes, use {self.class_loss}."
            raise DataError(
                f"{self._subject} have shape {plain.shape or (1,)}, but the output "
                f'"{output.name}" has shape {output.shape}. Resize the last layer, or change '
                f"label_columns.{hint}"
            )
        wire = replace(plain, shape=shape, dtype=self.floatx)
        for column in () if output.classifies else self._chosen:
            wiring.refuse_blurred(column, wire.dtype, "Subtract a constant from it.")
        return self._wire_chances(wire) if output.classifies else wire

    def _refuse_text(self, plain: Wire) -> None:
        if plain.dtype == "string" or (plain.classes and self.output.task == "elementwise"):
            example = f", such as {self._chosen[0].example}" if self._chosen[0].example else ""
            if plain.classes is None and self.output.classifies:
                raise DataError(
                    f"{self._subject} are text{example}, and are too many or too long to be "
                    f"classes. The limits are {MAX_CLASSES:,} classes, {LONGEST_CLASS} characters "
                    f"in a name, and {MAX_CLASS_BYTES:,} in all. Number them from 0 yourself."
                )
            raise DataError(
                f"{self._subject} are text{example}, and so are not numbers. Correct the values; "
                "or, for classes, use a cross-entropy loss."
            )

    def _wire_chances(self, wire: Wire) -> Wire:
        """Wires labels that have the output's shape, and must lie from 0 to 1."""
        outside = self._low < 0 or self._high > 1
        if wire.classes or (outside and self.output.task == "binary" and self._are_names()):
            return self._number(wire)
        if outside and not self.filtered:
            raise DataError(
                f"{self._subject} run from {self._low:g} to {self._high:g}, but {self._loss} "
                f"takes labels from 0 to 1. Recode them, or use class numbers under "
                f"{self.class_loss}."
            )
        return replace(wire, bounds=(0, 1))

    def _wire_class_numbers(self, plain: Wire) -> Wire:
        output = self.output
        shape = wiring.fitted_shape(plain.shape, output.shape[:-1])
        if shape is None or (output.task == "categorical" and output.shape[-1] is None):
            needs = "class numbers. One-hot labels need the output's shape, and a loss for them"
            if output.task == "categorical":
                needs = "classes, or one-hot rows of that shape. Resize the last layer"
            raise DataError(
                f"{self._subject} have shape {plain.shape}, but {self._loss} over the output "
                f'"{output.name}" {output.shape} takes {needs}.'
            )
        wire, units = replace(plain, shape=shape, dtype="int64"), output.shape[-1] or math.inf
        if output.task == "categorical":
            wire = replace(wire, shape=(*shape, int(units)), dtype=self.floatx, one_hot=True)
        outside = (self._low < 0 or self._high >= units) and not output.ignores
        if plain.classes or (outside and self._are_names()):
            return self._number(wire)
        if (outside or not all(column.whole for column in self._chosen)) and not self.filtered:
            raise DataError(
                f"{self._subject} run from {self._low:g} to {self._high:g}, but the output "
                f'"{output.name}" has {units} classes, so they must be integers from 0 to '
                f"{units - 1}. Renumber the labels, or resize the last layer."
            )
        return wire if output.ignores else replace(wire, bounds=(0, units - 1))

    def _are_names(self) -> bool:
        """Whether numbers such as 3 to 8 name classes: the output has exactly one unit for each."""
        classes = self._chosen[0].classes or ()
        return len(self._chosen) == 1 and len(classes) == _count_classes(self.output)

    def _number(self, wire: Wire) -> Wire:
        """Has the wire give each label's place among the column's classes."""
        output, column = self.output, self._chosen[0]
        classes: tuple[Any, ...] = column.classes or ()
        if len(classes) != _count_classes(output):
            raise DataError(
                f"{self._subject} have {len(classes):,} classes in the whole table "
                f'({listed(classes, 10)}), but the output "{output.name}" {output.shape} has '
                f"{_count_classes(output)} under {self._loss}. Give the last layer a unit for "
                f"each class, with {self.class_loss}."
            )
        if not column.is_text:
            warnings.warn(
                f"{self._subject} are {listed(classes, 10)}, so the model's classes 0, 1, ... "
                "stand for those, in that order. transform gives the labels themselves.",
                stacklevel=1,
            )
        return replace(wire, classes=classes)

    def _pad(self, plain: Wire, steps: int | None) -> Wire:
        """Wires ragged labels. They are `masked` if there is one for each of the output's steps.

        Others, such as sets of classes, only the user's own loss or function can make sense of.
        """
        output, column, strict = self.output, self._chosen[0], self.strict
        room = output.shape[:-1] if len(column.shape) < len(output.shape) else output.shape
        loss_pads = output.task == "other" and output.ignores  # as CTC does, whose blank is 0
        is_paired = steps is not None and not loss_pads and room[:1] in [(steps,), (None,)]
        is_stepwise = is_paired or (output.task != "other" and len(output.shape) > 1)
        if is_stepwise and len(output.labels) == 1 and plain.dtype != "string":
            wanted = (room[0] or steps, *room[1:]) if strict or steps else None
            shape = wiring.padded_shape(column, wanted) or column.shape
            # Among amounts that reach below it, -100 is a value, so only NaN can mark padding.
            are_amounts = not output.classifies and column.low < wiring.PADDING
            may_be_scaled = not strict and output.task == "elementwise"  # which NaN survives
            dtype = self.floatx if are_amounts or may_be_scaled else plain.dtype
            return replace(plain, shape=shape, dtype=dtype, padded_to=shape, masked=True)
        if strict and (len(output.labels) > 1 or output.task != "other"):
            raise DataError(
                f'{self._subject} have rows of different lengths, but the output "{output.name}" '
                f"has shape {output.shape}. Give every row that shape; for sets of classes, as 0s "
                "and 1s."
            )
        if not loss_pads:
            warnings.warn(
                f"{self._subject} have rows of different lengths, which do not pair with the "
                f'steps of the output "{output.name}". They are padded with 0, which your own '
                "code must ignore.",
                stacklevel=1,
            )
        return plain


def _count_classes(output: Output) -> int | None:
    return 2 if output.task == "binary" else output.shape[-1]
