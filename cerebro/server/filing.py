"""A job as the server keeps it, beside its search's journal."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from cerebro.errors import StoreError
from cerebro.storage.formats import require_format
from cerebro.storage.search_folder import SearchFolder

FILE = "job.json"
FORMAT = 1
MARK = "submitted"
"""The key in a search's fingerprint that says which filing it came from."""


@dataclass(frozen=True)
class Filing:
    """It holds only what a journal cannot: the job, and what happened while there was no driver.

    Attributes:
        order: The request's body.
        home: The folder at which its relative paths start.
        halted: What its user asked for before the search had begun, or while it was not running.
        error: Why its latest run broke off. That holds while the journal has `error_after` events.
    """

    order: dict[str, Any]
    home: str
    submitted_at: float
    halted: Literal["paused", "stopped"] | None = None
    error: str | None = None
    error_after: int = 0

    @property
    def mark(self) -> str:
        return repr(self.submitted_at)

    @classmethod
    def read(cls, folder: SearchFolder) -> "Filing | None":
        path = folder.path(FILE)
        content = folder.store.read_if_present(path)
        if content is None:
            return None
        try:
            fields = json.loads(content)
            require_format(path, fields.pop("format"), FORMAT)
            return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StoreError(f"{path} cannot be read: {error}.") from error

    def write(self, folder: SearchFolder) -> None:
        folder.write(FILE, json.dumps({"format": FORMAT, **asdict(self)}).encode())
