"""The part of a checkpoint that is not variables, and that only training reads."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from cerebro.storage.formats import require_format, require_known

FORMAT = 3

Extras = dict[str, Any]
"""A framework's own part of a sidecar. It has no keys named "progress" or "format"."""


@dataclass
class Progress:
    """Where a trial stands within its training."""

    tally: Any = None  # the framework's running totals of this pass
    batches: int = 0  # in this pass
    steps: int = 0  # that its hops have reported
    checksum: int = 0  # of the rows in this pass
    logs: dict[str, Any] = field(default_factory=dict)  # the latest epoch's, as hooks see them
    stop: bool = False
    stale: bool = True  # the model is not the one that was last validated
    predicted: dict[int, Any] = field(default_factory=dict)  # for a Scorer, by partition
    first_predictions: dict[int, bytes] = field(default_factory=dict)  # to keep, by partition
    label_counts: dict[int, tuple[int, ...]] = field(
        default_factory=dict
    )  # by validation partition
    epoch_weights: list[str] = field(default_factory=list)  # checksums, if it has callbacks
    hook_scores: list[tuple[Any, float]] = field(default_factory=list)  # after weights' checksums


@dataclass
class Sidecar:
    """A trial's progress and extras. It is stored as a dict, so the format names no class.

    Attributes:
        is_earlier: Whether it is of an earlier format, which only a fresh build can be given.
    """

    progress: Progress
    extras: Extras
    is_earlier: bool = False

    def dumps(self) -> bytes:
        return pickle.dumps({**self.extras, "progress": vars(self.progress), "format": FORMAT})

    @classmethod
    def loads(cls, content: bytes) -> "Sidecar":
        fields = pickle.loads(content)
        number = fields.pop("format")
        require_format("A trial's checkpoint", number, FORMAT)
        progress = fields.pop("progress")
        require_known("A trial's checkpoint", progress, Progress.__annotations__)
        return cls(Progress(**progress), fields, number < FORMAT)
