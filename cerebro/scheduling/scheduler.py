"""The hop scheduler: a signal in; events to journal and hops to run out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from cerebro import events
from cerebro.events import Checkpoint, Event, Group, Hop, ModelKey, Place, Share, get_split
from cerebro.scheduling import signals, steering
from cerebro.scheduling.matching.census import Census
from cerebro.scheduling.matching.matcher import Match, Matcher
from cerebro.scheduling.model_record import ModelRecord
from cerebro.scheduling.ownership import Ownership
from cerebro.scheduling.policies.base import Create, Extend, Policy
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.trial import TrialRecord
from cerebro.space.tree import Space

HOPELESS_FAILURES = 5

Others = tuple[float, float] | None
"""The seconds of a group's members before one of them, and after it."""


@dataclass
class Step:
    """What the driver must do after one signal.

    The events are already in the state. Journal them before sending any group to its worker.
    """

    events: list[Event] = field(default_factory=list)
    groups: dict[int, Group] = field(default_factory=dict)  # by worker
    abandoned: list[str] = field(default_factory=list)  # the attempts that nobody wants now
    # By worker, the model and the checkpoint that its hop after this one is likely to need.
    likely: dict[int, tuple[ModelKey, Checkpoint]] = field(default_factory=dict)


@dataclass
class Flight:
    """A group that a worker has not answered for yet."""

    worker: int
    group: Group
    wanted: dict[ModelKey, Hop]  # the members whose replies still count
    sent: float
    team: tuple[Place, ...] | None = None  # the other workers of a data-parallel epoch
    writing: bool = False  # its checkpoints, in the background, so that its worker is free


