"""Keeping workers alive: starting each, listening to it, and replacing it."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import cerebro
from cerebro.backend.network import LOOPBACK
from cerebro.comm.acceptor import Acceptor, Arrivals
from cerebro.comm.channel import Channel
from cerebro.comm.messages import Grant, Heartbeat, Hello, Ready, Ticket
from cerebro.events import Place
from cerebro.training.frameworks import Setup
from cerebro.worker import devices

MAX_FAILED_STARTS = 3
_CLOSES_WITHIN_S = 30


class WorkerHandle(Protocol):
    """One attempt to run a worker, on any engine."""

    def ending(self, wait_s: float | None) -> str | None:
        """How the worker ended, in words that follow "It"; None if it outlasts `wait_s`."""

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Plan:
    """What an engine tells the pool: how many workers, how to launch one, and the addresses."""

    workers: int
    launch: Callable[[Ticket], WorkerHandle]
    start_timeout: float
    heartbeat_timeout: float
    grant: Grant = field(default_factory=Grant)
    listen_on: str = LOOPBACK
    dial: str = LOOPBACK


class Link:
    """The driver's connection to one worker. Sending never blocks, even if the worker is frozen."""

    def __init__(self, channel: Channel, place: Place) -> None:
        self.place = place
        self.failure: str | None = None
        self._channel = channel
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._forward, daemon=True).start()

    def send(self, message: Any) -> None:
        self._outbox.put(message)

    def hang_up(self) -> None:
        self._channel.hang_up()
        self._outbox.put(None)

    def _forward(self) -> None:
        """Send the queued messages, and hang up if one fails.

        A worker that has missed a message is of no use, so the listening thread must wake.
        """
        try:
            while (message := self._outbox.get()) is not None:
                self._channel.send(message)
        except OSError:
            pass
        except Exception as error:  # as when a checkpoint is too large to pickle in memory
            self.failure = f"could not be sent its order: {error!r}."
        finally:
            self._channel.hang_up()


@dataclass(frozen=True)
class Joined:
    """A worker is ready for orders."""

    link: Link


@dataclass(frozen=True)
class Lost:
    """A worker is gone, or did not start. `final` when the pool has given up replacing it."""

    worker: int
    reason: str
    final: bool = False


@dataclass(frozen=True)
class Heard:
    """A message from a worker."""

    message: Any


News = Joined | Lost | Heard


