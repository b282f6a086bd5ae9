"""Reading a trial's labels alone, to notice a split on which no score can mean anything."""

import math
import warnings
from collections.abc import Iterator

import numpy as np

from cerebro.checks import listed
from cerebro.data.loading.loader import DataLoader
from cerebro.data.tensors.decoding import Array
from cerebro.data.tensors.view import View
from cerebro.data.tensors.wiring import Wire
from cerebro.layout import SplitName
from cerebro.models.signature import Signature

_SIDES: dict[SplitName, str] = {"train": "training", "val": "validation"}


def warn_of_absent_classes(
    signature: Signature, view: View, loader: DataLoader, fold: int | None
) -> None:
    """Warns of each class that the training rows or the validation rows lack."""
    for wire in _find_class_wires(signature, loader):
        column = loader.layout.columns[wire.columns[0]]
        by_unit = len(wire.shape) == 1 and wire.shape[0] > 1
        known = len(column.classes or ()) if len(wire.columns) == 1 else 2
        count = wire.shape[0] if by_unit and not wire.one_hot else known
        labels = View((wire,), view.columns, view.row_filter)
        seen = {s: _collect_classes(loader.scan(labels, s), by_unit, count) for s in _SIDES}
        everywhere = seen["train"] | seen["val"]
        of_fold = "" if fold is None else " of a fold"
        for split, own in seen.items():
            absent = sorted(everywhere - own)
            if own and absent:
                names = [wire.classes[number] for number in absent] if wire.classes else absent
                warnings.warn(
                    f"The {_SIDES[split]} rows{of_fold} have no row of class {listed(names, 10)} "
                    f"in {listed(wire.columns, 3)}, so the scores may mean little. Split at "
                    f'other rows; if not by time, stratify="{column.name}" helps.',
                    stacklevel=1,
                )
        if len(everywhere) == 1 and not by_unit:
            warnings.warn(
                f'All rows have the same class in "{column.name}", so no score can mean anything.',
                stacklevel=1,
            )


def _find_class_wires(signature: Signature, loader: DataLoader) -> Iterator[Wire]:
    """Finds the wires that have one class a row, for an output that classifies."""
    classified = {output.labels for output in signature.outputs if output.classifies}
    for number, wire in enumerate(signature.wires):
        if number < len(signature.input_wires) or number == signature.weights or wire.lengths:
            continue
        column = loader.layout.columns[wire.columns[0]]
        one_a_row = math.prod(wire.shape) == 1 or wire.one_hot or column.high <= 1
        is_flat = len(wire.shape) < 2 and not column.ragged
        if wire.columns in classified and column.classes and one_a_row and is_flat:
            yield wire


def _collect_classes(blocks: Iterator[list[Array]], by_unit: bool, count: int) -> set[int]:
    """Collects classes until it has `count` of them, which most often takes one block."""
    seen: set[int] = set()
    for (labels,) in blocks:
        found = np.flatnonzero(labels.any(axis=0)) if by_unit else np.unique(labels)
        seen.update(map(int, found))
        if len(seen) >= count:
            break
    return seen