class Scheduler:
    """Decides every hop. A model has one hop under way at most.

    Attributes:
        flights: By attempt, the groups under way.
    """

    def __init__(
        self, state: SearchState, space: Space, policy: Policy, workers: int, max_retries: int
    ) -> None:
        self.state = state
        self.ownership = Ownership(state.layout, workers)
        self.flights: dict[str, Flight] = {}
        self._space = space
        self.policy = policy
        self._max_retries = max_retries
        self._census = Census(state, workers, needs_proof=policy.adaptive)
        self._matcher = Matcher(state, self.ownership, self._census, policy.abreast)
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
        return any(flight.wanted for flight in self.flights.values())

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
            case signals.GroupEnded():
                self._land(signal)
            case signals.Steered():
                self._steer(signal.action)
            case signals.StepsReported():
                self._note_steps(signal)
                return self._step
        if self.state.status == "running":
            self._plan()
        self._step.abandoned = [name for name in self._step.abandoned if name in self.flights]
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
        for event in steering.plan_action(action, self.state, self._space):
            if isinstance(event, events.TrialStopped) or (
                isinstance(event, events.TrialExtended) and self.state.trials[event.trial].closed
            ):
                self._abandon(event.trial)
            self._record(event)

    def _abandon(self, trial: int, model: ModelKey | None = None) -> None:
        """Give up the hops of a trial, or of one of its models.

        Their workers stay busy, and their replies change nothing.
        """
        for attempt, flight in self.flights.items():
            keys = [key for key in flight.wanted if key[0] == trial and model in (None, key)]
            for key in keys:
                del flight.wanted[key]
            if keys and not flight.wanted:
                self._step.abandoned.append(attempt)

    def _note_steps(self, reported: signals.StepsReported) -> None:
        """Journal the reports of the hops that are still wanted. No decision follows from them."""
        for hop in (hop for flight in self.flights.values() for hop in flight.wanted.values()):
            if report := reported.reports.get(hop.attempt):
                event = events.StepsTaken(hop.trial, report, hop.fold, at=self._now)
                self.state.apply(event)
                self._step.events.append(event)

    def _free_worker(self, computed: signals.HopComputed) -> None:
        if flight := self.flights.get(computed.attempt):
            flight.writing = self._looks_ahead = True
            for hop in flight.wanted.values():
                self._matcher.observe(hop, flight.worker, computed.seconds / len(flight.group))

    def _land(self, ended: signals.GroupEnded) -> None:
        """Take each wanted member's reply. One may end its trial, and so later members' hops."""
        flight = self.flights.get(ended.attempt)
        if flight is None:
            return
        self._note_group(flight, is_lost=False)
        shares = _lay_out_seconds(flight, ended)
        for hop in flight.group:
            if flight.wanted.pop(hop.key, None):
                self._take_reply(flight, hop, ended.replies[hop.key], shares.get(hop.key))
        del self.flights[ended.attempt]

    def _note_group(self, flight: Flight, is_lost: bool) -> None:
        first = flight.group[0]
        key = self.state.get_model(first.key).group_key
        if key and (is_lost or first.kind == "train"):
            self._census.note_group(key, len(flight.group), is_lost)

    def _take_reply(self, flight: Flight, hop: Hop, reply: signals.Reply, others: Others) -> None:
        match reply:
            case signals.HopRaised():
                self._fail(hop, reply.error, reply.blame)
            case signals.CheckpointUnread(back_to=None):
                self._abandon(hop.trial, hop.key)
            case signals.CheckpointUnread(back_to="epoch" | "start" as back_to):
                self._abandon(hop.trial)
                self._record(events.TrialRewound(hop.trial, back_to))
            case signals.HopSucceeded() if not (hop.share and hop.share.rank):
                self._succeed(flight, hop, reply, others)

    def _succeed(
        self, flight: Flight, hop: Hop, reply: signals.HopSucceeded, others: Others
    ) -> None:
        outcome = reply.outcome
        if hop.kind == "begin":
            trial, builds = self.state.trials[hop.trial], self.state.builds
            if clash := builds.find_clash(trial, hop.fold, outcome):
                self._refuse(hop, clash)
                return
            if not builds.lacks_witness(trial, hop.fold):  # another has become one meanwhile
                outcome = replace(outcome, inventory=None)
        if hop.share:
            for other in self.flights.values():  # they have done their shares, and will say so
                other.wanted.pop(hop.key, None)
        if outcome.diverged:  # which ends its other folds too
            self._abandon(hop.trial)
        self._matcher.observe(hop, flight.worker, reply.seconds)
        place = self.ownership.present[flight.worker]
        finished = events.HopFinished(
            hop.trial, hop.kind, hop.partition, place, reply.seconds, outcome
        )
        self._record(
            replace(finished, sent=flight.sent, team=flight.team, fold=hop.fold, others=others)
        )

    def _fail(self, hop: Hop, error: str, blame: events.Blame) -> None:
        self._abandon(hop.trial)
        self._record(
            events.TrialFailed(hop.trial, error, blame, (hop.kind, hop.partition, hop.fold))
        )

    def _refuse(self, hop: Hop, clash: str) -> None:
        """Fail a trial that a user has added; for one of the searcher's, the whole search."""
        if self.state.trials[hop.trial].added:
            self._fail(hop, clash, "config")
            return
        for trial in self.state.active:
            self._abandon(trial)
        self._record(events.SearchEnded("failed", clash))

    def _lose(self, loss: signals.WorkerLost) -> None:
        attempts = [name for name, flight in self.flights.items() if flight.worker == loss.worker]
        blamed = False
        for attempt in reversed(attempts):  # the one that was computing comes first
            flight = self.flights.pop(attempt)
            for hop in flight.wanted.values():
                self._abandon(hop.trial, hop.key)
            if flight.wanted and not blamed and loss.culprit in (None, attempt):
                blamed = True
                self._blame(flight, loss)
        self.ownership.leave(loss.worker)
        self._matcher.forget()

    def _blame(self, flight: Flight, loss: signals.WorkerLost) -> None:
        """Count a loss against a group's members. Each then hops alone, which finds the guilty."""
        place = self.ownership.present[loss.worker]
        for hop in flight.wanted.values():
            self._record(events.HopLost(hop.trial, place, loss.reason, hop.fold))
        if len(flight.group) > 1:
            self._note_group(flight, is_lost=True)
            return
        lost = self.state.get_model(hop.key).lost_hops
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
                    self._abandon(trial.id)
                    self._record(events.TrialStopped(trial.id, "budget"))
            self._may_be_open.clear()
        elif self._hopeless:
            if not self._has_hops and not any(map(_is_under_way, state.active.values())):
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
        while self._has_room() and not self._policy_has_nothing:
            match self.policy.propose(state):
                case Create(point, epochs, parent, replaces):
                    number, params = len(state.trials), self._space.stored_params(point)
                    self._record(
                        events.TrialCreated(number, point, params, epochs, parent, replaces)
                    )
                case Extend(trial, epochs):
                    self._record(events.TrialExtended(trial, epochs))
                case None:
                    self._policy_has_nothing = True

    def _has_room(self) -> bool:
        """Whether one more trial may be active. Models that fill a group count as one."""
        state, active = self.state, len(self.state.active)
        if self._out_of_time:
            return not active
        if active < self.concurrency:
            return True
        if self.policy.adaptive and state.settings.visit_order == "fixed":
            return False  # its rounds must not depend on what fuses
        partitions = len(state.layout.train.partitions)
        most = self.policy.limit_fused(partitions, state.num_folds, state.limits)
        load = round(active - self._census.spared / (state.num_folds or 1), 6)
        return active < most and load + 1 <= self.concurrency

    def _conclude(self) -> None:
        """With no trial active: pauses the search, stops its waiting trials, or ends it."""
        state = self.state
        if any(trial.paused_by_user for trial in state.trials):
            self._record(events.SearchPaused())
            return
        for trial in state.trials:
            if trial.stage == "paused":
                self._record(events.TrialStopped(trial.id, "unpromoted"))
        if not (state.active or state.cancelled or self._out_of_time):
            for leader, *_ in state.rankings(with_discarded=True).values():
                if leader.is_discarded and leader.extendable:  # those that beat it have got worse
                    self._record(events.TrialExtended(leader.id, len(leader.epochs)))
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
        """Give the idle workers their next groups."""
        if self.state.ended:
            return
        flights, allowed = self.flights.values(), self._allowed()
        running = {key for flight in flights for key in flight.wanted}
        busy = {flight.worker for flight in flights if not flight.writing}
        idle = [worker for worker in self.ownership.present if worker not in busy]
        writing = [(f.worker, hop) for f in flights if f.writing for hop in f.wanted.values()]
        for match in self._matcher.match(idle, running, writing, allowed):
            self._send(match)
        if self._looks_ahead:
            since = {f.worker: (f.group, f.sent) for f in flights if f.wanted and not f.writing}
            for worker, model in self._matcher.forecast(since, allowed).items():
                if checkpoint := model.checkpoint or model.parent_checkpoint:
                    self._step.likely[worker] = model.key, checkpoint

    def _send(self, match: Match) -> None:
        leader, *others = match.seats
        group = tuple(self._make_hop(model, match.seats[leader][0]) for model in match.models)
        groups = {leader: group}
        if self._matcher.needs_team(match.models[0]):
            groups = _share_out(group[0], match.seats)
        team = tuple(self.ownership.present[worker] for worker in others) or None
        for worker, group in groups.items():
            wanted = {hop.key: hop for hop in group}
            self.flights[group[0].attempt] = Flight(worker, group, wanted, self._now, team)
        self._step.groups |= groups

    def _allowed(self) -> Callable[[TrialRecord], bool]:
        """The test of whether an active trial may have a hop now."""
        if self.state.status == "paused":
            return lambda trial: trial.closed
        if self._hopeless:
            return _is_under_way
        if self._out_of_time and not self._winding_down and self.state.active:
            foremost = max(self.state.active.values(), key=_progress)
            return lambda trial: trial.id == foremost.id
        return lambda trial: True

    def _make_hop(self, model: ModelRecord, partition: int) -> Hop:
        assert model.stage != "waiting" and model.stage != "ended"  # noqa: PT018
        state, trial = self.state, self.state.trials[model.trial]
        self._attempts += 1
        attempt, epoch = f"{state.runs}-{self._attempts}", len(model.epochs)
        hop = Hop(attempt, trial.id, model.stage, epoch, partition, trial.point, fold=model.fold)
        hop = replace(hop, planned_epochs=state.count_all_epochs(trial))
        if model.stage == "finish" and model.best:
            hop = replace(hop, best=model.best.checkpoint)
        if model.stage == "begin":
            rival = next(other.point for other in state.trials if not other.error)
            hop = replace(hop, witness=state.builds.lacks_witness(trial, model.fold), rival=rival)
            if trial.origin is None:
                return hop
            parent = state.trials[trial.origin.parent]
            hop = replace(hop, checkpoint=model.parent_checkpoint, parent_point=parent.point)
            return replace(hop, exact=trial.added or self.policy.exact)
        count = len(state.layout.split(get_split(model.stage)).partitions)
        met = len(model.visited)
        first, last, own = met == 0, met == count - 1, range(model.inherited, trial.target)
        return replace(hop, checkpoint=model.checkpoint, first=first, last=last, own_epochs=own)


