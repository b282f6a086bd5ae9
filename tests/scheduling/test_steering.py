from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cerebro import events
from cerebro.errors import ConfigError, Untimely
from cerebro.events import Limits
from cerebro.scheduling import signals
from cerebro.scheduling.policies.asha import ASHA
from cerebro.scheduling.policies.full import random_sampler
from cerebro.scheduling.policies.tpe import TPESampler
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.steering import Add, Clone, Pause, Prolong, Resume, Stop, plan_action
from tests.scheduling.test_scheduler import (
    FULL,
    POLICIES,
    SPACE,
    assert_whole_epochs,
    invariants,
)
from tests.simulation import Simulation


def steered(actions, policy=FULL, limits=(3, 4), **options):
    """Every hop takes a second, and `actions` has each by its time."""
    simulation = Simulation(policy, SPACE, limits, seconds=lambda hop: 1, **options)
    for time, action in actions.items():
        simulation.at(time, signals.Steered(action))
    simulation.run(invariants)
    return simulation


def after(simulation, *actions, policy=FULL, limits=(3, 4)):
    """The actions are journalled with no driver, and then a new one runs."""
    for action in actions:
        simulation.journal += plan_action(action, SearchState.fold(simulation.journal), SPACE)
    return steered({}, policy, limits, journal=simulation.journal)


def standings(simulation):
    return [(trial.status, len(trial.epochs)) for trial in simulation.state.trials]


TRIALS = st.integers(0, 6)
PARAMS = st.fixed_dictionaries({}, optional={"x": st.sampled_from([0.5, 7])})
ACTIONS = st.one_of(
    *(st.builds(kind, st.none() | TRIALS) for kind in (Pause, Resume)),
    st.builds(Stop, st.sampled_from([None, *range(7)])),
    st.builds(Prolong, TRIALS, st.integers(1, 3)),
    st.builds(Add, PARAMS, st.none() | st.integers(1, 5)),
    st.builds(Clone, TRIALS, PARAMS, st.booleans()),
)


@settings(max_examples=400)
@given(
    policy=st.sampled_from(POLICIES),
    limits=st.builds(Limits, st.integers(2, 5), st.integers(1, 4), st.none() | st.floats(1, 60)),
    order=st.sampled_from(["dynamic", "fixed"]),
    actions=st.lists(st.tuples(st.floats(0, 40), ACTIONS), max_size=10),
    faults=st.dictionaries(st.integers(0, 80), st.sampled_from(["lose", "raise"]), max_size=3),
    key=st.sampled_from([None, "alike"]),
)
def test_any_actions_leave_whole_epochs_and_a_journal_that_tells_all(
    policy, limits, order, actions, faults, key
):
    def simulate(journal=None):
        def fate(hop):
            return faults.get(int(hop.attempt.partition("-")[2]))

        options = {"visit_order": order, "findings": lambda params, hop: {"group_key": key}}
        return Simulation(policy, SPACE, limits, fate=fate, journal=journal, **options)

    simulation = simulate()
    for time, action in actions:
        simulation.at(time, signals.Steered(action))
    for _ in range(3):
        while True:
            with suppress(ConfigError):
                state = simulation.run(invariants)
                break
        assert SearchState.fold(simulation.journal).trials == state.trials
        if state.status == "paused":
            simulation = simulate(simulation.journal + plan_action(Resume(), state, SPACE))
    assert state.ended
    assert_whole_epochs(state)
    assert state.status == "failed" or all(trial.stage == "ended" for trial in state.trials)
    for trial in state.ranking():
        assert trial.is_stored
        assert trial.score == trial.epochs[-1].score


def test_a_stopped_trial_keeps_its_last_whole_epoch_and_can_win():
    def objective(params, epochs):
        return 0 if params["x"] == SPACE.random_point(0, 1)["x"] else 1

    simulation = steered({15.5: Stop(1)}, objective=objective)
    assert standings(simulation) == [("completed", 4), ("stopped", 2), ("completed", 4)]
    assert simulation.state.status == "completed"
    assert simulation.state.ranking()[0].id == 1
    assert standings(after(simulation, limits=(3, 5)))[:2] == [("completed", 5), ("stopped", 2)]


def test_stopping_does_not_wait_for_the_trials_hop():
    simulation = Simulation(
        FULL,
        SPACE,
        (1, 3),
        seconds=lambda hop: 1000 if hop.epoch == 1 and hop.kind == "train" else 1,
    )
    simulation.at(20, signals.Steered(Stop(0)))
    assert simulation.run(invariants).status == "completed"
    assert simulation.now == 21


def test_a_paused_search_lands_its_hops_and_goes_on_to_the_same_end():
    paused = steered({7.5: Pause()}, visit_order="fixed")
    assert (paused.state.status, paused.now) == ("paused", 8)
    assert {paused.state.get_status(trial) for trial in paused.state.trials} == {"paused"}
    assert after(paused).hops == []
    for action in plan_action(Resume(), paused.state, SPACE):
        paused.journal.append(action)
    resumed = steered({}, journal=paused.journal)
    assert resumed.state.trials[1].epochs == steered({}, visit_order="fixed").state.trials[1].epochs


