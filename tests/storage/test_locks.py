"""Locks under stalls, forks and steps of the clock."""

import itertools
import os
import pickle
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from cerebro import events
from cerebro.errors import StoreError
from cerebro.storage import lease, retry, segments
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.volumes import local
from tests.faults import wait_until

FORKING_HOLDER = """
import ctypes, os, sys
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder

def linger(fork):
    if not fork():
        print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)

store = OpenStore(sys.argv[1])
with SearchFolder(store, "finished").lock():
    linger(ctypes.PyDLL(None).fork)
with SearchFolder(store, "killed").lock():
    linger(os.fork)
    sys.stdin.read()
"""


@pytest.fixture
def leased(store, monkeypatch):
    """A store whose locks are leases, which no thread renews."""

    def refuse(*arguments):
        raise local.NoLocks

    monkeypatch.setattr(type(store), "_require_flock", refuse)
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda self: None)
    monkeypatch.setattr(retry, "BACK_OFF_S", (0,))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    set_clock(monkeypatch)
    return store


def set_clock(monkeypatch, wall=0, monotonic=0, sleep=lambda seconds: None):
    """Shift the clocks that leases read, and skip their waits."""
    clock = SimpleNamespace(
        time=lambda: time.time() + wall, monotonic=lambda: time.monotonic() + monotonic, sleep=sleep
    )
    monkeypatch.setattr(lease, "time", clock)


def age(folder, seconds):
    for file in Path(folder.path("lock")).iterdir():
        os.utime(file, (time.time() - seconds,) * 2)


def elsewhere(folder):
    """The same search, as another process has it."""
    return SearchFolder(pickle.loads(pickle.dumps(folder.store)), folder.name)


def write_with_a_stall(folder, moment, monkeypatch):
    """Journal four events. Before file operation number `moment`, a rival takes over and writes.

    Returns the journal as the rival left it, or None if there were fewer operations.
    """
    operations, left, rival = itertools.count(), [], elsewhere(folder)

    def take_over():
        age(rival, 100)
        with rival.lock() as holder:
            assert holder is None
            journal = rival.journal()
            seen, own = list(journal.read()), [events.TrialExtended(9, n) for n in range(3)]
            for event in own:
                journal.append([event])
            left.append(seen + own)

    def stalling(operation):
        def call(*arguments):
            if next(operations) == moment:
                take_over()
            return operation(*arguments)

        return call

    with suppress(StoreError), monkeypatch.context() as patch, folder.lock():
        for name in ("entry", "entries", "write", "append", "move"):
            patch.setattr(folder.store.volume, name, stalling(getattr(folder.store.volume, name)))
        journal, (held,) = folder.journal(), folder.store._leases
        for number in range(4):
            journal.append([events.TrialExtended(0, number)])
            held._renew()
        journal.close()
    return left[0] if left else None


def test_a_driver_that_stalls_at_any_moment_adds_nothing_to_its_successors_journal(
    leased, monkeypatch
):
    monkeypatch.setattr(segments, "BATCHES", 2)
    for moment in itertools.count():
        folder = SearchFolder(leased, f"s{moment}")
        left = write_with_a_stall(folder, moment, monkeypatch)
        if left is None:
            break
        assert list(folder.journal().read()) == left
        assert leased.files(folder.path("lock")) == []
    assert moment > 20


@pytest.mark.parametrize("clocks", [{"wall": 100}, {"wall": -3600, "monotonic": 100}])
def test_a_stalled_holder_does_not_take_its_lease_back(leased, monkeypatch, clocks):
    folder = SearchFolder(leased, "s")
    with folder.lock():
        age(folder, 100)
        with elsewhere(folder).lock() as holder:
            set_clock(monkeypatch, **clocks)
            for _ in range(2):
                with pytest.raises(StoreError, match="Another process took over"):
                    folder.write("file", b"")
            assert (holder, len(list(Path(folder.path("lock")).glob("*.json")))) == (None, 1)


def test_a_late_renewal_waits_for_a_rival_that_has_seen_the_lease_expired(leased, monkeypatch):
    folder = SearchFolder(leased, "s")
    with folder.lock():
        (claim,) = Path(folder.path("lock")).iterdir()
        folder.write("lock/rival.json", b"")
        set_clock(monkeypatch, monotonic=100, sleep=lambda seconds: claim.unlink())
        with pytest.raises(StoreError, match="Another process took over"):
            folder.write("file", b"")


@pytest.mark.parametrize("step", [3600, -3600])
def test_after_a_step_of_the_clock_a_live_claim_holds_and_a_dead_one_does_not(
    leased, monkeypatch, step
):
    folder = SearchFolder(leased, "s")
    with folder.lock():
        (held,) = leased._leases
        age(folder, step)
        set_clock(monkeypatch, sleep=lambda seconds: seconds == lease.LIFE_S / 4 and held._renew())
        with elsewhere(folder).lock() as holder:
            assert holder.startswith(f"process {os.getpid()} on ")
        age(folder, step)
        set_clock(monkeypatch)
        with elsewhere(folder).lock() as holder:
            assert holder is None


def test_a_fork_that_leaves_the_block_does_not_release_the_lease(leased, monkeypatch):
    folder = SearchFolder(leased, "s")
    with monkeypatch.context() as patch, folder.lock():
        patch.setattr(os, "getpid", lambda: 0)
    assert folder.is_locked()


def test_a_fork_keeps_no_finished_or_killed_search_locked(store):
    command = [sys.executable, "-c", FORKING_HOLDER, store.prefix_path]
    finished, killed = SearchFolder(store, "finished"), SearchFolder(store, "killed")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert all(b"forked" in process.stdout.readline() for _ in range(2))
        assert (finished.is_locked(), killed.is_locked()) == (False, True)
        process.kill()
        assert wait_until(lambda: not killed.is_locked(), 30)
