"""The columns that an export takes and returns, in any framework."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cerebro.checks import listed
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.times import UNITS
from cerebro.errors import ConfigError
from cerebro.layout import Column
from cerebro.models.artifact import ModelArtifact
from cerebro.models.predictions import Prediction, list_classes, list_predictions
from cerebro.models.signature import Signature

DESCRIPTION_FILE = "cerebro.json"
"""Within an export. It is for its users, and also tells an export from any other file."""

LoadedExport = Callable[[dict[str, Array]], dict[str, Array]]
"""A written export, as a function from columns to columns. It takes text as arrays of objects."""


@dataclass(frozen=True)
class Feature:
    """A column as an export takes it.

    A tensor has no null. So where training filled or dropped gaps, integers and booleans come as
    float64, with NaN for a gap, and empty text is a gap. Nor has it dates, which come as days.
    """

    column: Column
    dtype: str  # NumPy's name, or "str" or "bytes"
    gap: float | str | None  # what stands for a missing value; None if nothing can

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A row's, with None for each ragged axis."""
        sizes = enumerate(self.column.shape)
        return tuple(None if axis in self.column.ragged else size for axis, size in sizes)

    def description(self) -> dict[str, Any]:
        unit = {"unit": UNITS[self.column.time]} if self.column.time else {}
        return {"dtype": self.dtype, "shape": self.shape} | unit


@dataclass(frozen=True)
class Interface:
    """What one export takes and returns. It has a signature and a weight for each member."""

    trial: int
    features: list[Feature]
    predictions: list[Prediction]
    signatures: list[Signature]
    weights: tuple[float, ...]

    @classmethod
    def of(cls, artifact: ModelArtifact, output_columns: list[str] | None) -> "Interface":
        signatures = artifact.signatures
        if artifact.card.stateful:
            raise refusal(
                artifact.trial,
                "it is stateful, so a row's prediction depends on the batches before it. Ship the "
                "network that .keras() gives, and feed it whole batches in order.",
            )
        if images := signatures[0].image_columns:
            raise refusal(
                artifact.trial,
                f"Pillow decodes the images in {listed(images)}, and an export cannot hold it. "
                "Ship the network, as .keras() or .torch() gives it, and feed it pixels; or in "
                "Keras, decode the files in a transformation_fn, with tf.io.",
            )
        features = [
            _make_feature(artifact.trial, [each.columns[name].raw for each in signatures])
            for name in signatures[0].input_columns
        ]
        predictions = list_predictions(signatures[0], output_columns)
        for each in predictions:
            if each.class_dtype and each.output.task != "binary" and not each.output.shape[-1]:
                raise refusal(
                    artifact.trial,
                    f'the output "{each.output.name}" leaves its number of classes open. Give its '
                    "last layer a fixed size.",
                )
        return cls(artifact.trial, features, predictions, signatures, artifact.weights)

    @property
    def coded_texts(self) -> list[str]:
        """The features that are text, and that the network takes as codes."""
        encodings = self.signatures[0].encodings
        return [name for name, each in encodings.items() if each.source.dtype == "str"]

    def description(self) -> dict[str, Any]:
        """The content of the `DESCRIPTION_FILE`."""
        classes = list_classes(self.signatures[0]).items()
        return {
            "inputs": {feature.name: feature.description() for feature in self.features},
            "outputs": [prediction.name for prediction in self.predictions],
            "classes": {label: [*map(as_json, values)] for label, values in classes},
        }


def describe_network(signatures: Sequence[Signature], weights: Sequence[float] = (1.0,)) -> str:
    """Describes, as JSON, the steps around a file that has the network alone."""
    inputs = [wire.columns for wire in signatures[0].input_wires if not wire.lengths]
    fills = []
    for signature in signatures:
        fills.append({c.name: c.fill for c in signature.features if c.fill is not None})
    description = {"inputs": inputs, "classes": list_classes(signatures[0]), "fills": fills}
    if encodings := signatures[0].encodings.items():
        description["categorical"] = {n: e.vocabulary for n, e in encodings if e.vocabulary}
        description["standardize"] = {
            name: {"mean": e.mean, "deviation": e.deviation} for name, e in encodings if e.mean
        }
    shares = [weight / sum(weights) for weight in weights]
    return json.dumps(description | {"weights": shares}, default=as_json)


def class_values(prediction: Prediction) -> Array:
    """What a `__class` column holds for each class number."""
    output, text = prediction.output, prediction.class_dtype in ("str", "bytes")
    count = 2 if output.task == "binary" else output.shape[-1] or 0
    return np.array(output.classes or range(count), object).astype(
        object if text else prediction.class_dtype
    )


def no_class(prediction: Prediction) -> Any:
    """What a `__class` column holds for a dropped row; None if its type has no value to spare."""
    values = class_values(prediction)
    if values.dtype.kind == "f":
        return math.nan
    if values.dtype.kind == "i":
        below = min(int(values.min()), 0) - 1
        return below if below >= np.iinfo(values.dtype).min else None
    return "" if values.dtype == object and all(values) else None


def refusal(trial: int, why: str) -> ConfigError:
    return ConfigError(f"Trial {trial}'s model cannot be exported: {why}")


def gist(error: Exception) -> str:
    """The start of another library's error, on one line, and without a traceback within it."""
    text = re.split(r"\n\s*(?=\w+Error: )", f"{type(error).__name__}: {error}")[-1]
    return " ".join(text.split())[:400].rstrip(".")


def _make_feature(trial: int, by_member: Sequence[Column]) -> Feature:
    column = by_member[0]
    has_gaps = any(c.missing and (c.drop or c.fill is not None) for c in by_member)
    if column.is_text:
        if has_gaps and column.ragged:
            raise refusal(
                trial,
                f'column "{column.name}" is ragged text with missing values, and a tensor could '
                "not tell those from its padding. Fill them before the search.",
            )
        return Feature(column, column.dtype, "" if has_gaps else None)
    dtype = np.result_type(*(each.dtype for each in by_member))
    if dtype.kind == "f":
        return Feature(column, dtype.name, math.nan)
    if has_gaps and max(-column.low, column.high) > 2**53:
        raise refusal(
            trial,
            f'column "{column.name}" has missing values, for which a tensor of integers has no '
            "place, and values too large for float64. Fill them before the search.",
        )
    return Feature(column, "float64", math.nan) if has_gaps else Feature(column, dtype.name, None)


def as_json(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
