"""Hops with several members, on the simulated clock."""

from hypothesis import given
from hypothesis import strategies as st

from cerebro import events
from cerebro.scheduling import signals
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.steering import Stop
from tests.scheduling.test_scheduler import FULL, POLICIES, SPACE, assert_whole_epochs, invariants
from tests.simulation import Simulation, hops_in_flight


def by_parity(params, hop):
    return {"group_key": f"kind {hop.trial % 2}"}


def all_alike(params, hop):
    return {"group_key": "alike"}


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