@pytest.mark.parametrize("action", [Resume(0), Resume()])
def test_a_search_with_only_paused_trials_left_is_paused(action):
    simulation = steered({3.5: Pause(0)})
    assert simulation.state.status == "paused"
    assert standings(simulation) == [("paused", 0), ("completed", 4), ("completed", 4)]
    assert standings(after(simulation, action)) == [("completed", 4)] * 3


def test_a_trial_stopped_in_a_paused_search_stores_its_model_and_no_other_moves():
    simulation = after(steered({15.5: Pause()}), Stop(1))
    assert [(hop.trial, hop.kind) for _, _, hop in simulation.hops] == [(1, "finish")]
    assert (simulation.state.status, simulation.state.ranking()[0].id) == ("paused", 1)


def test_a_cancel_before_the_first_run_holds():
    journal = steered({}).journal[:1]
    journal += plan_action(Stop(), SearchState.fold(journal), SPACE)
    state = steered({}, journal=journal).state
    assert (state.status, state.trials) == ("stopped", [])


def test_cancelling_stores_what_has_been_trained_and_starts_nothing():
    simulation = steered({60.5: Stop()}, limits=(40, 4))
    assert (simulation.state.status, len(simulation.state.trials)) == ("stopped", 16)
    assert all(trial.is_stored for trial in simulation.state.trials if trial.epochs)
    again = after(simulation, Add({"x": 0.5}), limits=(40, 4))
    assert (again.state.status, standings(again)[16:]) == ("stopped", [("completed", 4)])
    assert standings(after(again, limits=(41, 4))) == [("completed", 4)] * 42


def test_a_search_cancelled_at_once_is_stopped_and_not_failed():
    assert steered({0: Stop()}).state.status == "stopped"


@pytest.mark.parametrize("time", [0.5, 5.5, 24.5])
def test_extending_adds_epochs_whatever_the_trial_is_doing(time):
    assert standings(steered({time: Prolong(0, 2)}))[0] == ("completed", 6)


def test_an_ended_search_goes_on_for_an_extension():
    stopped = steered({15.5: Stop(1)})
    simulation = after(stopped, Prolong(0, 2), Prolong(1, 1))
    assert standings(simulation) == [("completed", 6), ("completed", 3), ("completed", 4)]


@pytest.mark.parametrize("policy", [*POLICIES, ASHA(TPESampler(SPACE), 1, 2, 1)])
def test_added_trials_get_all_their_epochs_beside_the_searchers_own(policy):
    state = steered({0.5: Add({"x": 9}), 1.5: Add({}, 2)}, policy, (8, 4)).state
    added = [trial for trial in state.trials if trial.added]
    assert [(t.status, len(t.epochs)) for t in added] == [("completed", 4), ("completed", 2)]
    assert added[0].params == {"x": 9}
    assert sum(trial.origin is None for trial in state.searched) == 8


def test_adding_leaves_the_searchers_draws_alone():
    policy = ASHA(random_sampler(SPACE), 1, 2, 1)
    one, other = (steered(actions, policy, (8, 4)).state for actions in ({}, {0.5: Add({})}))
    assert [trial.point for trial in one.searched] == [trial.point for trial in other.searched]


def test_a_clone_goes_on_from_its_parent_or_starts_anew():
    simulation = steered({15.5: Clone(1, {"x": 0.25}), 16: Clone(1, {}, weights=False)})
    parent, heir, twin = (simulation.state.trials[number] for number in (1, 3, 4))
    assert (heir.parent, heir.params, heir.epochs[:2]) == (1, {"x": 0.25}, parent.epochs[:2])
    assert (twin.parent, twin.params, twin.inherited) == (1, parent.params, 0)
    assert standings(after(simulation, Clone(0, {})))[3:] == [
        ("completed", 4),
        ("completed", 4),
        ("completed", 8),
    ]


def test_time_without_a_driver_is_not_spent():
    state = steered({7.5: Pause()}).state
    state.apply(events.SearchResumed(at=1e6, by_user=True))
    assert state.elapsed == 8


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (Stop(9), ConfigError, '"s" has no trial 9. Its trials are 0 to 2'),
        (Stop("1"), ConfigError, "trial_id must be an integer"),
        (Prolong(0, 0), ConfigError, "epochs must be an integer of at least 1"),
        (Prolong(0, 10**400), ConfigError, "epochs must be at most"),
        (Add({"X": 1}), ConfigError, 'params has "X", .* Did you mean "x"'),
        (Add({"x": 10**400}), ConfigError, "params.x must be a finite number"),
        (Clone(0, {}, "no"), ConfigError, "weights must be one of"),
        (Pause(), Untimely, "is completed, so there is nothing to pause"),
        (Resume(), Untimely, "is completed, so there is nothing to resume"),
        (Pause(0), Untimely, "Trial 0 has ended"),
        (Prolong(2, 1), Untimely, "Trial 2 failed"),
        (Clone(2, {}), Untimely, "Trial 2 failed, so it has no weights"),
    ],
)
def test_an_action_that_cannot_be_taken_says_why(action, error, words):
    state = steered({}, fate=lambda hop: "raise" if hop.trial == 2 else None).state
    with pytest.raises(error, match=words):
        plan_action(action, state, SPACE)


def test_no_work_is_taken_once_the_budget_is_spent():
    state = steered({}, limits=Limits(3, 50, 20)).state
    with pytest.raises(Untimely, match="has spent its time_budget_s of 20"):
        plan_action(Add({}), state, SPACE)
