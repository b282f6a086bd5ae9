"""A pool's workers as the scheduler sees them: news in as signals, hops out as orders."""

import logging
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty
from typing import Any, Self

from cerebro.backend.pool import Heard, Joined, Link, Lost, News, Pool
from cerebro.credentials import hide_credentials
from cerebro.driver.parameter_servers import ParameterServers
from cerebro.driver.step_reports import StepReports
from cerebro.driver.watchdog import Watch, Watchdog
from cerebro.errors import SearchFailed
from cerebro.events import Checkpoint, ModelKey
from cerebro.scheduling import signals
from cerebro.worker import messages

LATE_AFTER_S = 30.0
ABANDONED_FOR_S = 30.0
HURRIED_FOR_S = 2.0

_log = logging.getLogger("cerebro")


@dataclass
class _Attempt:
    """A group that has had no reply yet."""

    worker: int
    is_share: bool
    writing: bool = False


class WorkerGroup:
    """The workers of one run. It sends them hops, and turns the pool's news into signals.

    With `echo` it prints what they print. `say` shows their notes.
    """

    def __init__(
        self, pool: Pool, opening: messages.OpenSearch, echo: bool, say: Callable[[str], None]
    ) -> None:
        self.size = pool.plan.workers
        self._pool = pool
        self._opening = opening
        self._echo, self._say = echo, say
        self._links: dict[int, Link] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._latest: dict[int, str] = {}  # by worker, the attempt that it was last sent
        self._abandoned: dict[str, float] = {}  # by attempt, when to stop waiting for it
        self._grace_s = ABANDONED_FOR_S
        self._dismissed: list[Link] = []
        self._watchdog = Watchdog(opening.hop_timeout_s)
        self._parameter_servers = ParameterServers()
        self._step_reports = StepReports()
        self._awaited = set(range(self.size))
        self._given_up: set[int] = set()
        self._late_at = math.inf
        self._give_up_at = time.monotonic() + pool.plan.start_timeout
        self._told: set[str] = set()  # the warnings and notes that the user has had

    def __enter__(self) -> Self:
        self._news = self._pool.subscribe()
        return self

    def __exit__(self, *exception: object) -> None:
        self.tell_all(messages.CloseSearch())
        busy = {attempt.worker for attempt in self._attempts.values()}
        self._pool.unsubscribe([*map(self._links.__getitem__, busy), *self._dismissed])

    def run(self, worker: int, order: messages.RunGroup) -> None:
        first = order.group[0]
        self._attempts[first.attempt] = _Attempt(worker, first.share is not None)
        self._latest[worker] = first.attempt
        self._watchdog.sent(worker, order.group, time.monotonic())
        self._links[worker].send(order)
        if first.share:
            self._parameter_servers.enlist(first.share, self._links[worker])

    def prefetch(self, worker: int, model: ModelKey, checkpoint: Checkpoint) -> None:
        """Have a busy worker read a checkpoint that it is likely to need next."""
        self._links[worker].send(messages.Prefetch(self._latest[worker], model, checkpoint))

    def abandon(self, name: str) -> None:
        """Give up on an attempt.

        A hop cannot be interrupted, so a worker that goes on with it for long is replaced.
        """
        attempt = self._attempts[name]
        self._abandoned.setdefault(name, time.monotonic() + self._grace_s)
        self._watchdog.landed(attempt.worker, time.monotonic(), writing=attempt.writing)
        if attempt.is_share:
            self._parameter_servers.disband(self._links[attempt.worker])

    def hurry(self) -> None:
        """From now on wait for no hop for long, because the budget is spent."""
        self._grace_s, latest = HURRIED_FOR_S, time.monotonic() + HURRIED_FOR_S
        self._abandoned = {name: min(end, latest) for name, end in self._abandoned.items()}
        self._watchdog.hurry()

    def nudge(self) -> None:
        """Makes `next_signal` return. Any thread may call it."""
        self._news.put(Heard(signals.Nudged()))

    def tell_all(self, order: object) -> None:
        for link in self._links.values():
            link.send(order)

    @property
    def idle(self) -> list[int]:
        return sorted(self._links.keys() - {attempt.worker for attempt in self._attempts.values()})

    def ask(self, question: messages.Examine, until: float) -> Any:
        """Wait for an idle worker's answer. None if it is lost, or has none by `until`."""
        link = self._links[question.worker]
        self._dismissed.append(link)  # unless it answers
        link.send(question)
        with suppress(Empty):
            while True:
                news = self._news.get(timeout=max(until - time.monotonic(), 0))
                if isinstance(news, Lost) and news.worker == question.worker:
                    break
                if isinstance(news, Heard) and isinstance(news.message, messages.Answer):
                    self._dismissed.remove(link)
                    return news.message.value
        return None

    def next_signal(self, until: float) -> signals.Signal | None:
        """Wait for the next signal. None if `time.monotonic()` reaches `until` first."""
        while (now := time.monotonic()) < until:
            if self._awaited and now >= self._late_at:
                worker = self._awaited.pop()
                _log.warning(
                    "Worker %d has not started; going on with %d until it does.",
                    worker,
                    len(self._links),
                )
                return signals.WorkerLost(worker, "is late.")
            if now >= self._give_up_at:
                raise SearchFailed(
                    f"There was no worker for start_timeout={self._pool.plan.start_timeout:g} s. "
                    "Free some of the cluster, or raise start_timeout."
                )
            for name, end in self._abandoned.items():
                if now >= end:
                    worker = self._attempts[name].worker
                    return self._dismiss(worker, name, "was still at an abandoned hop.")
            if signal := self._watch(now):
                return signal
            if now >= self._step_reports.due_at:
                return self._step_reports.release()
            late_at = self._late_at if self._awaited else math.inf
            alarms = [until, late_at, self._give_up_at, self._watchdog.next_alarm, now + 60]
            alarms += [*self._abandoned.values(), self._step_reports.due_at]
            try:
                news = self._news.get(timeout=max(min(alarms) - now, 0))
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
            self._give_up_at = math.inf
            news.link.send(self._opening)
            return signals.WorkerJoined(news.link.place)
        return self._on_loss(news) if isinstance(news, Lost) else self._on_message(news.message)

    def _watch(self, now: float) -> signals.Signal | None:
        """Asks the workers of overdue hops where they stand, and acts on their answers."""
        for overdue in self._watchdog.overdue(now):
            for worker in overdue.stacks:
                self._links[worker].send(messages.ShowStack(worker))
        if (watch := self._watchdog.answered(now)) is None:
            return None
        first, *others = watch.stacks
        latest = self._attempts.get(self._latest[first])
        if watch.writing and not watch.stacks[first] and latest and not latest.writing:
            self._watchdog.restart(watch, now)  # the next hop holds the GIL, and so stops the write
            return None
        verdict, stacks = self._watchdog.verdict(watch), _describe_stacks(watch)
        if verdict != "fail":
            then = "The budget is spent, so it starts again"
            if verdict == "warn":
                then = "If it hangs, hop_timeout_s would end it"
            took = f"has taken {now - watch.sent:.0f} s, far longer than expected"
            _log.warning("%s %s. %s. %s", _name_hop(watch), took, then, stacks)
        if verdict == "warn":
            return None
        error = self._describe_timeout(watch, stacks) if verdict == "fail" else None
        self._abandoned |= {self._latest[worker]: now for worker in others}
        culprit = watch.hop.attempt if watch.writing else self._latest[first]
        return self._dismiss(first, culprit, "took too long over a hop.", error)

    def _describe_timeout(self, watch: Watch, where: str) -> str:
        return (
            f"{_name_hop(watch)} ran for over hop_timeout_s={self._watchdog.timeout_s:g} s. {where}"
        )

    def _dismiss(
        self, worker: int, culprit: str, reason: str, error: str | None = None
    ) -> signals.Signal:
        """Hang up on a worker because of an attempt.

        The pool replaces it, and reports the loss once more.
        """
        self._links[worker].hang_up()
        self._dismissed.append(self._links[worker])
        return self._on_loss(Lost(worker, reason), error, culprit)

    def _on_loss(
        self, loss: Lost, error: str | None = None, culprit: str | None = None
    ) -> signals.Signal:
        watch = self._watchdog.find_watch(loss.worker)
        if (
            watch
            and watch.asked is not None
            and not culprit
            and self._watchdog.timeout_s is not None
        ):
            error = error or self._describe_timeout(watch, f"Its worker {loss.reason}")
        for name in [name for name, each in self._attempts.items() if each.worker == loss.worker]:
            writing = self._attempts.pop(name).writing
            self._watchdog.landed(loss.worker, time.monotonic(), writing=writing)
            self._abandoned.pop(name, None)
        self._awaited.discard(loss.worker)
        if link := self._links.pop(loss.worker, None):
            self._parameter_servers.disband(link)
            _log.warning(
                "Worker %d is being replaced: it %s", loss.worker, _without_output(loss.reason)
            )
            if not self._links:
                self._give_up_at = time.monotonic() + self._pool.plan.start_timeout
        if loss.final:
            self._given_up.add(loss.worker)
            if len(self._given_up) == self.size:
                raise SearchFailed(f"No worker could be started. The last one {loss.reason}")
            _log.warning("Going on without worker %d, which %s", loss.worker, loss.reason)
        reason, error = hide_credentials([loss.reason, error])
        return signals.WorkerLost(loss.worker, reason, error, culprit)

    def _on_message(self, message: object) -> signals.Signal | None:
        match message:
            case signals.Nudged():
                return message
            case messages.ToParameterServer():
                self._parameter_servers.hear(message)
            case messages.Writing() if attempt := self._attempts.get(message.attempt):
                attempt.writing = True
                self._watchdog.computed(attempt.worker, message.held_up)
                return signals.HopComputed(message.attempt, message.seconds)
            case signals.GroupEnded() | messages.GroupHalted():
                return self._on_reply(message)
            case messages.GpuBroken() if attempt := self._attempts.get(message.attempt):
                reason = "can no longer use its GPU."
                return self._dismiss(attempt.worker, message.attempt, reason, message.error)
            case messages.Stepped():
                self._step_reports.hold(message.attempt, message.report, time.monotonic())
                self._watchdog.stepped(message.attempt, time.monotonic())
            case messages.Stack():
                self._watchdog.heard(message.worker, message.text)
            case messages.Printed() if self._echo:
                sys.stdout.write(f"{message.line}\n")
            case messages.Warned() if message.text not in self._told:
                self._told.add(message.text)
                _log.warning("A worker warns: %s", message.text)
            case messages.Noted() if message.text not in self._told:
                self._told.add(message.text)
                _log.info(message.text)
                self._say(message.text)
        return None

    def _on_reply(self, reply: signals.GroupEnded | messages.GroupHalted) -> signals.Signal | None:
        """Turn a group's reply into a signal, or raise the store's error."""
        attempt = self._attempts.pop(reply.attempt, None)
        if attempt is None:  # its worker was dismissed
            return None
        was_abandoned = self._abandoned.pop(reply.attempt, None)
        if isinstance(reply, messages.GroupHalted):
            if not was_abandoned:  # whose files may be gone, which is no fault
                raise reply.error
            reply = signals.GroupEnded(reply.attempt, {})
        done = [each for each in reply.replies.values() if isinstance(each, signals.HopSucceeded)]
        seconds = sum(each.seconds for each in done) if done else None
        self._watchdog.landed(attempt.worker, time.monotonic(), seconds, attempt.writing)
        if attempt.is_share and not done:
            self._parameter_servers.disband(self._links[attempt.worker])
        return reply


def _name_hop(watch: Watch) -> str:
    hop = watch.hop
    fold = "" if hop.fold is None else f"fold {hop.fold} of "
    company = f" with {len(watch.group) - 1} more," if len(watch.group) > 1 else ""
    return f'The "{hop.kind}" hop of {fold}trial {hop.trial}, in epoch {hop.epoch},{company}'


def _describe_stacks(watch: Watch) -> str:
    if watch.writing:
        return f"Worker {next(iter(watch.stacks))} was writing its checkpoint to the store."
    return "\n".join(
        f"Worker {worker} stood at:\n{stack}" if stack else f"Worker {worker} did not say where."
        for worker, stack in watch.stacks.items()
    )


def _without_output(reason: str) -> str:
    return reason.partition(" Its last output")[0]
