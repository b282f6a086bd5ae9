"""The real scheduler on a simulated clock, with a stand-in for Keras."""

import heapq
import itertools
import math
import random

from cerebro import events
from cerebro.events import Limits, Outcome, Place, Settings
from cerebro.layout import Fold, Layout, Piece, Split
from cerebro.scheduling import signals
from cerebro.scheduling.scheduler import Scheduler
from cerebro.scheduling.state import SearchState
from cerebro.storage.search_folder import name_checkpoint, name_model_folder


def layout_of(train, val, folds=0):
    def split(count):
        return Split("data", "digest", tuple((Piece(f"{n}", 0, 10),) for n in range(count)))

    each = Fold(split(train).partitions, split(val).partitions, {}, {})
    columns = ("features",), ("label",), {}
    return Layout(split(train), split(val), *columns, folds=(each,) * folds or None)


def pretend(hop, score, parallel=False, **more):
    """What a worker would answer."""
    findings = {}
    if hop.kind == "begin":
        findings = {"mode": "min", "parallel": "average" if parallel else None}
    elif hop.kind == "validate" and hop.last:
        findings = {"logs": {"val_loss": score}, "score": score, "diverged": math.isnan(score)}
    elif hop.kind == "finish" and hop.epoch:
        findings = {"model": name_model_folder(hop)}
    return Outcome(name_checkpoint(hop), **findings, **more)


def reply_to(hop, reply=None):
    """The signal that ends a group of one."""
    reply = reply or signals.HopSucceeded(pretend(hop, 1), 1)
    return signals.GroupEnded(hop.attempt, {hop.key: reply})


def hops_in_flight(scheduler, writing=False):
    """The hops whose replies are wanted, by worker."""
    flights = (flight for flight in scheduler.flights.values() if flight.writing == writing)
    return [(flight.worker, hop) for flight in flights for hop in flight.wanted.values()]


class Simulation:
    """`objective(params, epochs)` gives a score, and `seconds(hop)` a hop's duration.

    A group of n models with a key takes `fused(n)` times as long as one of them would.
    """

    def __init__(
        self,
        policy,
        space,
        limits,
        *,
        workers=2,
        partitions=None,
        objective=lambda params, epochs: params["x"] + 1 / epochs,
        seconds=None,
        fate=lambda hop: None,
        journal=None,
        max_retries=3,
        timing=0,
        parallel=lambda trial: False,
        findings=lambda params, hop: {},
        fused=lambda members: members,
        folds=0,
        warm_start=None,
        **settings,
    ):
        layout = layout_of(*(partitions or (workers, workers)), folds)
        self.journal = list(
            journal or [events.SearchCreated("s", {}, Settings(**settings), layout, warm_start)]
        )
        self.journal.append(
            events.RunStarted(limits if type(limits) is Limits else Limits(*limits))
        )
        self.state = SearchState.fold(self.journal)
        self.scheduler = Scheduler(self.state, space, policy, workers, max_retries)
        self.space, self.objective, self.fate = space, objective, fate
        self.parallel, self.findings, self.fused = parallel, findings, fused
        rng = random.Random(timing)
        self.seconds = seconds or (lambda hop: rng.uniform(0.5, 1.5))
        self.now, self.hops, self.groups = 0.0, [], []
        self._agenda, self._order = [], itertools.count()
        for worker in range(workers):
            self.at(0, signals.WorkerJoined(Place(worker)))
        if self.state.limits.time_budget_s:
            self.at(self.state.limits.time_budget_s, signals.OutOfTime())

    def at(self, time, signal):
        heapq.heappush(self._agenda, (time, next(self._order), signal))

    def run(self, check=lambda simulation: None):
        while not (self.scheduler.at_rest or self.state.ended):
            assert self._agenda, "the search hangs"
            self.now, _, signal = heapq.heappop(self._agenda)
            step = self.scheduler.handle(signal, self.now)
            self.journal += step.events
            for worker, group in step.groups.items():
                self.groups.append(group)
                self._start(worker, group)
            check(self)
        return self.state

    def _start(self, worker, group):
        seconds, replies, fates = 0, {}, set()
        for hop in group:
            own_seconds, fate = self.seconds(hop), self.fate(hop)
            model = self.state.get_model(hop.key)
            if model.group_key and not model.is_alone and hop.kind in ("train", "validate"):
                own_seconds *= self.fused(len(group)) / len(group)
            self.hops.append((self.now, worker, hop))
            replies[hop.key] = self._reply(hop, own_seconds, fate)
            seconds += own_seconds
            fates.add(fate)
        end, ended = self.now + seconds, signals.GroupEnded(group[0].attempt, replies)
        if hop.share and not hop.share.rank:  # it hears from the others, who are sent after it
            end += 2
        if "lose" in fates:
            self.at(end, signals.WorkerLost(worker, "was killed."))
            self.at(end + seconds, ended)  # too late
            self.at(end + 2 * seconds, signals.WorkerJoined(Place(worker)))
        else:
            self.at(end, ended)

    def _reply(self, hop, seconds, fate):
        params = self.space.params(hop.point)
        score = self.objective(params, hop.epoch + 1) + (hop.fold or 0) / 100
        outcome = pretend(hop, score, self.parallel(hop.trial), **self.findings(params, hop))
        if fate == "raise":
            return signals.HopRaised(f"bug in {hop.trial}", "code")
        return signals.HopSucceeded(outcome, seconds)
