"""The columns that `transform` adds, and their values from a model's outputs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array, decode, flat_rows, nested, positions_in_lists
from cerebro.errors import ConfigError
from cerebro.layout import Column
from cerebro.models.signature import Output, Signature

_TEXT = {"str": pa.string(), "bytes": pa.binary()}


@dataclass(frozen=True)
class Prediction:
    """One added column. `part` is its share of an output that serves several labels."""

    name: str
    number: int
    output: Output
    part: tuple[int, int] | None
    class_dtype: str | None  # None in a column of raw outputs

    @property
    def rank(self) -> int:
        shape = self.output.shape if self.part is None else (self.part[1] - self.part[0],)
        if self.class_dtype and self.output.task != "binary":
            return len(shape) - 1
        return 0 if all(length == 1 for length in shape) else len(shape)

    @property
    def arrow_type(self) -> pa.DataType:
        dtype = self.class_dtype or "float64"
        kind = _TEXT.get(dtype) or pa.from_numpy_dtype(np.dtype(dtype))
        for _ in range(self.rank):
            kind = pa.list_(kind)
        return kind

    def of(self, outputs: list[Array]) -> pa.Array:
        """Computes the column's values from all of the model's outputs."""
        values = outputs[self.number]
        if self.part:
            values = flat_rows(values)[:, self.part[0] : self.part[1]]
        if self.class_dtype and self.output.task == "binary":
            values = values > (0.0 if self.output.from_logits else 0.5)
        elif self.class_dtype:
            values = values.argmax(axis=-1)
        dtype, shape = self.class_dtype or "float64", values.shape
        if self.class_dtype and self.output.classes:
            values = np.array(self.output.classes, object)[values.astype("int64")]
        leaves = pa.array(
            values.astype(object if dtype in _TEXT else dtype).ravel(), _TEXT.get(dtype)
        )
        return nested(leaves, shape[0], shape[1 : 1 + self.rank])

    def unpadded(self, values: pa.Array, table: pa.Table) -> pa.Array:
        """Drops from the values of a table's rows the steps that stand for padding."""
        name = self.output.steps_of
        if name is None or not self.rank or not (axes := decode(name, table[name]).axes):
            return values
        own = values.value_lengths().fill_null(0).to_numpy()
        lengths = np.where(axes[0].nulls, own, np.minimum(own, axes[0].lengths))
        kept = values.flatten().filter(positions_in_lists(own) < np.repeat(lengths, own))
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        nulls = np.append(values.is_null().to_numpy(zero_copy_only=False), False)
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32(), nulls), kept)


def list_predictions(signature: Signature, names: list[str] | None = None) -> list[Prediction]:
    """The columns that a model adds. `names` replaces the names of the `__output` columns."""
    if not signature.outputs:
        raise ConfigError(
            "The model has no call method, or none that takes the features alone, so it "
            "cannot predict. Use .keras() or .torch()."
        )
    raw, classes = [], []
    for number, output in enumerate(signature.outputs):
        for label, part in _split_by_label(output, signature):
            raw.append(Prediction(f"{label}__output", number, output, part, None))
            if output.classifies:
                dtype = _find_class_dtype(output, signature.columns.get(label))
                classes.append(Prediction(f"{label}__class", number, output, part, dtype))
    if names is not None:
        if len(names) != len(raw) or len({*names, *(c.name for c in classes)}) < len(raw + classes):
            raise ConfigError(
                "set_output_columns takes a distinct name for each of "
                f"{listed(each.name for each in raw)}; got {names!r}."
            )
        raw = [replace(each, name=name) for name, each in zip(names, raw, strict=True)]
    return sorted(raw + classes, key=lambda each: each.number)


def list_classes(signature: Signature) -> dict[str, list[Any]]:
    """By label, what the units of each output that picks one class stand for."""
    found = {}
    for output in (output for output in signature.outputs if output.classifies):
        units = output.shape[-1] if output.shape else 1
        if units is None or (output.task == "binary" and units > 1):
            continue
        label = signature.columns[output.labels[0]] if len(output.labels) == 1 else None
        kind = bool if label and label.dtype == "bool" and not label.shape else int
        named = output.labels if len(output.labels) == units > 1 else None  # one-hot columns
        classes = output.classes or named or map(kind, range(max(units, 2)))
        found["_".join(output.labels) or output.name] = list(classes)
    return found


def _split_by_label(
    output: Output, signature: Signature
) -> list[tuple[str, tuple[int, int] | None]]:
    widths = [math.prod(signature.columns[label].shape) for label in output.labels]
    if len(widths) < 2 or output.shape != (sum(widths),) or output.task == "categorical":
        return [("_".join(output.labels) or output.name, None)]
    ends = np.cumsum(widths).tolist()
    return [
        (label, (end - width, end))
        for label, width, end in zip(output.labels, widths, ends, strict=True)
    ]


def _find_class_dtype(output: Output, label: Column | None) -> str:
    """The type of a `__class` column: the label's own, unless that is one-hot or Spark lacks it."""
    if label is None or label.outline:
        return "int64"
    if output.task == "categorical" and label.shape and not output.classes:
        return "int64"
    dtype = label.dtype
    return "int64" if dtype.startswith("uint") else "float32" if dtype == "float16" else dtype
