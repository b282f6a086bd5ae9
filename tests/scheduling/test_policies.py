import math
from statistics import median

import pytest

from cerebro import events
from cerebro.scheduling.policies.asha import ASHA, rung_epochs
from cerebro.scheduling.policies.full import AdaptiveFullTraining, FullTraining, random_sampler
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.policies.tpe import TPESampler
from cerebro.space.tree import Space
from cerebro.tune import hp_choice, hp_loguniform, hp_quniform, hp_uniform
from tests.simulation import Simulation

LINE = Space({"x": hp_uniform(0, 1)})
BOWL = Space({"x": hp_uniform(-3, 3), "lr": hp_loguniform(low=1e-6, high=1)})


def bowl(params, epochs):
    return (params["x"] - 1) ** 2 + (math.log10(params["lr"]) + 2) ** 2 + 1 / epochs


def asha(space=LINE, eta=3, brackets=1):
    return ASHA(random_sampler(space), 1, eta, brackets)


def best(policy, limits, seed):
    state = Simulation(policy, BOWL, limits, objective=bowl, seed=seed, timing=seed).run()
    return state.ranking()[0].score, state.epochs_trained


def test_rungs_are_counted_in_integers():
    assert rung_epochs(1, 3, 243) == [1, 3, 9, 27, 81, 243]
    assert rung_epochs(2, 4, 10) == [2, 8, 10]
    assert rung_epochs(5, 3, 5) == [5]


def test_asha_promotes_as_in_the_paper():
    class OneAtATime(ASHA):
        def concurrency(self, workers):
            return 1

    losses = [0.1, 0.2, 0.9, 0.9, 0.9, 0.9]
    policy = OneAtATime(lambda state: {"x": losses[len(state.trials)]}, 1, 3, 1)
    simulation = Simulation(policy, LINE, (6, 3), objective=lambda params, epochs: params["x"])
    simulation.run()
    decisions = [
        ("new" if isinstance(event, events.TrialCreated) else "up", event.trial)
        for event in simulation.journal
        if isinstance(event, events.TrialCreated | events.TrialExtended)
    ]
    new = [("new", n) for n in range(6)]
    assert decisions == [*new[:3], ("up", 0), *new[3:], ("up", 1)]


@pytest.mark.parametrize("seed", range(10))
def test_asha_ends_trials_at_rungs_for_under_half_the_epochs(seed):
    state = Simulation(asha(), LINE, (27, 9), seed=seed, timing=seed).run()
    ends = {(len(trial.epochs), trial.status) for trial in state.trials}
    assert ends == {(1, "stopped"), (3, "stopped"), (9, "completed")}
    assert len(state.trials) == 27
    assert state.epochs_trained < 27 * 9 / 2
    assert state.ranking()[0].point == min((t.point for t in state.trials), key=lambda p: p["x"])


def test_asha_trains_one_trial_fully_even_with_two():
    state = Simulation(asha(), LINE, (2, 9)).run()
    assert [len(t.epochs) for t in sorted(state.trials, key=lambda t: t.point["x"])] == [9, 1]


def test_hyperband_starts_fewer_trials_on_higher_rungs():
    state = Simulation(asha(brackets=3), LINE, (33, 9)).run()
    starts = [trial.first_target for trial in state.trials]
    assert [starts.count(epochs) for epochs in (1, 3, 9)] == [18, 9, 6]


@pytest.mark.parametrize("policy", [asha(), PBT(LINE, 1, 0.25, 0.25)])
def test_no_barrier_idles_the_workers(policy):
    simulation = Simulation(policy, LINE, (120, 9), workers=4)
    simulation.run()
    busy = sum(e.seconds for e in simulation.journal if isinstance(e, events.HopFinished))
    assert busy / (4 * simulation.now) > 0.8


def test_tpe_beats_random_search_at_equal_trials():
    seeds = range(12)
    tpe = [best(AdaptiveFullTraining(TPESampler(BOWL), None), (30, 1), s)[0] for s in seeds]
    random = [best(FullTraining(random_sampler(BOWL)), (30, 1), s)[0] for s in seeds]
    assert median(tpe) - 1 < (median(random) - 1) / 2


@pytest.mark.slow
def test_asha_beats_random_search_at_equal_epochs():
    halving, random = [], []
    for seed in range(20):
        score, epochs = best(asha(BOWL), (40, 9), seed)
        halving.append(score)
        random.append(best(FullTraining(random_sampler(BOWL)), (math.ceil(epochs / 9), 9), seed)[0])
    assert median(halving) < median(random)
    assert all(one <= other for one, other in zip(halving, random, strict=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda space: AdaptiveFullTraining(TPESampler(space), 2),
        lambda space: ASHA(TPESampler(space), 1, 2, 2),
        lambda space: PBT(space, 1, 0.5, 0.25),
    ],
)
def test_every_dimension_means_the_same_under_every_searcher(make):
    space = Space(
        {
            "x": hp_loguniform(-4, -1),
            "width": hp_quniform(16, 64, 16),
            "opt": hp_choice(
                [{"name": "adam"}, {"name": "sgd", "decay": hp_choice([(0, 1), None])}]
            ),
        }
    )

    def objective(params, epochs):
        return math.nan if params["width"] == 64 else params["x"]

    state = Simulation(make(space), space, (16, 4), objective=objective).run()
    assert len(state.trials) >= 16
    for params in (trial.params for trial in state.trials):
        assert 1e-4 <= params["x"] <= 1e-1
        assert (type(params["width"]), params["width"] in (16, 32, 48, 64)) == (int, True)
        assert params["opt"] in [{"name": "adam"}] + [
            {"name": "sgd", "decay": decay} for decay in ((0, 1), None)
        ]


def test_pbt_replaces_weak_trials_with_children_of_strong_ones():
    simulation = Simulation(PBT(LINE, 2, 0.25, 0.0), LINE, (8, 12))
    state = simulation.run()
    children = [trial for trial in state.trials if trial.origin]
    assert len(children) == sum(trial.reason == "replaced" for trial in state.trials) >= 5
    assert sum(trial.status == "completed" for trial in state.trials) == 8
    for child in children:
        parent = state.trials[child.origin.parent]
        assert child.epochs[: child.inherited] == parent.epochs[: child.inherited]
        assert round(child.point["x"] / parent.point["x"], 6) in (0.8, 1.25)
    founders = min(trial.point["x"] for trial in state.trials[:8])
    assert state.ranking()[0].point["x"] < founders
