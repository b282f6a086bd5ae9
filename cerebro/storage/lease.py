"""A lock for file systems that have none."""

import json
import os
import random
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import psutil

from cerebro.errors import StoreError
from cerebro.storage.volumes.base import Entry

LIFE_S = 60.0

_in_use: set[str] = set()
"""The files of this process's leases, until each is released."""


class LeaseFiles(Protocol):
    """The operations of an `OpenStore` that a lease needs."""

    def entries(self, folder: str, /) -> list[Entry]: ...
    def exists(self, path: str, /) -> bool: ...
    def read_if_present(self, path: str, /) -> bytes | None: ...
    def write(self, path: str, content: bytes, /) -> None: ...
    def delete(self, path: str, /) -> None: ...


class Lease:
    """A lock made of files in one folder.

    Each claimant writes a file of its own, then lists the folder. One that is alone has the lock.
    Of two that write at once, at least one sees the other. A file expires unless it is renewed, and
    at once if its process is known to be dead. Ages are by the store's clock alone.
    """

    def __init__(self, store: LeaseFiles, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._name = f"{secrets.token_hex(8)}.json"
        self._renewed = 0.0
        self._renewing = threading.RLock()
        self._released = threading.Event()

    def acquire(self, wait: bool) -> str | None:
        """Tries to take the lock. Returns None if it did, or else who has it."""
        _in_use.add(self._name)
        for attempt in range(10**9 if wait else 3):
            time.sleep(random.SystemRandom().uniform(0, min(attempt / 5, 5)))
            self._write()
            holder = self._rival()
            if holder is None:
                threading.Thread(target=self._keep, name="cerebro-lease", daemon=True).start()
                break
            self._store.delete(f"{self._folder}/{self._name}")
        return holder

    def is_locked(self) -> bool:
        """Whether anyone has the lock, going by this machine's clock."""
        entries = self._store.entries(self._folder)
        return any(self._holder(entry.name, time.time() - entry.modified) for entry in entries)

    def check(self) -> None:
        """Renews the lease if that is overdue, and raises if it is lost.

        Call it before each write: a holder that was suspended may have lost the lock.
        """
        if time.time() - self._renewed > LIFE_S / 2:
            self._renew()

    def release(self) -> None:
        """Gives up the lock.

        If the file cannot be deleted, this process passes over it, and for others it expires.
        """
        self._released.set()
        _in_use.discard(self._name)
        with self._renewing, suppress(StoreError):
            self._store.delete(f"{self._folder}/{self._name}")

    def _keep(self) -> None:
        while not self._released.wait(LIFE_S / 6):
            with suppress(StoreError):  # the next check raises it
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            if self._released.is_set():
                return
            if not self._store.exists(f"{self._folder}/{self._name}"):
                raise StoreError(
                    f"Another process took over {self._folder}, because this one did not renew "
                    f"it for {LIFE_S:g} s. Nothing more was written."
                )
            self._write()

    def _write(self) -> None:
        started, process = time.time(), psutil.Process()
        claim = {"machine": _machine(), "host": socket.gethostname(), "pid": process.pid}
        claim["born"] = process.create_time()
        self._store.write(f"{self._folder}/{self._name}", json.dumps(claim).encode())
        self._renewed = started

    def _rival(self) -> str | None:
        """Who else has a live claim, if anyone. Expired claims are deleted on the way."""
        entries = {entry.name: entry for entry in self._store.entries(self._folder)}
        mine = entries.pop(self._name, None)
        if mine is None:
            return "another process"
        for name, entry in entries.items():
            if holder := self._holder(name, mine.modified - entry.modified):
                return holder
            if name.endswith(".json"):
                self._store.delete(f"{self._folder}/{name}")
        return None

    def _holder(self, name: str, age: float) -> str | None:
        """Who made the claim in this file; None if it is gone or has expired."""
        path = f"{self._folder}/{name}"
        content = self._store.read_if_present(path) if name.endswith(".json") else None
        if content is None:
            return None
        expiry = f"(if that has died, its hold ends in {LIFE_S - age:.0f} s)"
        try:
            claim = json.loads(content)
            who, machine = f"process {claim['pid']} on {claim['host']}", claim["machine"]
            alive = _is_alive(claim, name) if machine == _machine() else None
        except (KeyError, TypeError, ValueError):  # a write was torn, so only its age tells
            who, alive = "another process", None
        if alive is False or age >= LIFE_S:
            return None
        return who if alive else f"{who} {expiry}"


def _machine() -> str:
    """A name that is equal for processes that see the same process ids.

    The host's name would not do, since containers may share one.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _is_alive(claim: dict[str, Any], name: str) -> bool:
    """Whether the process that made a claim on this machine may still mean it."""
    if claim["pid"] == os.getpid():
        return name in _in_use
    try:
        process = psutil.Process(claim["pid"])
        same = abs(process.create_time() - claim["born"]) < 5  # it moves when the clock is set
        return bool(same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
