import math
import random
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerebro import events
from cerebro.events import Limits, Place, get_split
from cerebro.scheduling import signals
from cerebro.scheduling.policies.asha import ASHA
from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.state import SearchState
from cerebro.space.tree import Space
from cerebro.tune import hp_uniform
from tests.simulation import Simulation, hops_in_flight, reply_to

SPACE = Space({"x": hp_uniform(0, 1)})
FULL = FullTraining(random_sampler(SPACE))
POLICIES = [FULL, ASHA(random_sampler(SPACE), 1, 2, 1), PBT(SPACE, 1, 0.5, 0.25)]


def invariants(simulation):
    scheduler, state = simulation.scheduler, simulation.state
    ownership, flights = scheduler.ownership, hops_in_flight(scheduler)
    flying = [hop.key for _, hop in flights if not (hop.share and hop.share.rank)]
    assert len(flying) == len(set(flying)), "a model is in two places"
    computing = [flight.worker for flight in scheduler.flights.values() if not flight.writing]
    assert len(computing) == len(set(computing)), "a worker has two groups"
    assert set(computing) <= set(ownership.present)
    for _, hop in flights:
        assert hop.kind == "begin" or hop.checkpoint == state.get_model(hop.key).checkpoint
    for split in ("train", "val"):
        owned = [p for worker in ownership.present for p in ownership.get_partitions(worker, split)]
        assert len(owned) == len(set(owned)), "a partition has two owners"


def no_needless_idling(simulation):
    invariants(simulation)
    scheduler = simulation.scheduler
    flights = hops_in_flight(scheduler)
    flying = {hop.trial for _, hop in flights}
    for worker in set(scheduler.ownership.present) - {worker for worker, _ in flights}:
        for trial in simulation.state.active.values():
            if trial.id not in flying:
                [model] = trial.models
                owned = scheduler.ownership.get_partitions(worker, get_split(model.stage))
                assert set(owned) <= set(model.visited)


def assert_whole_epochs(state):
    for epoch in (epoch for trial in state.trials for epoch in trial.epochs):
        assert sorted(epoch.trained) == list(range(len(state.layout.train.partitions)))
        assert sorted(epoch.validated) == list(range(len(state.layout.val.partitions)))


@given(
    policy=st.sampled_from(POLICIES),
    workers=st.integers(1, 5),
    partitions=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    limits=st.tuples(st.integers(1, 8), st.integers(1, 4)),
    times=st.lists(st.floats(0, 100), min_size=1, max_size=20),
)
def test_every_trial_meets_every_partition_once_an_epoch(
    policy, workers, partitions, limits, times
):
    rng = random.Random(0)
    simulation = Simulation(
        policy,
        SPACE,
        limits,
        workers=workers,
        partitions=partitions,
        seconds=lambda hop: rng.choice(times),
    )
    state = simulation.run(no_needless_idling)
    assert state.status == "completed"
    assert_whole_epochs(state)
    assert all(hop.partition % workers == worker for _, worker, hop in simulation.hops)
    assert max(len(trial.epochs) for trial in state.trials) == limits[1]
    assert SearchState.fold(simulation.journal).trials == state.trials


@settings(max_examples=200)
@given(
    policy=st.sampled_from(POLICIES),
    workers=st.integers(1, 4),
    limits=st.builds(Limits, st.integers(1, 8), st.integers(1, 4), st.none() | st.floats(0.1, 40)),
    order=st.sampled_from(["dynamic", "fixed"]),
    faults=st.dictionaries(st.integers(0, 80), st.sampled_from(["lose", "lose", "raise"])),
    timing=st.integers(0, 99),
)
def test_any_mix_of_faults_ends_with_whole_epochs(policy, workers, limits, order, faults, timing):
    simulation = Simulation(
        policy,
        SPACE,
        limits,
        workers=workers,
        fate=lambda hop: faults.get(int(hop.attempt.partition("-")[2])),
        visit_order=order,
        timing=timing,
    )
    state = simulation.run(invariants)
    assert_whole_epochs(state)
    assert bool(state.ranking()) == (state.status != "failed")
    assert state.status == "failed" or all(trial.stage == "ended" for trial in state.trials)
    assert SearchState.fold(simulation.journal).trials == state.trials


