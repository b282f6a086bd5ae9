"""Faults that strike at a chosen operation of the store, in whichever process performs it."""

import errno
import io
import json
import os
import random
import re
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cerebro.errors import StoreError
from cerebro.storage.volumes.cloud import CloudVolume
from cerebro.storage.volumes.hdfs import HDFSVolume
from cerebro.storage.volumes.local import LocalVolume

OPERATIONS = ("entry", "entries", "open", "write", "append", "make_folder", "move", "delete")
WRITES = ("write", "append")
SIGNALS = {"SIGTERM": signal.SIGTERM, "SIGINT": signal.SIGINT, "kill": signal.SIGKILL}
KINDS = (*SIGNALS, "torn", "refused", "flip", "replace")

_SUBJECTS = {
    "lock": r"lock",
    "journal": r"/journal",
    "model": r"\.model",
    "checkpoint": r"/trials",
    "manifest": r"_cerebro\.json",
    "rows": r"_data",
    "source": r"source\.parquet",
    "logs": r"/logs|/mirrors",
}


def subject_of(path):
    return next((name for name, mark in _SUBJECTS.items() if re.search(mark, path)), "other")


@dataclass(frozen=True)
class Fault:
    """It strikes at the `nth` operation with this `label`, counted over all runs and processes."""

    kind: str
    label: str
    nth: int
    seed: int


class Injector:
    """Wraps every volume of this process, and of those that it forks.

    `notes` is a local folder, in which it counts operations and reports what it has done.
    """

    def __init__(self, faults, notes, store, replace):
        self._faults, self._notes, self._store, self._replace = faults, Path(notes), store, replace
        self._driver = os.getpid()
        self._inside = threading.local()
        self._refusals = {}

    def install(self):
        for volume in (LocalVolume, CloudVolume, HDFSVolume):
            for name in filter(vars(volume).__contains__, OPERATIONS):
                setattr(volume, name, self._wrapped(name, getattr(volume, name)))

    def _wrapped(self, name, real):
        def operation(volume, path, *rest):
            if getattr(self._inside, "now", False):
                return real(volume, path, *rest)
            self._inside.now = True
            try:
                return self._perform(name, path, rest, lambda *given: real(volume, path, *given))
            finally:
                self._inside.now = False

        return operation

    def _perform(self, name, path, rest, real):
        role = "driver" if os.getpid() == self._driver else "worker"
        label = f"{role} {name} {subject_of(path)}"
        if self._refusals.get((name, path)):
            self._refusals[name, path] -= 1
            raise OSError(errno.EIO, "refused on purpose")
        if not self._faults:
            self._append("labels", f"{label}\n")
        due = [
            fault
            for number, fault in enumerate(self._faults)
            if fault.label == label and self._append(f"count-{number}", ".") == fault.nth
        ]
        if not due:
            return real(*rest)
        fault, rng = due[0], random.Random(due[0].seed)
        if fault.kind in SIGNALS:
            return self._signal(fault, rng, name, rest, real)
        if fault.kind == "torn":
            return self._tear(fault, rng, path, rest, real)
        if fault.kind == "refused":  # for a moment, or for longer than it is retried
            self._report(fault)
            self._refusals[name, path] = rng.choice([0, 2, 6])
            if rng.random() < 0.3:  # only the reply was lost
                real(*rest)
            raise OSError(errno.EIO, "refused on purpose")
        with suppress(OSError, StoreError):  # its victim has just been deleted
            victim = self._flip(rng) if fault.kind == "flip" else self._replace(rng)
            if victim:
                self._report(fault, victim)
        return real(*rest)

    def _signal(self, fault, rng, name, rest, real):
        def send():
            self._report(fault)
            os.kill(os.getpid() if fault.kind == "kill" else self._driver, SIGNALS[fault.kind])
            time.sleep(0.02)

        moment = rng.choice(["before", "after", *["during"] * 2 * (name == "write")])
        if moment == "before":
            send()
        if moment == "during":
            return real(_Interrupted(rest[0].read(), send))
        try:
            return real(*rest)
        finally:
            if moment == "after":
                send()

    def _tear(self, fault, rng, path, rest, real):
        """A part of the content stands under the file's own name, as after a failed upload."""
        content = rest[-1] if isinstance(rest[-1], bytes) else rest[-1].read()
        part = content[: rng.choice([0, rng.randrange(len(content) + 1)])]
        real(*rest[:-1], part if isinstance(rest[-1], bytes) else io.BytesIO(part))
        self._report(fault, path)
        if rng.random() < 0.5:
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.EIO, "torn on purpose")

    def _flip(self, rng):
        """In a folder, the file keeps its time, as when a disk decays."""
        store, files = self._store, {}
        for file in map(store.absolute, store.files(store.prefix_path)):
            if "/." not in file and subject_of(file) != "lock":
                files.setdefault(subject_of(file), []).append(file)
        if not files:
            return None
        path = rng.choice(files[rng.choice(sorted(files))])
        content = bytearray(store.read(path))
        if not content:
            return None
        place = rng.randrange(len(content))
        content[place] ^= 1 << rng.randrange(8)
        if store.is_local:
            before = Path(path).stat()
            with Path(path).open("r+b") as file:
                file.seek(place)
                file.write(content[place : place + 1])
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        else:
            store.volume.write(path, io.BytesIO(content))
        return path

    def _report(self, fault, victim=None):
        report = {"kind": fault.kind, "label": fault.label, "victim": victim}
        self._append("struck", json.dumps(report) + "\n")

    def _append(self, name, text):
        """Returns the file's size after it, which no other process gets too."""
        with (self._notes / name).open("ab", buffering=0) as file:
            file.write(text.encode())
            return file.tell()


class _Interrupted(io.BytesIO):
    """Calls `interrupt` when half of it has been read."""

    def __init__(self, content, interrupt):
        super().__init__(content)
        self._half, self._interrupt = len(content) // 2, interrupt

    def read(self, size=-1):
        if self.tell() < self._half:
            return super().read(self._half - self.tell())
        interrupt, self._interrupt = self._interrupt, lambda: None
        interrupt()
        return super().read(size)


def struck(notes):
    file = Path(notes, "struck")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
