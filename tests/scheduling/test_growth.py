"""Policies find trials by indexes. They must decide as a look at every trial would, for less."""

import math
import random
from bisect import bisect_left
from contextlib import suppress

import optuna
import pytest

from cerebro.errors import ConfigError
from cerebro.events import Given, Limits
from cerebro.scheduling import signals
from cerebro.scheduling.policies import tpe
from cerebro.scheduling.policies.asha import ASHA, rung_epochs
from cerebro.scheduling.policies.base import Create, Extend
from cerebro.scheduling.policies.full import AdaptiveFullTraining, FullTraining, random_sampler
from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.policies.tpe import TPESampler
from cerebro.scheduling.state import SearchState
from cerebro.scheduling.steering import Add, Clone, Prolong, Stop
from cerebro.seeds import derive_seed
from cerebro.space.dimensions import Choice
from cerebro.space.tree import Space
from cerebro.tune import hp_choice, hp_uniform
from tests.counting import Lines
from tests.simulation import Simulation

SPACE = Space({"x": hp_uniform(0, 1), "opt": hp_choice([{}, {"momentum": hp_uniform(0, 1)}])})
RANDOM = random_sampler(SPACE)


def wobbly(params, epochs):
    """Scores that often tie, change their order between epochs, and now and then diverge."""
    x = params["x"]
    return math.nan if 0.95 < x <= 1 else round(x + math.sin(999 * x * epochs) / 3, 1)


