"""The hop scheduler: a signal in; events to journal and hops to run out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from cerebro import events
from cerebro.events import Checkpoint, Event, Hop, ModelKey, Place, Share, split_of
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
    abandoned: list[str] = field(default_factory=list)  # the attempts that nobody wants now
    # By worker, the trial and the checkpoint that its hop after this one is likely to need.
    likely: dict[int, tuple[ModelKey, Checkpoint]] = field(default_factory=dict)


class Scheduler:
    """Decides every hop. A trial, or each of its folds, has one hop under way at most.

    Attributes:
        flights: By worker, the hop that occupies it.
        writing: By worker, an earlier hop whose checkpoint it is writing in the background.
    """

    def __init__(
        self, state: SearchState, space: Space, policy: Policy, workers: int, max_retries: int
    ) -> None:
        self.state = state
        self.ownership = Ownership(state.layout, workers)
        self.flights: dict[int, Hop] = {}
        self.writing: dict[int, Hop] = {}
        self._abandoned: dict[str, int] = {}  # by attempt, the worker that is still at it
        self._sent: dict[str, tuple[float, tuple[Place, ...] | None]] = {}  # when, and with whom
        self._space = space
        self.policy = policy
        self._max_retries = max_retries
        self._matcher = Matcher(state, self.ownership)
        self._attempts = 0
        self._out_of_time = False
        self._may_be_open = set(range(len(state.trials)))  # for the budget to stop
        self._looks_ahead = False  # some state is large enough to be written in the background
        self._policy_has_nothing = False
        self._step = Step()
        self._now = 0.0

    @property
    def concurrency(self) -> int:
        # Counted in partitions, which never change, so that a fixed order survives a resume.
        return self.policy.trials_at_once(
            len(self.state.layout.train.partitions), self.state.num_folds
        )

    @property
    def at_rest(self) -> bool:
        """Whether the run is over: the search has ended, or is paused and its hops have ended."""
        return not self.state.has_work and not self._has_hops

    @property
    def _has_hops(self) -> bool:
        return bool(self.flights or self.writing)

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
            case signals.HopComputed():
                self._free_worker(signal)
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
            self._may_be_open.add(event.trial)
        if isinstance(event, events.TrialCreated) and event.replaces is not None:
            self._matcher.forget(event.replaces)

    def _steer(self, action: steering.Action) -> None:
        for event in steering.events_of(action, self.state, self._space):
            if isinstance(event, events.TrialStopped) or (
                isinstance(event, events.TrialExtended) and self.state.trials[event.trial].closed
            ):
                self._step.abandoned += self._abandon(event.trial)
            self._record(event)

    def _abandon(self, key: ModelKey) -> list[str]:
        """Gives up the hops of a whole trial, or of one fold, and returns their attempts.

        Their workers stay busy, and their replies change nothing.
        """
        attempts = {}
        for hops in (self.flights, self.writing):
            for worker in [worker for worker, hop in hops.items() if key in (hop.trial, hop.key)]:
                attempt = hops.pop(worker).attempt
                attempts[attempt] = worker
                del self._sent[attempt]
        self._abandoned |= attempts
        return list(attempts)

    def _free_worker(self, computed: signals.HopComputed) -> None:
        if (worker := _worker_of(computed.attempt, self.flights)) is not None:
            assert worker not in self.writing  # it replies for one write before it begins another
            hop = self.writing[worker] = self.flights.pop(worker)
            self._matcher.observe(hop.key, hop.kind, worker, computed.seconds)
            self._looks_ahead = True

    def _take_reply(self, reply: signals.Reply) -> None:
        self._abandoned.pop(reply.attempt, None)
        hops = self.flights if _worker_of(reply.attempt, self.writing) is None else self.writing
        if (worker := _worker_of(reply.attempt, hops)) is None:
            return
        hop, sent = hops.pop(worker), self._sent.pop(reply.attempt)
        if isinstance(reply, signals.HopRaised):
            self._fail(hop, reply.error, reply.blame)
            return
        if isinstance(reply, signals.CheckpointUnread):
            self._step.abandoned += self._abandon(hop.trial if reply.back_to else hop.key)
            if reply.back_to:
                self._record(events.TrialRewound(hop.trial, reply.back_to))
            return
        if hop.kind == "begin":
            hopper, builds = self.state.hopper(hop.key), self.state.builds
            if clash := builds.find_clash(hopper, reply.outcome):
                self._refuse(hop, clash)
                return
            if not builds.lacks_witness(hopper):  # another has become one meanwhile
                reply = replace(reply, outcome=replace(reply.outcome, inventory=None))
        if hop.share:
            if hop.share.rank:
                return
            self._abandon(hop.key)  # they have done their shares, and are about to say so
        if reply.outcome.diverged:  # which ends its other folds too
            self._step.abandoned += self._abandon(hop.trial)
        self._matcher.observe(hop.key, hop.kind, worker, reply.seconds)
        place = self.ownership.present[worker]
        self._record(
            events.HopFinished(
                hop.trial,
                hop.kind,
                hop.partition,
                place,
                reply.seconds,
                reply.outcome,
                *sent,
                hop.fold,
            )
        )

    def _fail(self, hop: Hop, error: str, blame: events.Blame) -> None:
        self._step.abandoned += self._abandon(hop.trial)
        self._record(events.TrialFailed(hop.trial, error, blame))

    def _refuse(self, hop: Hop, clash: str) -> None:
        """Fails a trial that a user has added; for one of the searcher's, the whole search."""
        if self.state.trials[hop.trial].added:
            self._fail(hop, clash, "config")
            return
        for other in [*self.flights.values(), *self.writing.values()]:
            self._step.abandoned += self._abandon(other.trial)
        self._record(events.SearchEnded("failed", clash))

    def _lose(self, loss: signals.WorkerLost) -> None:
        hops = [
            each.pop(loss.worker) for each in (self.flights, self.writing) if loss.worker in each
        ]
        for each in hops:
            del self._sent[each.attempt]
            self._step.abandoned += self._abandon(each.key)
        if hop := next((hop for hop in hops if loss.culprit in (None, hop.attempt)), None):
            place = self.ownership.present[loss.worker]
            self._record(events.HopLost(hop.trial, place, loss.reason, hop.fold))
            lost = self.state.hopper(hop.key).lost_hops
            if loss.error:
                self._fail(hop, loss.error, "crash")
            elif lost > self._max_retries:
                error = (
                    f"Trial {hop.trial} lost its worker {lost} time(s) in a row, so it is the "
                    "likely cause: look for a crash or for too much memory in its model and "
                    "callbacks. If the machines are to blame, raise max_retries (now "
                    f"{self._max_retries}). The last was worker {place.worker} on {place.host}, "
                    f"in epoch {hop.epoch}, which {loss.reason}"
                )
                self._fail(hop, error, "crash")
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
            for trial in map(state.trials.__getitem__, sorted(self._may_be_open)):
                if trial.stage != "ended" and not trial.reason:
                    self._step.abandoned += self._abandon(trial.id)
                    self._record(events.TrialStopped(trial.id, "budget"))
            self._may_be_open.clear()
        elif self._hopeless:
            if not self._has_hops and not any(map(_under_way, state.active.values())):
                self._record(events.SearchEnded("failed"))
            return
        elif not state.cancelled:
            self._consult_policy()
        if not state.active and not self._has_hops:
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
        if not state.rankings() and not state.cancelled:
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
        running = {hop.key for hops in (self.flights, self.writing) for hop in hops.values()}
        busy, allowed = {*self.flights, *self._abandoned.values()}, self._allowed()
        idle = [worker for worker in self.ownership.present if worker not in busy]
        for trial, seats in self._matcher.match(idle, running, self.writing, allowed):
            leader, *others = seats
            hop = self._hop(trial, seats[leader][0])
            hops = _shared(hop, seats) if trial.needs_team else {leader: hop}
            self.flights |= hops
            self._step.hops |= hops
            sent = self._now, tuple(self.ownership.present[w] for w in others) or None
            self._sent |= {each.attempt: sent for each in hops.values()}
        if self._looks_ahead:
            since = {w: (hop.key, self._sent[hop.attempt][0]) for w, hop in self.flights.items()}
            for worker, trial in self._matcher.forecast(since, allowed).items():
                if checkpoint := trial.checkpoint or (trial.origin and trial.origin.checkpoint):
                    self._step.likely[worker] = trial.key, checkpoint

    def _allowed(self) -> Callable[[TrialRecord], bool]:
        """The test of whether an active trial may have a hop now."""
        if self.state.status == "paused":
            return lambda trial: trial.closed
        if self._hopeless:
            return lambda trial: _under_way(self.state.trials[trial.id])
        if self._out_of_time and not self._winding_down and self.state.active:
            foremost = max(self.state.active.values(), key=_progress)
            return lambda trial: trial.id == foremost.id
        return lambda trial: True

    def _hop(self, trial: TrialRecord, partition: int) -> Hop:
        assert trial.stage != "paused" and trial.stage != "ended"  # noqa: PT018
        self._attempts += 1
        attempt = f"{self.state.runs}-{self._attempts}"
        hop = Hop(attempt, trial.id, trial.stage, len(trial.epochs), partition, trial.point)
        hop = replace(hop, fold=trial.fold) if trial.fold is not None else hop
        if trial.stage == "finish" and trial.best:
            hop = replace(hop, best=trial.best.checkpoint)
        if trial.stage == "begin":
            rival = next(other.point for other in self.state.trials if not other.error)
            hop = replace(hop, witness=self.state.builds.lacks_witness(trial), rival=rival)
            if trial.origin is None:
                return hop
            parent = self.state.trials[trial.origin.parent]
            hop = replace(hop, checkpoint=trial.origin.checkpoint, parent_point=parent.point)
            return replace(hop, exact=trial.added or self.policy.exact)
        count = len(self.state.layout.split(split_of(trial.stage)).partitions)
        met = len(trial.met)
        return replace(hop, checkpoint=trial.checkpoint, first=met == 0, last=met == count - 1)


def _worker_of(attempt: str, hops: dict[int, Hop]) -> int | None:
    return next((worker for worker, hop in hops.items() if hop.attempt == attempt), None)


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
    hops = (len(each.current.trained) + len(each.current.validated) for each in trial.hoppers)
    return trial.stage != "begin", sum(hops)
