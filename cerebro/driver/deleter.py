"""Deleting a search's obsolete files without holding up its loop."""

import threading
from queue import Queue

from cerebro.storage.search_folder import SearchFolder

MAX_WAITING = 64


class Deleter:
    """Deletes files in a thread, during a `with` block, whose end waits for them all.

    After an error it deletes no more. The next `delete` raises that error, or else the block's end.
    """

    def __init__(self, folder: SearchFolder) -> None:
        self._folder = folder
        self._files: Queue[str | None] = Queue(MAX_WAITING)
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="cerebro-deleter", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        self._files.put(None)
        self._thread.join()
        if self._error and not raised:
            raise self._error

    def delete(self, file: str) -> None:
        if self._error:
            raise self._error
        self._files.put(file)

    def _work(self) -> None:
        while (file := self._files.get()) is not None:
            try:
                if not self._error:
                    self._folder.delete(file)
            except Exception as error:
                self._error = error
