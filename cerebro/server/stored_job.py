"""A job as the server keeps it, beside its search's journal."""

import copy
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from cerebro.credentials import hide_credentials
from cerebro.errors import Damaged
from cerebro.storage.addresses import is_uri
from cerebro.storage.formats import dump_header, load_header, require_known
from cerebro.storage.search_folder import SearchFolder

FILE = "job.json"
MARK = "submitted"
"""The key in a search's fingerprint that says which submission it came from."""

_REVISIONS = "job.revisions"
_ADDRESSES = [
    ("data", "path"),
    ("data", "validation_data"),
    ("backend", "master"),
    ("backend", "address"),
    ("mlflow", "tracking_uri"),
]


@dataclass(frozen=True)
class StoredJob:
    """A submitted job, with what its journal cannot say: what happened while it had no driver.

    Attributes:
        order: The request's body. It is stored without its credentials.
        home: The folder at which its relative paths start.
        halted: What its user asked for before the search had begun, or while it was not running.
        error: Why its latest run broke off. It applies while the journal has `error_after` events.
        request: Equal for a submission and its repeats, if it had an idempotency key.
    """

    order: dict[str, Any]
    home: str
    submitted_at: float
    halted: Literal["paused", "stopped"] | None = None
    error: str | None = None
    error_after: int = 0
    request: str | None = None

    @property
    def mark(self) -> str:
        """What tells this submission from others of the same name: the value under `MARK`."""
        return repr(self.submitted_at)

    @classmethod
    def read(cls, folder: SearchFolder) -> "StoredJob | None":
        """The latest revision. One whose upload was cut short was not accepted, and is skipped."""
        for path in map(folder.path, reversed([FILE, *_revisions(folder)])):
            content = folder.store.read_if_present(path)
            if content is not None and (content.endswith(b"}") or path == folder.path(FILE)):
                stored = load_header(path, content)
                stored.pop("format", None)
                require_known(path, stored, (field.name for field in fields(cls)))
                try:
                    return cls(**stored)
                except TypeError as error:
                    raise Damaged(f"{path} is damaged: {error}.") from error
        return None

    def write(self, folder: SearchFolder) -> None:
        """Store a revision as a new file: a failed upload can empty the one that it replaces."""
        file = f"{_REVISIONS}/{len(_revisions(folder)):08d}.json" if folder.exists(FILE) else FILE
        order, error = map_addresses(hide_credentials, self.order), hide_credentials(self.error)
        folder.write(file, dump_header(asdict(self) | {"order": order, "error": error}))


def map_addresses(change: Callable[[str], str], order: dict[str, Any]) -> dict[str, Any]:
    """Copy a job's body, and apply `change` to each URI that may hold credentials."""
    order = copy.deepcopy(order)
    for table, key in _ADDRESSES:
        address = (order.get(table) or {}).get(key)
        if address and is_uri(address):
            order[table][key] = change(address)
    return order


def _revisions(folder: SearchFolder) -> list[str]:
    names = folder.store.files(folder.path(_REVISIONS))
    return [f"{_REVISIONS}/{name}" for name in names if re.fullmatch(r"\d{8}\.json", name)]
