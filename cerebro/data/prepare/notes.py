"""What reading a remote store's data has shown, kept so that no later search must fetch it."""

import hashlib
from contextlib import AbstractContextManager, suppress
from typing import Any

import cerebro
from cerebro.errors import StoreError
from cerebro.storage.formats import dump_header, load_header
from cerebro.storage.open_store import OpenStore


class Note:
    """A JSON object under `data/_notes/`, named by its `subject` and the release that wrote it.

    It only saves work. So one that is damaged counts as missing, and a failed write is no error.
    It may hold a column's values, which is why it lies with the prepared data.
    """

    def __init__(self, store: OpenStore, *subject: object) -> None:
        self._store = store
        self._name = hashlib.sha256(repr((cerebro.__version__, subject)).encode()).hexdigest()[:32]
        self._path = store.absolute(f"data/_notes/{self._name}.json")

    def read(self) -> dict[str, Any]:
        """The note's content; nothing if it is missing, damaged, or another note in its place."""
        with suppress(StoreError):
            content = self._store.read_if_present(self._path)
            stored = load_header(self._path, content) if content else {}
            if stored.get("name") == self._name:
                return dict(stored["content"])
        return {}

    def lock(self) -> AbstractContextManager[object]:
        """Keeps others from doing the same work meanwhile."""
        return self._store.lock(f"{self._path}.lock", wait=True)

    def write(self, content: dict[str, Any]) -> None:
        with suppress(StoreError):
            self._store.write(self._path, dump_header({"name": self._name, "content": content}))
