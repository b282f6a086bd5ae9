"""Scheduling when workers write checkpoints in the background, and fetch the next."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerebro import events
from cerebro.events import Limits, Place
from cerebro.scheduling import signals
from cerebro.scheduling.matching.matcher import Matcher
from cerebro.scheduling.matching.ready_queue import ReadyEntry, ReadyQueue
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.steering import Pause, Stop
from tests.scheduling.test_scheduler import FULL, POLICIES, SPACE, assert_whole_epochs, invariants
from tests.simulation import Simulation, hops_in_flight, reply_to
from tests.simulation_with_writes import SimulationWithWrites


def with_writes(simulation):
    invariants(simulation)
    scheduler = simulation.scheduler
    written = [hop.trial for _, hop in hops_in_flight(scheduler, writing=True)]
    assert len(written) == len(set(written))
    assert not set(written) & {hop.trial for _, hop in hops_in_flight(scheduler)}
    assert {flight.worker for flight in scheduler.flights.values()} <= {
        *scheduler.ownership.present
    }


@settings(max_examples=100)
@given(
    policy=st.sampled_from(POLICIES),
    workers=st.integers(1, 4),
    partitions=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    limits=st.builds(Limits, st.integers(1, 7), st.integers(1, 3), st.none() | st.floats(0.1, 40)),
    order=st.sampled_from(["dynamic", "fixed"]),
    parallel=st.sets(st.integers(0, 5), max_size=2),
    faults=st.dictionaries(st.integers(0, 60), st.sampled_from(["lose", "lose", "raise"])),
    write_s=st.floats(0, 3),
)
def test_any_mix_of_faults_and_writes_ends_with_whole_epochs(
    policy, workers, partitions, limits, order, parallel, faults, write_s
):
    simulation = SimulationWithWrites(
        policy,
        SPACE,
        limits,
        write_s=write_s,
        workers=workers,
        partitions=partitions,
        parallel=parallel.__contains__,
        fate=lambda hop: faults.get(len(simulation.hops)),
        visit_order=order,
    )
    state = simulation.run(with_writes)
    assert_whole_epochs(state)
    assert state.status == "failed" or all(trial.stage == "ended" for trial in state.trials)
    assert SearchState.fold(simulation.journal).trials == state.trials


@pytest.mark.parametrize("policy", POLICIES)
def test_a_fixed_order_does_not_depend_on_the_writes(policy):
    def run(kind, **options):
        state = kind(policy, SPACE, (9, 3), workers=3, visit_order="fixed", **options).run()
        return [(trial.point, trial.epochs, trial.status) for trial in state.trials]

    assert run(SimulationWithWrites, write_s=0.4) == run(Simulation)


def makespan(overlap, costs, workers):
    simulation = SimulationWithWrites(
        FULL,
        SPACE,
        (len(costs), 4),
        write_s=0.2,
        read_s=0.2,
        overlap=overlap,
        workers=workers,
        seconds=lambda hop: costs[hop.trial] * {"train": 1, "validate": 0.1}.get(hop.kind, 0),
    )
    simulation.run()
    return simulation.now


def test_with_trials_to_spare_most_moving_is_hidden():
    costs = [random.Random(n).uniform(4, 6) for n in range(16)]
    computing = sum(costs) * 4 * 1.1
    assert makespan(True, costs, 4) - computing < (makespan(False, costs, 4) - computing) / 2


def test_the_longest_trial_does_not_lose_its_worker_to_a_short_one_while_it_is_written():
    costs = [30, 3, 3, 3, 3, 3]
    assert makespan(True, costs, 2) <= makespan(False, costs, 2)


@pytest.fixture
def overlapping():
    """The only worker writes trial 0's checkpoint, and trains trial 1."""
    scheduler = Simulation(FULL, SPACE, (2, 2), workers=1, partitions=(2, 1)).scheduler
    hop = scheduler.handle(signals.WorkerJoined(Place(0)), 0).groups[0][0]
    while hop.kind == "begin" or hop.trial == 1:
        hop = scheduler.handle(reply_to(hop), 0).groups[0][0]
    step = scheduler.handle(signals.HopComputed(hop.attempt, 1), 0)
    assert (step.events, hop.trial, step.groups[0][0].trial) == ([], 0, 1)
    return scheduler, hop, step.groups[0][0]


def test_a_lost_worker_counts_against_the_trial_that_was_computing(overlapping):
    scheduler, written, _ = overlapping
    step = scheduler.handle(signals.WorkerLost(0, "was killed."), 1)
    assert [(type(event), event.trial) for event in step.events] == [(events.HopLost, 1)]
    late = reply_to(written)
    assert scheduler.handle(late, 2).events == []
    assert scheduler.state.trials[0].models[0].checkpoint == written.checkpoint


def test_a_write_that_is_the_culprit_fails_only_its_own_trial(overlapping):
    scheduler, written, _ = overlapping
    step = scheduler.handle(signals.WorkerLost(0, "hung.", "too long", written.attempt), 1)
    assert [(type(e), e.trial) for e in step.events] == [
        (events.HopLost, 0),
        (events.TrialFailed, 0),
    ]


def test_stopping_a_trial_abandons_its_write_and_not_the_hop_beside_it(overlapping):
    scheduler, written, computing = overlapping
    assert scheduler.handle(signals.Steered(Stop(0)), 1).abandoned == [written.attempt]
    assert hops_in_flight(scheduler) == [(0, computing)]
    step = scheduler.handle(signals.WorkerLost(0, "hung.", culprit=written.attempt), 2)
    assert step.events == []


def test_a_paused_search_waits_for_its_writes(overlapping):
    scheduler, written, computing = overlapping
    scheduler.handle(signals.Steered(Pause(None)), 1)
    for hop in (computing, written):
        assert not scheduler.at_rest
        step = scheduler.handle(reply_to(hop), 2)
        assert (step.events[0].trial, step.groups, step.likely) == (hop.trial, {}, {})
    assert scheduler.at_rest


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-3, 3), st.integers(0, 7))), st.data())
def test_the_ready_queue_gives_what_a_sort_would(changes, data):
    queue, entries, free = ReadyQueue(), {}, data.draw(st.integers(0, 7))
    for trial, rank, workers in changes:
        queue.discard(trial)
        entries[trial] = ReadyEntry(rank, trial, workers)
        queue.add(entries[trial])
    assert list(queue.best_for(lambda: free)) == sorted(
        entry for entry in entries.values() if entry.workers & free
    )


def test_a_decision_looks_at_few_trials_however_many_are_ready(monkeypatch):
    looked_at, match = [], Matcher.match

    def counting(self, idle, running, writing, allowed):
        return match(self, idle, running, writing, lambda t: looked_at.append(t) or allowed(t))

    monkeypatch.setattr(Matcher, "match", counting)
    monkeypatch.setattr(FULL, "concurrency", lambda workers: 200, raising=False)
    simulation = Simulation(FULL, SPACE, (200, 1), workers=3)
    simulation.run()
    assert len(looked_at) == len(simulation.hops)
