"""Hops with several members, on the simulated clock."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro import events
from cerebro.events import Limits
from cerebro.scheduling import signals
from cerebro.scheduling.matching.census import GROUP_BYTES
from cerebro.scheduling.policies.asha import ASHA
from cerebro.scheduling.policies.full import AdaptiveFullTraining, random_sampler
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.steering import Stop
from tests.scheduling.test_scheduler import FULL, POLICIES, SPACE, assert_whole_epochs, invariants
from tests.simulation import Simulation, hops_in_flight


def by_parity(params, hop):
    return {"group_key": f"kind {hop.trial % 2}"}


def all_alike(params, hop):
    return {"group_key": "alike"}


def by_width(params, hop):
    return {"group_key": f"width {hop.trial % 3}"}


def fuse(policy, limits, findings=by_width, workers=2, **options):
    """Make a simulation with three widths of unequal cost, in which groups gain."""
    rng = random.Random(0)

    def seconds(hop):
        share = {"train": 1, "validate": 0.1}.get(hop.kind, 0.01)
        return share * (1, 1.8, 4)[hop.trial % 3] * rng.uniform(0.95, 1.1)

    options |= {"seconds": seconds, "fused": lambda members: 0.2 + 0.2 * members}
    return Simulation(policy, SPACE, limits, workers=workers, findings=findings, **options)


def list_training(simulation):
    return [{hop.key for hop in group} for group in simulation.groups if group[0].kind == "train"]


def count_most_active(simulation):
    counts = []

    def count(simulation):
        counts.append(sum(not trial.closed for trial in simulation.state.active.values()))

    simulation.run(count)
    return max(counts)


@given(
    policy=st.sampled_from(POLICIES),
    workers=st.integers(1, 3),
    partitions=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    folds=st.sampled_from([0, 3]),
    faults=st.dictionaries(st.integers(0, 150), st.sampled_from(["lose", "lose", "raise"])),
)
def test_members_are_alike_and_any_faults_leave_whole_epochs(
    policy, workers, partitions, folds, faults
):
    options = {"workers": workers, "partitions": partitions, "folds": folds}
    simulation = Simulation(
        policy,
        SPACE,
        (8, 3),
        findings=by_parity,
        fate=lambda hop: faults.get(len(simulation.hops)),
        **options,
    )
    state = simulation.run(invariants)
    assert_whole_epochs(state)
    assert state.status == "failed" or all(trial.stage == "ended" for trial in state.trials)
    assert SearchState.fold(simulation.journal).trials == state.trials
    for group in simulation.groups:
        assert len({(hop.kind, hop.partition, hop.trial % 2) for hop in group}) == 1


def test_groups_change_no_decision_under_a_fixed_order():
    for policy in POLICIES:
        alone = Simulation(policy, SPACE, (9, 3), visit_order="fixed", folds=3)
        grouped = Simulation(
            policy, SPACE, (9, 3), visit_order="fixed", folds=3, findings=all_alike
        )
        for one, other in zip(alone.run().trials, grouped.run().trials, strict=True):
            assert (one.point, one.epochs, one.status) == (other.point, other.epochs, other.status)
        assert len(grouped.groups) < len(alone.groups) == len(grouped.hops)


def test_a_group_leaves_work_for_the_other_workers():
    simulation = Simulation(FULL, SPACE, (6, 4), workers=2, findings=all_alike)
    simulation.run()
    assert max(map(len, simulation.groups)) == 3


def test_only_the_member_that_kills_its_worker_fails():
    def fate(hop):
        return "lose" if (hop.trial, hop.epoch) == (2, 1) else None

    options = {"workers": 1, "partitions": (2, 2), "max_retries": 0}
    simulation = Simulation(FULL, SPACE, (4, 3), findings=all_alike, fate=fate, **options)
    assert [trial.id for trial in simulation.run().trials if trial.error] == [2]
    assert len({e.trial for e in simulation.journal if isinstance(e, events.HopLost)}) > 1


def test_a_group_is_abandoned_only_with_its_last_member():
    simulation = Simulation(FULL, SPACE, (2, 3), workers=1, findings=all_alike)

    def stop_both(simulation):
        scheduler = simulation.scheduler
        hops = [hop for _, hop in hops_in_flight(scheduler)]
        if len(hops) == 2:
            steps = [scheduler.handle(signals.Steered(Stop(hop.trial)), 0) for hop in hops]
            abandoned.extend(step.abandoned for step in steps)

    abandoned = []
    state = simulation.run(stop_both)
    first_group = next(group for group in simulation.groups if len(group) == 2)
    assert abandoned == [[], [first_group[0].attempt]]
    assert [trial.status for trial in state.trials] == ["stopped", "stopped"]


@pytest.mark.parametrize(
    ("workers", "trials", "folds", "size"),
    [(2, 48, 0, 8), (4, 48, 0, 4), (8, 48, 0, 2), (2, 12, 5, 5)],
)
def test_groups_of_unequal_cost_stay_large_and_keep_all_workers_busy(workers, trials, folds, size):
    simulation = fuse(FULL, (trials, 3), workers=workers, folds=folds)
    simulation.run()
    groups = list_training(simulation)
    assert sum(map(len, groups)) / len(groups) >= size
    busy = sum(e.seconds for e in simulation.journal if isinstance(e, events.HopFinished))
    assert busy > 0.88 * workers * simulation.now


def test_a_group_stays_together_from_first_to_last():
    simulation = fuse(FULL, (16, 4), all_alike)
    simulation.run()
    assert len(set(map(frozenset, list_training(simulation)))) == 2


def test_trials_that_begin_one_by_one_make_even_groups():
    simulation = fuse(FULL, (48, 1), by_width)
    simulation.run()
    assert [len(group) for group in list_training(simulation)[:2]] == [8, 8]


def test_a_trials_folds_hop_together():
    simulation = fuse(FULL, (4, 3), all_alike, folds=5)
    simulation.run()
    for group in list_training(simulation):
        assert len(group) == 5 * len({trial for trial, _ in group})


def test_a_model_that_is_alone_joins_no_group_until_it_gives_no_reason():
    def findings(params, hop):
        is_shy = hop.kind == "train" and hop.trial == 0 and hop.epoch == 0
        return {"group_key": "alike", "alone": "it is shy" if is_shy else None}

    simulation = Simulation(
        FULL,
        SPACE,
        (4, 6),
        workers=1,
        partitions=(2, 1),
        findings=findings,
        seconds=lambda hop: 1 + 3 * (hop.trial == 0),
    )
    simulation.run()
    sizes = [len(group) for group in list_training(simulation) if (0, 0) in group]
    assert sizes[:3] == [4, 1, 1]
    assert max(sizes[3:]) == 4


def test_the_states_of_a_group_are_bounded():
    simulation = fuse(
        FULL, (24, 1), lambda *_: {"group_key": "big", "state_bytes": GROUP_BYTES // 3}
    )
    simulation.run()
    assert max(map(len, simulation.groups)) == 3


def test_groups_that_their_workers_cannot_hold_become_smaller():
    def fate(hop):
        return "lose" if len(simulation.groups[-1]) > 4 else None

    simulation = fuse(FULL, (16, 6), all_alike, workers=1, fate=fate)
    assert not simulation.run().failures
    assert sum(len(group) > 4 for group in simulation.groups) <= 3
    assert max(map(len, list_training(simulation)[-6:])) > 1


def test_the_members_of_a_group_are_laid_end_to_end_in_time():
    simulation = fuse(FULL, (4, 1), all_alike, workers=1)
    simulation.run()
    hops = [e for e in simulation.journal if isinstance(e, events.HopFinished)]
    assert any(hop.others for hop in hops)
    for hop, following in pairwise(hops):
        assert hop.span[1] == pytest.approx(following.span[0], abs=1e-5)
        assert hop.span[1] - hop.span[0] == pytest.approx(hop.seconds, abs=1e-5)


def test_a_population_that_fuses_stays_abreast():
    def check(simulation):
        epochs = [len(trial.epochs) for trial in simulation.state.active.values()]
        spreads.append(max(epochs, default=0) - min(epochs, default=0))

    spreads = []
    fuse(PBT(SPACE, 1, 0.25, 0.25), (12, 8)).run(check)
    assert max(spreads) <= 3


HALVING = ASHA(random_sampler(SPACE), 1, 3, 1)


@pytest.mark.parametrize(
    "options",
    [
        {"findings": lambda params, hop: {"group_key": f"shape {hop.trial}"}},
        {"findings": lambda params, hop: {"group_key": "alike", "alone": "it is shy"}},
        {"findings": lambda params, hop: {"group_key": "big", "state_bytes": GROUP_BYTES}},
        {"fuse": False},
        {"visit_order": "fixed"},
    ],
)
def test_no_more_trials_are_active_unless_they_fuse(options):
    simulation = Simulation(HALVING, SPACE, (20, 3), **{"findings": all_alike} | options)
    assert count_most_active(simulation) == 4


@pytest.mark.parametrize(
    ("policy", "limits", "most"),
    [
        (FULL, Limits(70, 1), 64),
        (HALVING, Limits(40, 1, 1e6), 16),
        (AdaptiveFullTraining(random_sampler(SPACE), None), Limits(48, 1), 6),
        (AdaptiveFullTraining(random_sampler(SPACE), 2), Limits(32, 1), 2),
    ],
)
def test_trials_that_fuse_make_room_for_more_up_to_a_limit(policy, limits, most):
    assert count_most_active(fuse(policy, limits, all_alike)) == most
