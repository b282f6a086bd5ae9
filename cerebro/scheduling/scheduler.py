"""The hop scheduler: a signal in; events to journal and hops to run out."""

from dataclasses import dataclass, field, replace

from cerebro import events
from cerebro.events import Event, Hop, Place, Share, split_of
from cerebro.scheduling import signals, steering
from cerebro.scheduling.matching import Matcher, Seats
from cerebro.scheduling.ownership import Ownership
from cerebro.scheduling.policies.base import Create, Extend, Policy
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.tree import Space

HOPELESS_FAILURES = 5


@dataclass
class Step:
    """What the driver must do after one signal.

    The events are already in the state. Journal them before sending any hop to its worker.
    """

    events: list[Event] = field(default_factory=list)
    hops: dict[int, Hop] = field(default_factory=dict)
    abandoned: list[int] = field(default_factory=list)  # workers whose hop nobody wants now


class Scheduler:
    """Decides every hop. A trial has one hop under way at most, and so has a worker."""

    def __init__(
        self, state: SearchState, space: Space, policy: Policy, workers: int, max_retries: int
    ) -> None:
        self.state = state
        self.ownership = Ownership(state.layout, workers)
        self.flights: dict[int, Hop] = {}
        self._abandoned: dict[str, int] = {}  # by attempt, the worker that is still at it
        self._sent: dict[int, tuple[float, tuple[Place, ...] | None]] = {}  # when, and with whom
        self._space = space
        self.policy = policy
        self._max_retries = max_retries
        self._matcher = Matcher(state, self.ownership)
        self._attempts = 0
        self._out_of_time = False
        self._policy_has_nothing = False
        self._step = Step()
        self._now = 0.0

    @property
    def concurrency(self) -> int:
        # Counted in partitions, which never change, so that a fixed order survives a resume.
        return self.policy.concurrency(len(self.state.layout.train.partitions))

    @property
    def at_rest(self) -> bool:
        """Whether the run is over: the search has ended, or is paused and its hops have ended."""
        return not self.state.has_work and not self.flights

    def handle(self, signal: signals.Signal, now: float) -> Step:
        """Applies one signal to the state, and says what to journal and to run."""
        self._step, self._now = Step(), now
        if self.state.ended and not isinstance(signal, signals.Steered):
            return self._step
        match signal:
            case signals.WorkerJoined():
                self.ownership.join(signal.place)
                self._matcher.forget()
            case signals.WorkerLost():
                self._lose(signal)
            case signals.OutOfTime():
                self._out_of_time = True
            case signals.HopSucceeded() | signals.HopRaised() | signals.CheckpointUnread():
                self._take_reply(signal)
            case signals.Steered():
                self._steer(signal.action)
        if self.state.status == "running":
            self._plan()
        self._dispatch()
        return self._step

    def _record(self, event: Event) -> None:
        event = replace(event, at=self._now)
        self.state.apply(event)
        self._step.events.append(event)
        if isinstance(event, events.TrialEvent):
            self._matcher.forget(event.trial)
            self._policy_has_nothing &= event.trial in self.state.active

    def _steer(self, action: steering.Action) -> None:
        for event in steering.events_of(action, self.state, self._space):
            if isinstance(event, events.TrialStopped) or (
                isinstance(event, events.TrialExtended) and self.state.trials[event.trial].closed
            ):
                self._step.abandoned += self._abandon(event.trial)
            self._record(event)

    def _abandon(self, trial: int) -> list[int]:
        """Gives up a trial's hops, and returns their workers.

        Those stay busy, and their replies change nothing.
        """
        workers = [worker for worker, hop in self.flights.items() if hop.trial == trial]
        self._abandoned |= {self.flights.pop(worker).attempt: worker for worker in workers}
        return workers

    def _take_reply(self, reply: signals.Reply) -> None:
        self._abandoned.pop(reply.attempt, None)
        worker = next((w for w, hop in self.flights.items() if hop.attempt == reply.attempt), None)
        if worker is None:
            return
        hop = self.flights.pop(worker)
        if isinstance(reply, signals.HopRaised):
            self._step.abandoned += self._abandon(hop.trial)
            self._record(events.TrialFailed(hop.trial, reply.error, reply.blame))
            return
        if isinstance(reply, signals.CheckpointUnread):
            self._step.abandoned += self._abandon(hop.trial)
            if reply.back_to:
                self._record(events.TrialRewound(hop.trial, reply.back_to))
            return
        if hop.share:
            if hop.share.rank:
                return
            self._abandon(hop.trial)  # they have done their shares, and are about to say so
        self._matcher.observe(hop.trial, hop.kind, worker, reply.seconds)
        place = self.ownership.present[worker]
        self._record(
            events.HopFinished(
                hop.trial,
                hop.kind,
                hop.partition,
                place,
                reply.seconds,
                reply.outcome,
                *self._sent[worker],
            )
        )

    def _lose(self, loss: signals.WorkerLost) -> None:
        if hop := self.flights.pop(loss.worker, None):
            self._step.abandoned += self._abandon(hop.trial)
            place = self.ownership.present[loss.worker]
            self._record(events.HopLost(hop.trial, place, loss.reason))
            lost = self.state.trials[hop.trial].lost_hops
            if loss.error:
                self._record(events.TrialFailed(hop.trial, loss.error, "crash"))
            elif lost > self._max_retries:
                error = (
                    f"Trial {hop.trial} lost its worker {lost} time(s) in a row, so it is the "
                    "likely cause: look for a crash or for too much memory in its model and "
                    "callbacks. If the machines are to blame, raise max_retries (now "
                    f"{self._max_retries}). The last was worker {place.worker} on {place.host}, "
                    f"in epoch {hop.epoch}, which {loss.reason}"
                )
                self._record(events.TrialFailed(hop.trial, error, "crash"))
        self._abandoned = {a: w for a, w in self._abandoned.items() if w != loss.worker}
        self.ownership.leave(loss.worker)
        self._matcher.forget()

    @property
    def _hopeless(self) -> bool:
        """Whether so many trials have failed, with no epoch trained, that no more may begin.

        One that is under way may still prove the builder.
        """
        state = self.state
        failures = (not trial.added for trial in state.failures)
        return not (state.epochs_trained or state.cancelled) and sum(failures) >= HOPELESS_FAILURES

    @property
    def _winding_down(self) -> bool:
        """Whether the budget is spent, and there is a result to return."""
        return self._out_of_time and any(
            trial.epochs and not trial.error for trial in self.state.trials
        )

    def _plan(self) -> None:
        """Creates, extends or stops trials, and ends the search when nothing is left."""
        state = self.state
        if self._winding_down:
            for trial in state.trials:
                if trial.stage != "ended" and not trial.reason:
                    self._step.abandoned += self._abandon(trial.id)
                    self._record(events.TrialStopped(trial.id, "budget"))
        elif self._hopeless:
            if not self.flights and not any(map(_under_way, state.active.values())):
                self._record(events.SearchEnded("failed"))
            return
        elif not state.cancelled:
            self._consult_policy()
        if not state.active and not self.flights:
            self._conclude()

    def _consult_policy(self) -> None:
        state = self.state
        if state.settings.visit_order == "fixed" and self.policy.adaptive and state.active:
            return  # otherwise the order in which results arrive would steer the search
        room = 1 if self._out_of_time else self.concurrency
        while len(state.active) < room and not self._policy_has_nothing:
            match self.policy.propose(state):
                case Create(point, epochs, parent, replaces):
                    number, params = len(state.trials), self._space.stored_params(point)
                    self._record(
                        events.TrialCreated(number, point, params, epochs, parent, replaces)
                    )
                case Extend(trial, epochs):
                    self._record(events.TrialExtended(trial, epochs, falls_back=True))
                case None:
                    self._policy_has_nothing = True

    def _conclude(self) -> None:
        """With no trial active: pauses the search, stops its waiting trials, or ends it."""
        state = self.state
        if any(trial.paused_by_user for trial in state.trials):
            self._record(events.SearchPaused())
            return
        for trial in state.trials:
            if trial.stage == "paused":
                self._record(events.TrialStopped(trial.id, "unpromoted"))
        if state.active:
            return
        if not state.ranking() and not state.cancelled:
            self._record(events.SearchEnded("failed"))
            return
        cut_short = self._out_of_time and (
            any(trial.reason == "budget" for trial in state.trials) or self.policy.propose(state)
        )
        self._record(events.SearchEnded("stopped" if cut_short or state.cancelled else "completed"))

    def _dispatch(self) -> None:
        """Gives the idle workers their next hops."""
        if self.state.ended:
            return
        running = {hop.trial for hop in self.flights.values()}
        active = self.state.active
        ready = [trial for trial in active if trial not in running]
        if self.state.status == "paused":
            ready = [trial for trial in ready if active[trial].closed]
        elif self._hopeless:
            ready = [trial for trial in ready if _under_way(active[trial])]
        elif self._out_of_time and not self._winding_down and active:
            foremost = max(active.values(), key=_progress)
            ready = [trial for trial in ready if trial == foremost.id]
        busy = {*self.flights, *self._abandoned.values()}
        idle = [worker for worker in self.ownership.present if worker not in busy]
        for trial, seats in self._matcher.match(idle, ready):
            leader, *others = seats
            hop = self._hop(trial, seats[leader][0])
            hops = _shared(hop, seats) if trial.needs_team else {leader: hop}
            self.flights |= hops
            self._step.hops |= hops
            self._sent[leader] = self._now, tuple(self.ownership.present[w] for w in others) or None

    def _hop(self, trial: TrialRecord, partition: int) -> Hop:
        assert trial.stage != "paused" and trial.stage != "ended"  # noqa: PT018
        self._attempts += 1
        attempt = f"{self.state.runs}-{self._attempts}"
        hop = Hop(attempt, trial.id, trial.stage, len(trial.epochs), partition, trial.point)
        if trial.stage == "begin":
            if trial.origin is None:
                return hop
            parent = self.state.trials[trial.origin.parent]
            hop = replace(hop, checkpoint=trial.origin.checkpoint, parent_point=parent.point)
            return replace(hop, exact=trial.added or self.policy.exact)
        count = len(self.state.layout.split(split_of(trial.stage)).partitions)
        met = len(trial.met)
        return replace(hop, checkpoint=trial.checkpoint, first=met == 0, last=met == count - 1)


def _shared(hop: Hop, seats: Seats) -> dict[int, Hop]:
    """A data-parallel hop, as a share for each worker. The first leads."""
    return {
        worker: replace(
            hop,
            attempt=f"{hop.attempt}.{rank}" if rank else hop.attempt,
            partition=partitions[0],
            last=True,
            share=Share(hop.attempt, rank, len(seats), tuple(partitions)),
        )
        for rank, (worker, partitions) in enumerate(seats.items())
    }


def _under_way(trial: TrialRecord) -> bool:
    return trial.stage != "begin" or trial.added


def _progress(trial: TrialRecord) -> tuple[bool, int]:
    return trial.stage != "begin", len(trial.current.trained) + len(trial.current.validated)
