"""Cross-validation and `keep="best"` in the scheduler, on a simulated clock."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro import events
from cerebro.events import Limits
from cerebro.scheduling import signals, steering
from cerebro.scheduling.policies.asha import ASHA
from cerebro.scheduling.policies.full import FullTraining, random_sampler
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.state import SearchState
from cerebro.space.tree import Space
from cerebro.tune import hp_uniform
from tests.simulation import Simulation, hops_in_flight

SPACE = Space({"x": hp_uniform(0, 1)})
FULL = FullTraining(random_sampler(SPACE))
POLICIES = [FULL, ASHA(random_sampler(SPACE), 1, 2, 1), PBT(SPACE, 1, 0.5, 0.25)]


def valley(params, epochs):
    return params["x"] + abs(epochs - 2)


def invariants(simulation):
    state, flights = simulation.state, [hop for _, hop in hops_in_flight(simulation.scheduler)]
    keys = [hop.key for hop in flights if not (hop.share and hop.share.rank)]
    assert len(keys) == len(set(keys)), "a fold is in two places"
    for hop in flights:
        assert hop.kind == "begin" or hop.checkpoint == state.get_model(hop.key).checkpoint
    for trial in state.trials:
        assert {len(fold.epochs) for fold in trial.folds} <= {len(trial.epochs)}


@given(
    policy=st.sampled_from(POLICIES),
    workers=st.integers(1, 4),
    folds=st.integers(0, 4).filter(lambda k: k != 1),
    keep=st.sampled_from(["last", "best"]),
    budget=st.sampled_from([None, None, 15]),
    seed=st.integers(0, 1000),
    groups=st.booleans(),
)
def test_whatever_befalls_them_folds_end_together_and_score_their_mean(
    policy, workers, folds, keep, budget, seed, groups
):
    rng = random.Random(seed)
    simulation = Simulation(
        policy,
        SPACE,
        Limits(4, 4, budget),
        workers=workers,
        folds=folds,
        keep=keep,
        objective=lambda params, epochs: (
            math.nan if rng.random() < 0.002 else valley(params, epochs)
        ),
        fate=lambda hop: rng.choices([None, "lose", "raise"], [300, 10, 1])[0],
        parallel=lambda trial: trial == seed % 7,
        timing=seed,
        findings=lambda params, hop: {"group_key": "all" if groups else None},
    )

    def steer(simulation):
        invariants(simulation)
        trial = rng.choice(simulation.state.trials or [None])
        if trial and not trial.error and rng.random() < 0.01 and not budget:
            action = rng.choice([steering.Stop(trial.id), steering.Prolong(trial.id, 1)])
            simulation.at(simulation.now, signals.Steered(action))

    state = simulation.run(steer)
    assert repr(SearchState.fold(simulation.journal).trials) == repr(state.trials)  # NaN equals NaN
    for trial in (trial for trial in state.trials if trial.is_stored):
        assert all(each.folder and each.stage == "ended" for each in trial.models)
        own = [epoch.score for epoch in trial.epochs[trial.inherited :] if epoch.score < math.inf]
        if own:
            assert trial.score == pytest.approx(min(own) if keep == "best" else own[-1])
        if own and folds:
            assert trial.score == pytest.approx(sum(trial.fold_scores) / folds)
        for epoch in (epoch for each in trial.models for epoch in each.epochs):
            assert sorted(epoch.trained) == sorted(epoch.validated) == list(range(workers))


def test_one_trial_keeps_as_many_workers_busy_as_it_has_folds():
    def seconds(hop):
        return 1.0 if hop.kind == "train" else 0.0

    options = {"workers": 5, "folds": 5, "seconds": seconds}
    fixed = Simulation(FULL, SPACE, (1, 4), **options, visit_order="fixed")
    dynamic = Simulation(FULL, SPACE, (1, 4), **options)
    fixed.run(), dynamic.run()
    assert fixed.now == 4 * 5
    assert dynamic.now <= 4 * 5 * 1.4


def test_asha_promotes_a_trials_folds_together_by_their_mean():
    state = Simulation(POLICIES[1], SPACE, (8, 4), folds=3).run(invariants)
    assert state.best.params["x"] == min(trial.params["x"] for trial in state.trials)
    assert sorted({len(trial.epochs) for trial in state.trials}) == [1, 2, 4]


def test_a_trial_finishes_from_its_best_epoch_and_is_extended_from_its_last():
    first = Simulation(FULL, SPACE, (1, 3), objective=valley, keep="best")
    [trial] = first.run().trials
    ends = [e.outcome.checkpoint for e in first.journal if getattr(e, "kind", 0) == "validate"]
    finish = first.hops[-1][2]
    assert (finish.best, finish.checkpoint, trial.best_epoch) == (ends[3], ends[5], 2)
    assert {ends[3].variables, ends[5].variables} <= trial.files()
    assert ends[1].variables not in trial.files()
    longer = Simulation(FULL, SPACE, (1, 4), objective=valley, journal=first.journal)
    assert (longer.run().trials[0].score, longer.hops[0][2].checkpoint) == (trial.score, ends[5])


@pytest.mark.parametrize("folds", [0, 3])
def test_a_trial_that_diverges_keeps_its_best_epoch(folds):
    def blowing_up(params, epochs):
        return math.nan if epochs == 3 else 1 / epochs

    options = {"objective": blowing_up, "folds": folds}
    [kept] = Simulation(FULL, SPACE, (1, 5), keep="best", **options).run().trials
    assert (kept.status, kept.kept_epochs, kept.extendable, kept.is_stored) == (
        "stopped",
        2,
        False,
        True,
    )
    assert Simulation(FULL, SPACE, (1, 5), **options).run().trials[0].status == "failed"


def test_a_fold_that_fails_in_an_extension_sends_all_folds_back():
    first = Simulation(FULL, SPACE, (1, 2), folds=3)
    before = first.run().trials[0].snapshot()

    def fate(hop):
        return "raise" if (hop.kind, hop.fold) == ("finish", 2) else None

    longer = Simulation(FULL, SPACE, (1, 4), folds=3, journal=first.journal, fate=fate)
    [trial] = longer.run().trials
    assert trial.extension_error
    assert (trial.fold_scores, trial.files()) == (before.fold_scores, before.files())
    assert any(isinstance(event, events.TrialFailed) for event in longer.journal)