def eventful(policy, seed, trials=16):
    """A search that is steered, loses hops, may spend its budget, and is then extended."""
    rng, journal = random.Random(seed), None
    options = {"objective": wobbly, "seed": seed, "mode": rng.choice([None, "max"])}
    options["fate"] = lambda hop: rng.choices([None, "lose", "raise"], [300, 2, 1])[0]
    for limits in (Limits(trials // 2, 4, rng.choice([None, 50])), Limits(trials, 7)):
        simulation = Simulation(policy, SPACE, limits, journal=journal, timing=seed, **options)
        for trial in rng.sample(range(trials // 2), 4):
            actions = [Stop(trial), Add({"x": 7}), Add({}), Clone(trial, {}), Prolong(trial, 2)]
            simulation.at(rng.uniform(0, 80), signals.Steered(rng.choice(actions)))
        while not simulation.scheduler.at_rest:
            with suppress(ConfigError):
                simulation.run()
        journal = simulation.journal
    return simulation


class CheckedPBT(PBT):
    replacements = 0

    def _find_donors(self, state, trial):
        def beats(one, other):
            epoch = min(len(one.epochs), len(other.epochs)) - 1
            return state.cost(one.epochs[epoch].score) < state.cost(other.epochs[epoch].score)

        members = [t for t in state.trials if t.epochs and not (t.error or t.manual)]
        members = [t for t in members if t.reason != "replaced"]
        share = max(1, math.floor(len(members) * self._quantile))
        better = [other for other in members if beats(other, trial)]
        able = [t for t in better if t.inherited < len(t.epochs) < state.limits.num_epochs]
        able.sort(key=lambda t: sum(beats(other, t) for other in better))
        expected = able[:share] if len(better) >= len(members) - share else []
        waiting = [t for t in state.trials if t.extendable]
        assert trial is min(waiting, key=lambda t: len(t.epochs))
        donors = super()._find_donors(state, trial)
        assert donors.tolist() == [t.id for t in expected]
        self.replacements += bool(expected)
        return donors


@pytest.mark.parametrize("seed", range(12))
def test_pbt_finds_the_donors_that_comparing_every_pair_would(seed):
    policy = CheckedPBT(SPACE, 1 + seed % 2, 0.5, 0.25)
    eventful(policy, seed)
    assert policy.replacements


class CheckedASHA(ASHA):
    def propose(self, state):
        proposal, rungs = super().propose(state), rung_epochs(1, 2, state.limits.num_epochs)
        brackets = [
            [t for t in state.searched if bisect_left(rungs, t.first_target) == bracket]
            for bracket in range(self._brackets)
        ]
        due = [
            Extend(t.id, t.target)
            for t in state.searched
            if t.extendable and len(t.epochs) < t.target
        ]
        for rung in reversed(range(len(rungs) - 1)):
            for bracket in brackets[: rung + 1]:
                results = sorted(
                    (math.inf if t.error else state.cost(t.epochs[rungs[rung] - 1].score), t.id)
                    for t in bracket
                    if len(t.epochs) >= rungs[rung]
                )
                best = [state.trials[number] for _, number in results[: len(results) // 2]]
                top = rungs[rung + 1]
                due += [Extend(t.id, top) for t in best if t.extendable and t.target < top]
        if len(state.searched) < state.limits.num_models:
            emptiest = self._find_emptiest([*map(len, brackets)], len(rungs))
            due.append(Create(RANDOM(state), rungs[emptiest]))
        assert proposal == (due[0] if due else self._carry_one_to_the_top(state))
        return proposal


@pytest.mark.parametrize("seed", range(12))
def test_asha_promotes_the_trial_that_sorting_every_rung_would(seed):
    state = eventful(CheckedASHA(RANDOM, 1, 2, 1 + seed % 3), seed, trials=24).state
    assert any(trial.target > trial.first_target for trial in state.searched)


def drawn_by_a_plain_study(state):
    """The next point, from a study that is told of every trial in the ordinary way."""
    seed, number = state.settings.seed, len(state.searched)
    enough = min(10, max(3, state.limits.num_models // 4))
    for epochs in sorted({trial.target for trial in state.trials}, reverse=True):
        costs = {t.id: tpe._cost(state, epochs, t) for t in state.trials}
        if sum(cost not in (None, math.inf) for cost in costs.values()) >= enough:
            break
    else:
        return SPACE.random_point(seed, number)
    shapes = {
        path: optuna.distributions.CategoricalDistribution(range(2))
        if isinstance(dimension, Choice)
        else optuna.distributions.FloatDistribution(0, 1)
        for path, dimension in SPACE.dimensions.items()
    }
    with tpe.quiet_optuna():
        options = {"constant_liar": True, "seed": derive_seed(seed, "tpe", number)}
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(n_startup_trials=0, **options)
        )
        for trial in state.trials:
            is_given = any(isinstance(value, Given) for value in trial.point.values())
            if (costs[trial.id] is not None or trial.active) and not is_given:
                study.enqueue_trial(trial.point)
                told = study.ask({path: shapes[path] for path in trial.point})
                if costs[trial.id] is not None:
                    study.tell(told, costs[trial.id])
        asked = study.ask()
        return SPACE.point(
            lambda path, dimension: (
                asked.suggest_categorical(path, range(2))
                if isinstance(dimension, Choice)
                else asked.suggest_float(path, 0, 1)
            )
        )


@pytest.mark.parametrize("seed", range(4))
def test_tpe_draws_what_a_study_that_was_told_everything_would(seed):
    sampler, guided = TPESampler(SPACE), []

    def checked(state):
        point = sampler(state)
        assert point == drawn_by_a_plain_study(state)
        guided.append(point != RANDOM(state))
        return point

    eventful(ASHA(checked, 1, 2, 2) if seed % 2 else AdaptiveFullTraining(checked, None), seed)
    assert any(guided)


def test_of_many_results_tpe_takes_the_best_and_the_latest_whether_resumed_or_not(monkeypatch):
    monkeypatch.setattr(tpe, "MAX_RESULTS", 10)
    monkeypatch.setattr(tpe, "BEST_RESULTS", 3)
    sampler = TPESampler(SPACE)
    simulation = Simulation(AdaptiveFullTraining(sampler, None), SPACE, (30, 1), objective=wobbly)
    state = simulation.run()
    best = {trial.id for trial in state.ranking()[:3]}
    latest = [number for number in range(30) if number not in best][-7:]
    assert tpe._choose_trials(state, 1) == sorted([*best, *latest])
    assert sampler(state) == sampler(SearchState.fold(simulation.journal))


@pytest.mark.parametrize(
    "make",
    [
        lambda: FullTraining(RANDOM),
        lambda: ASHA(RANDOM, 1, 2, 2),
        lambda: PBT(SPACE, 1, 0.25, 0.25),
        lambda: AdaptiveFullTraining(TPESampler(SPACE), None),
        lambda: ASHA(TPESampler(SPACE), 1, 2, 1),
    ],
    ids=["random", "asha", "pbt", "tpe", "asha with tpe"],
)
def test_a_proposal_takes_no_more_work_among_more_trials(make, monkeypatch):
    monkeypatch.setattr(tpe, "MAX_RESULTS", 10)
    monkeypatch.setattr(tpe, "BEST_RESULTS", 3)

    def lines_for_each_proposal(trials):
        policy, lines, proposals = make(), Lines(), []
        propose, journal = policy.propose, None

        def counted(state):
            with lines:
                proposals.append(propose(state))
            return proposals[-1]

        policy.propose = counted
        for epochs in (2, 3):
            simulation = Simulation(policy, SPACE, (trials, epochs), workers=1, journal=journal)
            simulation.run()
            journal = simulation.journal
        return lines.count / len(proposals)

    assert lines_for_each_proposal(160) < 1.3 * lines_for_each_proposal(40)
