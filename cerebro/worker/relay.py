"""Passing on what the user's code prints or warns of. Native libraries' output stays in the log."""

import io
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from cerebro.worker.messages import Noted, Printed, Warned


class _Lines(io.TextIOBase):
    """A text stream that sends each whole line to the driver."""

    encoding = "utf-8"

    def __init__(self, send: Callable[[Any], None], descriptor: int) -> None:
        self._send = send
        self._descriptor = descriptor
        self._partial = ""

    def write(self, text: str) -> int:
        *lines, self._partial = (self._partial + text).split("\n")
        for line in lines:
            if line.strip():
                self._send(Printed(line))
        return len(text)

    def fileno(self) -> int:
        return self._descriptor


class _Notes(logging.Handler):
    """Sends each record to the driver."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Noted(record.getMessage()))


def relay_output(send: Callable[[Any], None]) -> None:
    """From now on, send this process's Python output and warnings to the driver."""

    def warned(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if not issubclass(category, DeprecationWarning | FutureWarning):
            send(Warned(str(message)))

    sys.stdout, sys.stderr = _Lines(send, 1), _Lines(send, 2)
    warnings.showwarning = warned
    notes = logging.getLogger("cerebro.sharing")
    notes.setLevel(logging.INFO)
    notes.addHandler(_Notes(send))
    notes.propagate = False
    for library in ("tensorflow", "absl"):
        logging.getLogger(library).setLevel(logging.ERROR)
