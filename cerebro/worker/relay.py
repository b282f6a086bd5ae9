"""Passing on what the user's code prints or warns of. Native libraries' output stays in the log."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

from cerebro.worker.messages import Noted, Printed, Warned


class _Lines(io.RawIOBase):
    """A stream of bytes that sends each whole line to the driver."""

    def __init__(self, send: Callable[[Any], None], descriptor: int) -> None:
        self._send = send
        self._descriptor = descriptor
        self._partial = b""
        self.name = "<stdout>" if descriptor == 1 else "<stderr>"

    def write(self, content: Any) -> int:
        content = bytes(content)
        *lines, self._partial = (self._partial + content).split(b"\n")
        for line in lines:
            if line.strip():
                self._send(Printed(line.decode(errors="backslashreplace")))
        return len(content)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Stays open for the other trials, as when a wrapper that a builder made is freed."""


class _Notes(logging.Handler):
    """Sends each record to the driver."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Noted(record.getMessage()))


def relay_output(to_driver: Callable[[Any], None]) -> None:
    """Sends this process's later Python output and warnings to the driver.

    A fork's go to the log, since its messages would get mixed up with the worker's.
    """
    worker = os.getpid()

    def send(message: Printed | Noted | Warned) -> None:
        if os.getpid() == worker:
            to_driver(message)
        else:
            os.write(2, f"{astuple(message)[0]}\n".encode())

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if not issubclass(category, DeprecationWarning | FutureWarning):
            send(Warned(str(message)))

    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Lines(send, descriptor), "utf-8", "backslashreplace", write_through=True)
        for descriptor in (1, 2)
    )
    warnings.showwarning = show_warning
    notes = logging.getLogger("cerebro.sharing")
    notes.setLevel(logging.INFO)
    notes.addHandler(_Notes(send))
    notes.propagate = False
    for library in ("tensorflow", "absl"):
        logging.getLogger(library).setLevel(logging.ERROR)