@pytest.mark.parametrize("policy", POLICIES)
def test_a_fixed_order_does_not_depend_on_timing(policy):
    def run(timing):
        state = Simulation(
            policy, SPACE, (9, 4), workers=3, visit_order="fixed", timing=timing
        ).run()
        return [(trial.point, trial.epochs, trial.status) for trial in state.trials]

    assert run(1) == run(2) == run(3)


@settings(max_examples=200)
@given(
    policy=st.sampled_from(POLICIES),
    workers=st.integers(1, 4),
    partitions=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    parallel=st.sets(st.integers(0, 5)),
    faults=st.dictionaries(st.integers(0, 80), st.sampled_from(["lose", "raise"]), max_size=4),
)
def test_data_parallel_trials_hold_all_partitions_among_hopping_ones(
    policy, workers, partitions, parallel, faults
):
    simulation = Simulation(
        policy,
        SPACE,
        (5, 3),
        workers=workers,
        partitions=partitions,
        parallel=parallel.__contains__,
        fate=lambda hop: faults.get(len(simulation.hops)),
    )
    state = simulation.run(invariants)
    assert_whole_epochs(state)
    assert all(trial.stage == "ended" for trial in state.trials)
    assert SearchState.fold(simulation.journal).trials == state.trials
    teams = defaultdict(list)
    for _, _, hop in simulation.hops:
        assert bool(hop.share) == (hop.kind == "train" and hop.trial in parallel)
        if hop.share:
            teams[hop.share.team] += hop.share.partitions
    assert all(sorted(team) == list(range(partitions[0])) for team in teams.values())


def test_hopping_trials_do_not_starve_a_data_parallel_one():
    limits = Limits(8, 1000, 400)
    state = Simulation(FULL, SPACE, limits, workers=3, parallel=lambda trial: trial == 5).run()
    epochs = [len(trial.epochs) for trial in state.trials]
    assert max(epochs) - 2 <= min(epochs) > 5


def test_there_is_no_barrier_between_epochs():
    def seconds(hop):
        return 100 if hop.trial == 0 and hop.kind == "validate" and hop.last else 1

    simulation = Simulation(FULL, SPACE, (4, 3), workers=4, partitions=(2, 4), seconds=seconds)
    simulation.run()
    starts = {(hop.trial, hop.epoch): now for now, _, hop in reversed(simulation.hops)}
    assert min(starts[trial, 2] for trial in (1, 2, 3)) < starts[0, 2]


def test_the_longest_remaining_work_goes_first():
    def seconds(hop):
        return (10 if hop.trial == 3 else 1) * (hop.kind == "train")

    simulation = Simulation(FULL, SPACE, (4, 3), workers=1, seconds=seconds)
    simulation.run()
    trained = [hop.trial for _, _, hop in simulation.hops if hop.kind == "train"]
    assert trained[:6] == [0, 1, 2, 3, 3, 3]


def test_others_take_a_lost_workers_partitions_until_it_is_replaced():
    scheduler = Simulation(FULL, SPACE, (2, 1)).scheduler
    scheduler.handle(signals.WorkerJoined(Place(0)), 0)
    assert scheduler.ownership.get_partitions(0, "train") == [0]
    scheduler.handle(signals.WorkerLost(1, "is late."), 0)
    assert scheduler.ownership.get_partitions(0, "train") == [0, 1]
    scheduler.handle(signals.WorkerJoined(Place(1)), 0)
    assert [scheduler.ownership.get_partitions(worker, "train") for worker in (0, 1)] == [[0], [1]]


