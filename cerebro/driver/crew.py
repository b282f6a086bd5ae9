"""A pool's workers as the scheduler sees them: news in as signals, hops out as orders."""

import logging
import math
import sys
import time
from queue import Empty
from typing import Self

from cerebro.backend.pool import Heard, Joined, Link, Lost, News, Pool
from cerebro.driver.teams import Teams
from cerebro.errors import SearchFailed, StoreError
from cerebro.scheduling import signals
from cerebro.worker import messages

LATE_AFTER_S = 30.0
ABANDONED_FOR_S = 30.0

_log = logging.getLogger("cerebro")


class Crew:
    def __init__(self, pool: Pool, opening: messages.OpenSearch, echo: bool) -> None:
        self.size = pool.plan.workers
        self.files: dict[str, bytes] = {}  # that came with the latest signal
        self._pool = pool
        self._opening = opening
        self._echo = echo
        self._links: dict[int, Link] = {}
        self._busy: dict[int, str] = {}
        self._abandoned: dict[int, float] = {}  # by worker, when to stop waiting for its hop
        self._teams = Teams()
        self._awaited = set(range(self.size))
        self._given_up: set[int] = set()
        self._late_at = math.inf
        self._hopeless_at = time.monotonic() + pool.plan.start_timeout
        self._warnings: set[str] = set()

    def __enter__(self) -> Self:
        self._news = self._pool.subscribe()
        return self

    def __exit__(self, *exception: object) -> None:
        self.tell_all(messages.CloseSearch())
        self._pool.unsubscribe([self._links[worker] for worker in self._busy])

    def run(self, worker: int, order: messages.RunHop) -> None:
        self._busy[worker] = order.hop.attempt
        self._links[worker].send(order)
        if order.hop.share:
            self._teams.enlist(order.hop.share, self._links[worker])

    def abandon(self, worker: int) -> None:
        """A hop cannot be interrupted, so a worker that goes on with it for long is replaced."""
        self._abandoned[worker] = time.monotonic() + ABANDONED_FOR_S
        self._teams.disband(self._links[worker])

    def nudge(self) -> None:
        """Makes `next_signal` return. Any thread may call it."""
        self._news.put(Heard(signals.Nudged()))

    def tell_all(self, order: object) -> None:
        for link in self._links.values():
            link.send(order)

    def next_signal(self, until: float) -> signals.Signal | None:
        """None if `time.monotonic()` reaches `until` first."""
        self.files = {}
        while (now := time.monotonic()) < until:
            if self._awaited and now >= self._late_at:
                worker = self._awaited.pop()
                _log.warning(
                    "Worker %d has not started; going on with %d until it does.",
                    worker,
                    len(self._links),
                )
                return signals.WorkerLost(worker, "is late.")
            if now >= self._hopeless_at:
                raise SearchFailed(
                    f"There was no worker for start_timeout={self._pool.plan.start_timeout:g} s. "
                    "Free some of the cluster, or raise start_timeout."
                )
            for worker, end in self._abandoned.items():
                if now >= end:
                    self._abandoned[worker] = math.inf
                    self._links[worker].hang_up()
            late_at = self._late_at if self._awaited else math.inf
            alarms = until, late_at, self._hopeless_at, now + 60, *self._abandoned.values()
            try:
                news = self._news.get(timeout=min(alarms) - now)
            except Empty:
                continue
            if signal := self._translate(news):
                return signal
        return None

    def _translate(self, news: News) -> signals.Signal | None:
        if isinstance(news, Joined):
            worker = news.link.place.worker
            self._links[worker] = news.link
            self._awaited.discard(worker)
            self._late_at = min(self._late_at, time.monotonic() + LATE_AFTER_S)
            self._hopeless_at = math.inf
            news.link.send(self._opening)
            return signals.WorkerJoined(news.link.place)
        return self._lose(news) if isinstance(news, Lost) else self._hear(news.message)

    def _lose(self, loss: Lost) -> signals.Signal:
        self._busy.pop(loss.worker, None)
        self._awaited.discard(loss.worker)
        dismissed = self._abandoned.pop(loss.worker, None) == math.inf
        if link := self._links.pop(loss.worker, None):
            self._teams.disband(link)
            why = "was still at a stopped trial's hop." if dismissed else _gist(loss.reason)
            _log.warning("Worker %d is being replaced: it %s", loss.worker, why)
            if not self._links:
                self._hopeless_at = time.monotonic() + self._pool.plan.start_timeout
        if loss.final:
            self._given_up.add(loss.worker)
            if len(self._given_up) == self.size:
                raise SearchFailed(f"No worker could be started. The last one {loss.reason}")
            _log.warning("Going on without worker %d, which %s", loss.worker, loss.reason)
        return signals.WorkerLost(loss.worker, loss.reason)

    def _hear(self, message: object) -> signals.Signal | None:
        if isinstance(message, messages.HopDone | messages.HopError):
            for worker in [w for w, attempt in self._busy.items() if attempt == message.attempt]:
                del self._busy[worker]
                if isinstance(message, messages.HopError):
                    self._teams.disband(self._links[worker])
                if self._abandoned.pop(worker, None):  # its files may be gone, which is no fault
                    return signals.HopRaised(message.attempt, "It was abandoned.", "crash")
        match message:
            case signals.Nudged():
                return message
            case messages.ToCentre():
                self._teams.hear(message)
            case messages.HopDone():
                self.files = message.files
                return signals.HopSucceeded(message.attempt, message.outcome, message.seconds)
            case messages.HopError():
                if message.blame is None:
                    raise StoreError(message.error)
                return signals.HopRaised(message.attempt, message.error, message.blame)
            case messages.Printed() if self._echo:
                sys.stdout.write(f"{message.line}\n")
            case messages.Warned() if message.text not in self._warnings:
                self._warnings.add(message.text)
                _log.warning("A worker warns: %s", message.text)
        return None


def _gist(reason: str) -> str:
    return reason.partition(" Its last output")[0]
