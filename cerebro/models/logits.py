"""Telling a vocabulary's logits from other outputs, as too large to hold for all rows."""

import math
from collections.abc import Iterable, Sequence

from cerebro.errors import ConfigError
from cerebro.layout import column_names
from cerebro.models.signature import Signature

LEAST_WORDS = 5000
MOST_LOGITS = 1 << 25
"""How many logits of a vocabulary may be held at once, beside those of one batch."""

Shape = Sequence[int | None]


def count_logits(signature: Signature, shapes: Iterable[Shape] | None = None) -> int:
    """Counts the numbers in one row's outputs that score `LEAST_WORDS` or more at each step.

    Outputs for labels with fractions are no logits. `shapes` stand in for the signature's own.
    """
    wires = signature.wires[len(signature.input_wires) : signature.weights]
    labels = map(signature.columns.__getitem__, column_names(*(wire.columns for wire in wires)))
    if any("float" in label.dtype and not label.whole for label in labels):
        return 0
    shapes = [output.shape for output in signature.outputs] if shapes is None else shapes
    longest = max((c.shape[0] for c in signature.columns.values() if 0 in c.ragged), default=1)
    wide = (shape for shape in shapes if len(shape) == 2 and (shape[1] or 0) >= LEAST_WORDS)
    return sum(math.prod(size or longest for size in shape) for shape in wide)


def require_few_logits(
    holder: str, per_row: int, rows: int, fix: str, most: int = MOST_LOGITS
) -> None:
    if per_row * rows > most:
        raise ConfigError(
            f"{holder} would hold a whole vocabulary's logits for each token of {rows:,} rows, "
            f"which is about {per_row * rows * 4 / 1e9:,.1f} GB. {fix}"
        )
