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
"""The names of this process's leases, until each is released."""


class LeaseFiles(Protocol):
    """The operations of an `OpenStore` that a lease needs."""

    def entries(self, folder: str, /) -> list[Entry]: ...
    def exists(self, path: str, /) -> bool: ...
    def read_if_present(self, path: str, /) -> bytes | None: ...
    def write(self, path: str, content: bytes, /) -> None: ...
    def delete(self, path: str, /) -> None: ...


class Lease:
    """A lock made of files in one folder.

    Each claimant writes a claim, `NAME.json`, then lists the folder. One that is alone has the
    lock. Of two that write at once, at least one sees the other. A claim expires unless
    `NAME.renewed` is written anew, and at once if its process is known to be dead.

    A rival deletes an expired claim, and then what its holder has staged in `NAME.staged`. A holder
    never writes its claim again, so the lock is its own for just as long as that file exists.
    """

    def __init__(self, store: LeaseFiles, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._name = secrets.token_hex(8)
        self._stem = f"{folder}/{self._name}"
        self._pid = os.getpid()
        self._renewed = (0.0, 0.0)  # by the wall clock, and by the monotonic one
        self._renewing = threading.RLock()
        self._released = threading.Event()

    def acquire(self, wait: bool) -> str | None:
        """Tries to take the lock. Returns None if it did, or else who has it."""
        _in_use.add(self._name)
        for attempt in range(10**9 if wait else 3):
            time.sleep(random.SystemRandom().uniform(0, min(attempt / 5, 5)))
            self._renewed = time.time(), time.monotonic()
            claim = {"machine": _identify_machine(), "host": socket.gethostname(), "pid": self._pid}
            self._store.write(f"{self._stem}.json", json.dumps(claim).encode())
            holder = self._find_rival()
            if holder is None:
                threading.Thread(
                    target=self._keep_renewing, name="cerebro-lease", daemon=True
                ).start()
                break
            self._store.delete(f"{self._stem}.json")
        return holder

    def is_locked(self) -> bool:
        """Whether anyone has the lock, going by this machine's clock."""
        for name, written in self._list_claims().items():
            if time.time() - written < LIFE_S and self._find_holder(name, 0):
                return True
        return False

    def check(self) -> None:
        """Renews the lease if that is overdue, and raises if it is lost.

        Call it before each write: a holder that was suspended may have lost the lock.
        """
        if self._is_overdue():
            self._renew()

    def stage(self, name: str, content: bytes) -> str:
        """Writes a file that will be gone once the lock is lost, and returns its path."""
        path = f"{self._stem}.staged/{name}"
        self._store.write(path, content)
        self._require_claim()
        return path

    def release(self) -> None:
        """Gives up the lock, unless this is a fork of the process that has it.

        If the claim cannot be deleted, this process passes over it, and for others it expires.
        """
        if os.getpid() != self._pid:
            return
        self._released.set()
        _in_use.discard(self._name)
        with self._renewing, suppress(StoreError):
            self._revoke(self._name)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LIFE_S / 6):
            with suppress(StoreError):  # the next check raises it
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            while not self._released.is_set():
                started = time.time(), time.monotonic()
                self._store.write(f"{self._stem}.renewed", b"")
                # After a stall a rival may be taking over. It will either finish, or give way.
                contested = self._is_overdue() and self._find_rival()
                self._require_claim()
                if not contested:
                    self._renewed = started
                    return
                time.sleep(LIFE_S / 60)

    def _is_overdue(self) -> bool:
        """Asks both clocks: one may be set back, and the other stops while the machine sleeps."""
        wall, monotonic = self._renewed
        return max(time.time() - wall, time.monotonic() - monotonic) > LIFE_S / 2

    def _require_claim(self) -> None:
        if not self._store.exists(f"{self._stem}.json"):
            self._renewed = (0.0, 0.0)  # so that every later check raises too
            raise StoreError(
                f"Another process took over {self._folder}, because this one did not renew "
                f"it for {LIFE_S:g} s. Nothing more was written."
            )

    def _find_rival(self) -> str | None:
        """Who else has a live claim, if anyone. Expired claims are revoked on the way."""
        claims = self._list_claims()
        now = claims.pop(self._name, None)  # by the store's clock
        if now is None:
            return "another process"
        for name, written in claims.items():
            age = abs(now - written)  # that clock may have been set back
            holder = self._find_holder(name, age)
            if holder and (age < LIFE_S or self._is_renewing(name, written)):
                return holder
            self._revoke(name)
        return None

    def _is_renewing(self, name: str, written: float) -> bool:
        """Watches a claim that looks expired, as a live one does after a step of the clock."""
        time.sleep(max(LIFE_S / 4, 0))
        return self._list_claims().get(name, written) != written

    def _list_claims(self) -> dict[str, float]:
        """When each claimant last wrote its claim or renewed it; 0 if it has only staged files."""
        written = {entry.name: entry.modified for entry in self._store.entries(self._folder)}
        names = {file.partition(".")[0] for file in written if not file.startswith(".")}
        return {n: written.get(f"{n}.renewed", written.get(f"{n}.json", 0)) for n in names}

    def _revoke(self, name: str) -> None:
        """Deletes the claim first, so that its holder can stage nothing after the rest has gone."""
        for ending in ("json", "staged", "renewed"):
            self._store.delete(f"{self._folder}/{name}.{ending}")

    def _find_holder(self, name: str, age: float) -> str | None:
        """Who made this claim; None if it is gone, or its process is known to be dead."""
        content = self._store.read_if_present(f"{self._folder}/{name}.json")
        if content is None:
            return None
        expiry = f"(if that has died, its hold ends in {max(LIFE_S - age, 0):.0f} s)"
        try:
            claim = json.loads(content)
            who = f"process {claim['pid']} on {claim['host']}"
            if claim["machine"] != _identify_machine():
                return f"{who} {expiry}"
            return who if _is_alive(claim, name) else None
        except (KeyError, TypeError, ValueError):  # a write was torn, so only its age tells
            return f"another process {expiry}"


def _identify_machine() -> str:
    """A name that is equal for processes that see the same process ids.

    The host's name would not do, since containers may share one.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _is_alive(claim: dict[str, Any], name: str) -> bool:
    """Whether the process that made a claim on this machine may still mean it.

    If another has since got its id, the claim expires with age.
    """
    if claim["pid"] == os.getpid():
        return name in _in_use
    try:
        return bool(psutil.Process(claim["pid"]).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
