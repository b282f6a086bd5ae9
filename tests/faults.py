"""Ways to harm the search under test: a worker in the middle of a hop, or a stored file."""

import os
import signal
import socket
import stat
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from cerebro.backend.base import get_engine
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.store import opened


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def drop_connection():
    for connection in psutil.Process().net_connections("tcp"):
        if stat.S_ISSOCK(os.fstat(connection.fd).st_mode):
            socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)


def kill_task():
    _die_with(psutil.Process().parent())


def kill_executor():
    parents = psutil.Process().parents()
    _die_with(next(p for p in parents if "CoarseGrainedExecutorBackend" in " ".join(p.cmdline())))


def _die_with(ancestor):
    """Its end takes a moment to reach the worker, which must not meet the next fault meanwhile."""
    ancestor.kill()
    time.sleep(120)
    raise AssertionError("The worker outlived the process that hosts it.")


def numpy_striker(folder, faults):
    """An `on_batch_end` that causes `faults[epoch]` once, after that epoch's second batch."""

    def strike(model, epoch, batch):
        mark = Path(folder, f"struck-{epoch}")
        if batch == 1 and epoch in faults and not mark.exists():
            mark.write_text(str(os.getpid()))
            faults[epoch]()

    return strike


def flipped(content, bit):
    place = bit // 8
    return content[:place] + bytes([content[place] ^ 1 << bit % 8]) + content[place:][1:]


def flip(path, byte=None):
    """Flips a bit as a disk does, so that the file's time stays. Returns what it held."""
    whole = Path(path).read_bytes()
    _overwrite(path, flipped(whole, 8 * (len(whole) // 2 if byte is None else byte)))
    return whole


@contextmanager
def decayed(path, bit):
    whole = Path(path).read_bytes()
    _overwrite(path, flipped(whole, bit))
    yield
    _overwrite(path, whole)


def _overwrite(path, content):
    before = Path(path).stat()
    with Path(path).open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextmanager
def without_memory_cache(backend):
    """Its warm workers then read their files at every hop."""
    engine = get_engine(backend)
    before = engine.options
    engine.options = replace(before, reading=replace(before.reading, memory_cache_gb=0))
    try:
        yield backend
    finally:
        engine.options = before


def victims(folder):
    return [int(mark.read_text()) for mark in sorted(Path(folder).glob("struck-*"))]


def still_alive(pids, wait_s=30):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(running, pids)), wait_s)
    return list(filter(running, pids))


def wait_until(condition, wait_s=120):
    deadline = time.monotonic() + wait_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def journalled(store, name, kind):
    journal = SearchFolder(opened(store), name).journal()
    return [event for event in journal.read() if isinstance(event, kind)]
