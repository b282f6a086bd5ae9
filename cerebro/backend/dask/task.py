"""One worker in one Dask task, tied to one Dask worker. The driver, not Dask, replaces it."""

import threading
import time
import uuid
from collections import Counter
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distributed import get_worker, secede

from cerebro.backend.dask.cluster import ANSWER_S, DaskCluster, Host
from cerebro.comm.messages import Ticket
from cerebro.errors import CerebroError
from cerebro.worker.process import WorkerProcess

_POLL_S = 1.0
_LOST = "lost its Dask worker."

_dismissals: dict[str, threading.Event] = {}  # on a Dask worker, by the key of the task


class Seats:
    """Which Dask worker each worker of one pool has."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._lock = threading.Lock()
        self._hosts: dict[str, Host] = {}

    def take(self, key: str, hosts: list[Host]) -> Host | None:
        """Reserve and return the first of the emptiest hosts; None if none has threads to spare."""
        with self._lock:
            load = Counter(self._hosts.values())
            free = [host for host in hosts if load[host] < max(1, host.threads // self._cores)]
            if free:
                self._hosts[key] = min(free, key=lambda host: load[host])
            return self._hosts.get(key)

    def leave(self, key: str) -> None:
        with self._lock:
            self._hosts.pop(key, None)


class DaskTask:
    """The `WorkerHandle` of a worker in a Dask task.

    It waits, for as long as the pool does, until some Dask worker has room.
    """

    def __init__(self, cluster: DaskCluster, seats: Seats, ticket: Ticket) -> None:
        self._cluster = cluster
        self._seats = seats
        self._ticket = ticket
        self._key = f"cerebro-worker-{uuid.uuid4().hex}"
        self._host: Host | None = None
        self._future: Any = None
        self._refusals = Counter[Host]()
        self._next_poll = 0.0

    def ending(self, wait_s: float | None) -> str | None:
        deadline = time.monotonic() + (float("inf") if wait_s is None else wait_s)
        try:
            while (ending := self._poll()) is None and time.monotonic() < deadline:
                time.sleep(0.05)
        except (CerebroError, OSError) as error:
            return f"lost its Dask cluster: {error}"
        return ending

    def stop(self) -> None:
        """End the worker, and free its seat.

        Cancelling does not interrupt a task that runs, so the task is asked to end first.
        """
        future, host = self._future, self._host
        if host is not None:
            with suppress(Exception):  # the client may be closing, in any of many ways
                running = not future.done() and host in self._cluster.hosts()
                if running and self._cluster.ask(host, _dismiss, self._key):
                    self.ending(ANSWER_S)
            self._cluster.cancel([future])
        self._seats.leave(self._key)

    def _poll(self) -> str | None:
        """How the task ended, or None if it has not. It submits the task once there is room."""
        if self._future is not None and self._future.done():
            try:
                return str(self._future.result(ANSWER_S))
            except (Exception, CancelledError) as error:
                return f"lost its Dask task: {error!r}"
        if time.monotonic() < self._next_poll:
            return None
        self._next_poll = time.monotonic() + _POLL_S
        hosts = self._cluster.hosts()
        if self._host is None:
            self._submit(sorted(hosts, key=lambda host: self._refusals[host]))
            return None
        return None if self._host in hosts else _LOST

    def _submit(self, hosts: list[Host]) -> None:
        host = self._seats.take(self._key, hosts)
        if host is None:
            return
        identity = self._cluster.ask(host, _introduce)
        if identity is None:
            self._refusals[host] += 1
            self._seats.leave(self._key)
            return
        order = _Order(self._key, identity, self._ticket)
        self._future = self._cluster.client.submit(
            order.carry_out,
            key=self._key,
            workers=[host.address],
            allow_other_workers=False,
            retries=0,
            priority=1000,
        )
        self._host = host


@dataclass(frozen=True)
class _Order:
    """What the Dask task runs. `identity` is the id of the Dask worker that it is meant for."""

    key: str
    identity: str
    ticket: Ticket = field(repr=False)  # it has the secret, and Dask logs a task's repr

    def carry_out(self) -> str:
        """Run the worker, and return how it ended.

        A Dask worker has loaded libraries and is not pinned, so the worker is a fresh child.
        """
        host = get_worker()
        if host.id != self.identity:  # Dask runs the task again if the address comes back
            return _LOST
        secede()  # so that Dask can still use the thread, and prepare the data meanwhile
        dismissed = _dismissals.setdefault(self.key, threading.Event())
        process = WorkerProcess(self.ticket)
        try:
            while (ending := process.ending(0)) is None:
                if dismissed.wait(0.1):
                    return "was dismissed."
                if host.status.name not in ("running", "paused"):
                    return _LOST
            return ending
        finally:
            process.stop()
            _dismissals.pop(self.key, None)


def _introduce(dask_worker: Any) -> str | None:
    """A Dask worker's id; None if it is paused or retiring, and would start no task."""
    return dask_worker.id if dask_worker.status.name == "running" else None


def _dismiss(key: str) -> bool:
    """Ask the task with this key to end. Returns whether it had started."""
    started = key in _dismissals
    _dismissals.setdefault(key, threading.Event()).set()
    return started
