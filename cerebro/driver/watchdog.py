"""Noticing the hops that take too long. It is told the time, and does no I/O."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from cerebro.events import Group, Hop, HopKind

LEAST_PATIENCE_S = 20.0
FIRST_PATIENCE_S = 600.0
"""For a hop that has no earlier one to go by."""
STACK_WAIT_S = 3.0


@dataclass
class Watch:
    """A group in flight. A data-parallel one has several workers, each with its stack once asked.

    One that is `writing` its checkpoints shares its worker with the group after it.
    """

    group: Group
    sent: float
    stacks: dict[int, str | None] = field(default_factory=dict)
    asked: float | None = None
    reported: bool = False
    writing: bool = False
    stepped: float = -math.inf  # when it last reported steps

    @property
    def hop(self) -> Hop:
        """The first member, by whose earlier hops all are judged."""
        return self.group[0]


class Watchdog:
    """Knows how long each trial's hops have taken, and so when one is overdue.

    With `timeout_s`, a hop is overdue after that long, and its trial fails. Without, it is overdue
    once it has reported no step for about ten times its trial's longest, and is only reported. But
    once the search is `hurried`, by the end of its budget, it is tried again, with four times the
    patience.
    """

    def __init__(self, timeout_s: float | None) -> None:
        self.timeout_s = timeout_s
        self._hurried = False
        self._watches: dict[str, Watch] = {}  # by attempt; a team goes by its leader's
        self._longest: dict[int | None, dict[HopKind, float]] = {}  # by trial; None for all trials
        self._retries = Counter[int]()

    def sent(self, worker: int, group: Group, now: float) -> None:
        attempt = group[0].share.team if group[0].share else group[0].attempt
        self._watches.setdefault(attempt, Watch(group, now)).stacks[worker] = None

    def stepped(self, attempt: str, now: float) -> None:
        """Note that a hop has taken steps, and so does not hang."""
        for watch in self._watches.values():
            if any(hop.attempt == attempt for hop in watch.group):
                watch.stepped = now

    def computed(self, worker: int, held_up: float) -> None:
        """Note that a worker's hop is now writing. The seconds it was `held_up` do not count."""
        if watch := self.find_watch(worker):
            watch.writing = True
            watch.sent += held_up
            if not watch.reported:
                watch.asked = None

    def landed(
        self, worker: int, now: float, seconds: float | None = None, writing: bool = False
    ) -> None:
        """Note that a worker's hop has ended. `seconds` are its own work's, if it succeeded."""
        if (watch := self.find_watch(worker, writing)) is None:
            return
        del watch.stacks[worker]
        hop = watch.hop
        if not watch.stacks:
            del self._watches[hop.attempt]
        if seconds is not None:  # building and moving take longer at times, but not ten times
            patience = (10 * seconds + 2 * (now - watch.sent - seconds)) / len(watch.group)
            for trial in (None, *(member.trial for member in watch.group)):
                longest = self._longest.setdefault(trial, {})
                longest[hop.kind] = max(longest.get(hop.kind, 0), patience)

    def find_watch(self, worker: int, writing: bool = False) -> Watch | None:
        watches = self._watches.values()
        return next((w for w in watches if worker in w.stacks and w.writing == writing), None)

    def heard(self, worker: int, stack: str) -> None:
        for watch in self._watches.values():
            if worker in watch.stacks and watch.asked is not None:
                watch.stacks[worker] = stack

    def restart(self, watch: Watch, now: float) -> None:
        """Gives an overdue hop its whole time again."""
        watch.sent, watch.asked = now, None

    def hurry(self) -> None:
        self._hurried = True
        for watch in self._watches.values():
            if watch.reported:
                watch.asked, watch.reported = None, False

    @property
    def next_alarm(self) -> float:
        """The time at which `overdue` or `answered` may next have something to return."""
        return min(map(self._alarm, self._watches.values()), default=math.inf)

    def overdue(self, now: float) -> list[Watch]:
        """The hops whose workers should now be asked for their stacks."""
        due = [w for w in self._watches.values() if w.asked is None and self._alarm(w) <= now]
        for watch in due:
            watch.asked = now
        return due

    def answered(self, now: float) -> Watch | None:
        """An overdue hop whose stacks have come, or have been waited for long enough."""
        for watch in self._watches.values():
            waiting = watch.asked is not None and not watch.reported
            if waiting and (all(watch.stacks.values()) or self._alarm(watch) <= now):
                return watch
        return None

    def verdict(self, watch: Watch) -> Literal["fail", "retry", "warn"]:
        """What to do about an overdue hop, which then counts as reported."""
        watch.reported = True
        if self.timeout_s is not None:
            return "fail"
        if self._hurried and self._usual(watch.hop) is not None:
            self._retries[watch.hop.trial] += 1
            return "retry"
        return "warn"

    def _alarm(self, watch: Watch) -> float:
        if watch.asked is not None:
            return math.inf if watch.reported else watch.asked + STACK_WAIT_S
        if self.timeout_s is not None:
            return watch.sent + self.timeout_s * len(watch.group)
        usual = self._usual(watch.hop)
        patience = FIRST_PATIENCE_S if usual is None else max(LEAST_PATIENCE_S, usual)
        since = max(watch.sent, watch.stepped)
        return since + patience * len(watch.group) * 4.0 ** self._retries[watch.hop.trial]

    def _usual(self, hop: Hop) -> float | None:
        """How long the hop may take, going by earlier ones; None if there are none.

        A trial's first hop of training is judged by those of other trials, if there are any.
        """
        own = self._longest.get(hop.trial, {})
        if "train" in own or hop.kind in own:
            return max(own.values())
        return self._longest.get(None, {}).get(hop.kind)