def test_a_late_reply_changes_nothing():
    scheduler = Simulation(FULL, SPACE, (1, 1)).scheduler
    hop = scheduler.handle(signals.WorkerJoined(Place(0)), 0).groups[0][0]
    scheduler.handle(signals.WorkerLost(0, "froze."), 1)
    retry = scheduler.handle(signals.WorkerJoined(Place(0)), 2).groups[0][0]
    step = scheduler.handle(reply_to(hop, signals.HopRaised("late", "code")), 3)
    assert (step.events, step.groups, hops_in_flight(scheduler)) == ([], {}, [(0, retry)])


def test_a_trial_that_keeps_killing_workers_is_named_and_the_rest_go_on():
    def fate(hop):
        return "lose" if (hop.trial, hop.kind) == (1, "train") else None

    simulation = Simulation(FULL, SPACE, (3, 2), fate=fate, max_retries=2)
    state = simulation.run(invariants)
    assert [trial.status for trial in state.trials] == ["completed", "failed", "completed"]
    assert "Trial 1 lost its worker 3 time(s)" in state.trials[1].error
    assert sum(isinstance(event, events.HopLost) for event in simulation.journal) == 3


def test_five_failures_before_any_epoch_stop_the_search():
    state = Simulation(FULL, SPACE, (100, 2), workers=1, fate=lambda hop: "raise").run()
    assert (state.status, len(state.failures)) == ("failed", 5)


def test_a_trial_under_way_may_still_prove_the_builder():
    state = Simulation(FULL, SPACE, (12, 2), fate=lambda hop: hop.trial % 6 and "raise").run()
    assert [trial.id for trial in state.trials if trial.status == "completed"] == [0, 6]


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_best_finite_score_wins(mode):
    def objective(params, epochs):
        return params["x"] if 0.2 < params["x"] < 0.8 else math.nan

    state = Simulation(FULL, SPACE, (20, 2), objective=objective, mode=mode).run()
    finite = [trial.point["x"] for trial in state.trials if trial.status == "completed"]
    assert 0 < len(finite) < 20
    assert state.ranking()[0].score == {"min": min, "max": max}[mode](finite)


def test_a_budget_ends_the_search_with_whole_epochs_and_a_larger_one_goes_on():
    first = Simulation(FULL, SPACE, Limits(3, 50, 30.0))
    state = first.run()
    assert state.status == "stopped"
    assert first.now < 36
    for trial in state.trials:
        assert (trial.status, trial.score) == ("stopped", trial.epochs[-1].score)
    state = Simulation(FULL, SPACE, (3, 50), journal=first.journal).run()
    assert [(t.status, len(t.epochs)) for t in state.trials] == [("completed", 50)] * 3


def test_a_budget_too_short_for_any_epoch_still_gives_one_result():
    state = Simulation(FULL, SPACE, Limits(6, 50, 0.1)).run()
    assert (state.status, state.epochs_trained, len(state.ranking())) == ("stopped", 1, 1)


@pytest.mark.parametrize("policy", POLICIES)
def test_more_epochs_and_models_extend_a_finished_search(policy):
    first = Simulation(policy, SPACE, (4, 2))
    before = [list(trial.epochs) for trial in first.run().trials]
    state = Simulation(policy, SPACE, (6, 4), journal=first.journal).run(invariants)
    assert sum(trial.origin is None for trial in state.trials) == 6
    assert len(state.ranking()[0].epochs) == 4
    assert [t.epochs[: len(old)] for t, old in zip(state.trials, before, strict=False)] == before


def test_under_a_budget_cheap_and_dear_trials_get_as_far():
    space = Space({"x": hp_uniform(0, 1)})
    policy, limits = FullTraining(random_sampler(space)), Limits(4, 1000, 500)
    state = Simulation(policy, space, limits, seconds=lambda hop: 1 + hop.trial / 2).run()
    epochs = [len(trial.epochs) for trial in state.trials]
    assert max(epochs) - 2 <= min(epochs) > 10
