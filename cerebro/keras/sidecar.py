"""The part of a checkpoint that only training reads."""

import pickle
from dataclasses import dataclass, field
from typing import Any

from cerebro.keras.edits import Flags
from cerebro.storage.formats import require_format, require_known

FORMAT = 1


@dataclass
class Progress:
    """Where a trial stands within `fit`."""

    tally: Any = None
    batches: int = 0  # in this pass
    checksum: int = 0  # of the rows in this pass
    logs: dict[str, Any] = field(default_factory=dict)  # the latest epoch's, by Keras's names
    stop: bool = False
    stale: bool = True  # the weights are not those that were last validated


@dataclass
class Sidecar:
    """It is stored as a dict of its fields, so their names are the format, and no class's is."""

    progress: Progress
    metrics: list[Any]
    edits: list[bytes]
    flags: Flags
    optimizers: list[str]
    callbacks: bytes | None

    def dumps(self) -> bytes:
        return pickle.dumps({**vars(self), "progress": vars(self.progress), "format": FORMAT})

    @classmethod
    def loads(cls, content: bytes) -> "Sidecar":
        fields = pickle.loads(content)
        require_format("A trial's checkpoint", fields.pop("format"), FORMAT)
        known = [*cls.__annotations__, *Progress.__annotations__]
        require_known("A trial's checkpoint", [*fields, *fields["progress"]], known)
        return cls(Progress(**fields.pop("progress")), **fields)