def _lay_out_seconds(flight: Flight, ended: signals.GroupEnded) -> dict[ModelKey, Others]:
    """Place the members' shares of a group's seconds one after another."""
    if len(flight.group) == 1:
        return {}
    replies = ((key, ended.replies[key]) for key in flight.wanted)
    seconds = {key: r.seconds for key, r in replies if isinstance(r, signals.HopSucceeded)}
    before, total, found = 0.0, sum(seconds.values()), dict[ModelKey, Others]()
    for key, own in seconds.items():
        found[key] = round(before, 6), round(total - before - own, 6)
        before += own
    return found


def _share_out(hop: Hop, seats: dict[int, list[int]]) -> dict[int, Group]:
    """Cut a data-parallel hop into a share for each worker. The first leads."""
    groups: dict[int, Group] = {}
    for rank, (worker, partitions) in enumerate(seats.items()):
        attempt = f"{hop.attempt}.{rank}" if rank else hop.attempt
        share = Share(hop.attempt, rank, len(seats), tuple(partitions))
        groups[worker] = (
            replace(hop, attempt=attempt, partition=partitions[0], last=True, share=share),
        )
    return groups


def _is_under_way(trial: TrialRecord) -> bool:
    return trial.stage != "begin" or trial.added


def _progress(trial: TrialRecord) -> tuple[bool, int]:
    hops = (len(each.current.trained) + len(each.current.validated) for each in trial.models)
    return trial.stage != "begin", sum(hops)
