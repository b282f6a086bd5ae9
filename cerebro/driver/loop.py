"""The driver's loop."""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from cerebro import events
from cerebro.driver.actions import ActionQueue
from cerebro.driver.checkpoints import Checkpoints, plan_repairs
from cerebro.driver.worker_group import WorkerGroup
from cerebro.errors import StoreError
from cerebro.events import Event, Group, Limits, Outcome
from cerebro.layout import Layout, SplitName
from cerebro.scheduling import signals
from cerebro.scheduling.discards import plan_discards
from cerebro.scheduling.scheduler import Scheduler
from cerebro.scheduling.steering import Action, releases
from cerebro.storage.journal import Journal
from cerebro.storage.search_folder import SearchFolder
from cerebro.tracking.listener import Listener, ends_trial
from cerebro.worker.messages import ForgetTrial, RunGroup

_SPLITS: tuple[SplitName, ...] = ("train", "val")


@dataclass
class Driver:
    """Passes signals to the scheduler, journals its events, and sends its hops to the workers.

    Nothing is acted on, deleted or reported until the journal has it. Workers free the model of a
    trial that ends.
    """

    folder: SearchFolder
    journal: Journal
    scheduler: Scheduler
    workers: WorkerGroup
    listeners: Sequence[Listener]
    store_every_hop: bool
    action_queue: ActionQueue | None = None
    layout: Layout | None = None  # with the columns that the journal withholds
    keep_models: int | None = None
    _unreported: deque[Event] = field(default_factory=deque, init=False)
    _clock_offset: float = field(default_factory=lambda: time.time() - time.monotonic(), init=False)

    def run(self, limits: Limits, fuse: bool) -> None:
        """Loop until the scheduler is at rest."""
        state, action_queue = self.scheduler.state, self.action_queue or ActionQueue()
        self._start(limits, fuse)
        checkpoints = Checkpoints(self.folder, state)
        checkpoints.sweep()
        budget = limits.time_budget_s
        deadline = math.inf if budget is None else time.monotonic() + budget - state.elapsed

        def steer(action: Action) -> list[Event]:
            return self._handle(signals.Steered(action), checkpoints)

        try:
            with checkpoints.deleter, action_queue.handled_by(steer, self.workers.nudge):
                signal: signals.Signal | None = signals.Nudged()
                if deadline <= time.monotonic():
                    signal = None
                while True:
                    if signal is None:
                        signal, deadline = signals.OutOfTime(), math.inf
                        self.workers.hurry()
                    elif isinstance(signal, signals.GroupEnded):
                        signal = self._complete(signal, checkpoints)
                    self._handle(signal, checkpoints)
                    self._report()
                    while action_queue.serve_one():
                        self._report()
                    self._discard(checkpoints)
                    if self.scheduler.at_rest:
                        break
                    signal = self.workers.next_signal(deadline)
        except BaseException:
            with suppress(StoreError):  # a resumed trial then goes back to its last epoch
                checkpoints.store_in_memory()
            raise
        checkpoints.store_in_memory()
        self.journal.close()
        checkpoints.sweep()

    def _now(self) -> float:
        """The time of day, by a clock that never steps, since events' times add up to a budget."""
        return self._clock_offset + time.monotonic()

    def _start(self, limits: Limits, fuse: bool) -> None:
        """Journal the start of the run, and the repairs that the last one left to do."""
        state, now = self.scheduler.state, self._now()
        policy = self.scheduler.policy
        attainable = policy.attainable(limits)
        trials = None if attainable == limits else attainable.num_models
        started = events.RunStarted(limits, policy.outline(attainable)[0], trials)
        if fuse != state.settings.fuse:
            started = replace(started, fuse=fuse)
        opening = [started, *plan_repairs(self.folder, state)]
        opening += releases(state) if self.action_queue is None else []
        opening = [replace(event, at=now) for event in opening]
        self.journal.append(opening)
        for event in opening:
            state.apply(event)
        self._unreported += opening

    def _complete(self, ended: signals.GroupEnded, checkpoints: Checkpoints) -> signals.GroupEnded:
        """Add to a worker's replies what only the driver can tell."""
        flight, replies = self.scheduler.flights.get(ended.attempt), dict(ended.replies)
        for key, hop in flight.wanted.items() if flight else ():
            reply = replies[key]
            if isinstance(reply, signals.CheckpointUnread):
                replies[key] = checkpoints.recover(hop, reply)
            elif isinstance(reply, signals.HopSucceeded):
                checkpoints.in_memory.update(reply.files)
                if reply.outcome.other_columns:
                    replies[key] = replace(reply, outcome=self._describe_columns(reply.outcome))
        return replace(ended, replies=replies)

    def _handle(self, signal: signals.Signal, checkpoints: Checkpoints) -> list[Event]:
        step = self.scheduler.handle(signal, self._now())
        self.journal.append(step.events)
        for attempt in step.abandoned:
            self.workers.abandon(attempt)
        for worker, group in step.groups.items():
            self.workers.run(worker, self._make_order(worker, group, checkpoints))
        for worker, (model, checkpoint) in step.likely.items():
            if not checkpoints.find_in_memory(checkpoint):
                self.workers.prefetch(worker, model, checkpoint)
        checkpoints.release(step.events)
        if any(isinstance(event, events.TrialCreated) for event in step.events):
            self._think_ahead()
        self._unreported += step.events
        return step.events

    def _discard(self, checkpoints: Checkpoints) -> None:
        """Only now that listeners have heard of a trial's end may it lose its model."""
        if planned := plan_discards(self.scheduler.state, self.keep_models):
            discarded = replace(planned, at=self._now())
            self.journal.append([discarded])
            self.scheduler.state.apply(discarded)
            checkpoints.release([discarded])

    def _describe_columns(self, outcome: Outcome) -> Outcome:
        """The outcome as it is journaled: with the columns that its trial is the first to read."""
        assert isinstance(outcome.other_columns, tuple)
        new = set(outcome.other_columns).intersection(self.scheduler.state.layout.withheld or ())
        profiles = self.layout.keeping(new).profiles if new and self.layout else None
        return replace(outcome, other_columns=True, profiles=profiles)

    def _think_ahead(self) -> None:
        """Has the next draw's model fitted while the workers train, so that none waits for it."""
        if work := self.scheduler.policy.groundwork(self.scheduler.state):
            threading.Thread(target=work, name="cerebro-sampler").start()

    def _make_order(self, worker: int, group: Group, checkpoints: Checkpoints) -> RunGroup:
        ownership = self.scheduler.ownership
        partitions = frozenset(
            (s, number) for s in _SPLITS for number in ownership.get_partitions(worker, s)
        )
        files = checkpoints.find_in_memory(*(hop.checkpoint for hop in group))
        return RunGroup(group, partitions, files, self.store_every_hop)

    def _report(self) -> None:
        """Tell the listeners of each new event.

        A listener may steer the search, and so add to what is still to be reported.
        """
        state = self.scheduler.state
        while self._unreported:
            event = self._unreported.popleft()
            if isinstance(event, events.TrialEvent) and ends_trial(event, state):
                self.workers.tell_all(ForgetTrial(event.trial))
            for listener in self.listeners:
                listener.hear(event, state)