class Pool:
    """The worker processes of one engine, each replaced when it is lost.

    One thread looks after each worker, so the news of a worker always comes in order.
    """

    def __init__(self, plan: Plan, setup: Setup) -> None:
        self.plan = plan
        self.setup = setup
        self._acceptor = Acceptor(plan.listen_on)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._news: SimpleQueue[News] | None = None
        self._latest: dict[int, Joined | Lost] = {}
        self._channels: dict[int, Channel] = {}
        self._ranks: dict[int, tuple[str, int]] = {}
        self._threads = [
            threading.Thread(
                target=self._supervise, args=(n,), name=f"cerebro-worker-{n}", daemon=True
            )
            for n in range(plan.workers)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def whole(self) -> bool:
        """Whether it still tries to keep every worker."""
        return all(thread.is_alive() for thread in self._threads)

    def subscribe(self) -> SimpleQueue[News]:
        """Starts a queue of news, with a `Joined` for each worker that is already here."""
        with self._lock:
            self._news = SimpleQueue()
            for news in self._latest.values():
                if isinstance(news, Joined) or news.final:
                    self._news.put(news)
            return self._news

    def unsubscribe(self, busy: list[Link]) -> None:
        """Stop the news. Workers that are `busy` with a hop that nobody wants now are replaced."""
        with self._lock:
            self._news = None
            for link in busy:
                if self._latest.get(link.place.worker) == Joined(link):
                    del self._latest[link.place.worker]
                link.hang_up()

    def close(self) -> None:
        self._closed.set()
        self._acceptor.close()
        with self._lock:
            for channel in self._channels.values():
                channel.hang_up()
        deadline = time.monotonic() + _CLOSES_WITHIN_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _publish(self, worker: int, news: News) -> None:
        with self._lock:
            dismissed = worker not in self._latest
            if isinstance(news, Heard) and dismissed:
                return
            if not isinstance(news, Heard):
                self._latest[worker] = news
            if self._news is not None:
                self._news.put(news)

    def _supervise(self, worker: int) -> None:
        """Launch one worker again and again, until the pool closes or too many starts fail."""
        failed_starts = 0
        while not self._closed.is_set() and failed_starts < MAX_FAILED_STARTS:
            number, arrivals = self._acceptor.expect()
            launch = None
            try:
                launch = self.plan.launch(self._ticket(number))
                joined, reason = self._follow(worker, launch, arrivals)
            except Exception as error:
                joined, reason = False, f"could not be started: {error!r}"
            failed_starts = 0 if joined else failed_starts + 1
            self._publish(worker, Lost(worker, reason, failed_starts == MAX_FAILED_STARTS))
            self._acceptor.withdraw(number)
            while not arrivals.empty():
                arrivals.get()[0].close()
            if launch is not None:
                launch.stop()
            with self._lock:  # only now is its device free
                self._ranks.pop(worker, None)
            self._closed.wait(failed_starts / 2)

    def _ticket(self, launch: int) -> Ticket:
        return Ticket(
            self.plan.dial,
            self._acceptor.port,
            self._acceptor.secret.hex(),
            launch,
            self.plan.heartbeat_timeout,
            self.plan.grant,
            frameworks=self.setup,
        )

    def _follow(self, worker: int, launch: WorkerHandle, arrivals: Arrivals) -> tuple[bool, str]:
        """Returns when the worker is gone: whether it had joined, and what became of it."""
        while True:
            try:
                channel, hello = arrivals.get(timeout=0.1)
                break
            except Empty:
                ending = launch.ending(0)
                if ending or self._closed.is_set():
                    return False, ending or "was not needed."
        link, timeout = None, self.plan.start_timeout
        try:
            if hello.version != cerebro.__version__:
                return (
                    False,
                    f"has Cerebro {hello.version}, not the driver's {cerebro.__version__}.",
                )
            self._assign_device(worker, channel, hello)
            while not self._closed.is_set():
                message = channel.receive(timeout)
                if isinstance(message, Ready):
                    place = Place(worker, hello.host, message.device, hello.pid)
                    link, timeout = Link(channel, place), self.plan.heartbeat_timeout
                    self._publish(worker, Joined(link))
                elif not isinstance(message, Heartbeat):
                    self._publish(worker, Heard(message))
        except TimeoutError:
            return link is not None, f"sent no heartbeat for {timeout:g} s."
        except OSError:
            pass
        finally:
            if link is not None:
                link.hang_up()
            channel.close()
            self._acceptor.withdraw(hello.launch)  # a task's standby may be what says how it ended
        if link and link.failure:
            return True, link.failure
        ending = launch.ending(3)
        dropped = ending is None or ending.startswith("exited with status 0")
        return link is not None, "dropped its connection." if dropped else str(ending)

    def _assign_device(self, worker: int, channel: Channel, hello: Hello) -> None:
        """Give a worker the lowest free rank on its host, and send it that rank's device."""
        with self._lock:
            self._channels[worker] = channel
            taken = set(self._ranks.values())
            ranks = itertools.chain([worker] if self._on_one_host else [], itertools.count())
            rank = next(rank for rank in ranks if (hello.host, rank) not in taken)
            self._ranks[worker] = hello.host, rank
        channel.send(devices.place(hello, rank, self.plan.workers, self._on_one_host))

    @property
    def _on_one_host(self) -> bool:
        return self.plan.dial == LOOPBACK
