"""ASHA with a model, and with TPE, on made-up learning curves."""

import math
from statistics import mean, median

import pytest

from cerebro import events
from cerebro.events import EarlierTrial
from cerebro.scheduling import signals, steering
from cerebro.scheduling.policies import model
from cerebro.scheduling.policies.base import Create
from cerebro.scheduling.policies.encoding import Encoding
from cerebro.scheduling.state import SearchState
from cerebro.space.tree import Space
from cerebro.tune import hp_choice, hp_uniform
from tests.scheduling.searchers import policy_of
from tests.simulation import Simulation

CUBE = {name: hp_uniform(0, 1) for name in "xyz"}
MODEL = "asha with a model"


def distance(params):
    return math.dist([params[name] for name in "xyz"], [0.8, 0.3, 0.6])


def telling(params, epochs):
    return distance(params) + 1 / epochs


def simulate(objective=telling, trials=48, kind=MODEL, space=CUBE, options=None, **others):
    policy = policy_of(kind, space, **options or {})
    return Simulation(policy, Space(space), (trials, 27), workers=1, objective=objective, **others)


@pytest.mark.parametrize("kind", [MODEL, "asha with tpe"])
@pytest.mark.slow
def test_it_gets_nearer_the_best_than_random_draws(kind):
    def nearest(kind):
        states = [simulate(kind=kind, trials=60, seed=seed).run() for seed in range(4)]
        return mean(distance(state.best.params) for state in states)

    assert nearest(kind) < 0.7 * nearest("asha")


def test_tpe_does_not_chase_quick_starters():
    def objective(params, epochs):
        return 2 - params["x"] if epochs == 1 else params["x"] / 2

    later = simulate(objective, 90, "asha with tpe").run().trials[60:]
    assert median(trial.params["x"] for trial in later) < 0.5


def test_it_finds_slow_starters_that_plain_halving_drops():
    def objective(params, epochs):
        return 2 - params["x"] if epochs == 1 else params["x"] / 2

    def best(kind):
        return mean(simulate(objective, 60, kind, seed=n).run().best.params["x"] for n in range(3))

    assert best(MODEL) < 0.1 < best("asha")


def test_a_trial_goes_on_for_its_score_or_for_its_trend():
    def objective(params, epochs):
        return params["x"] if epochs == 1 else params["x"] / 100

    def go_on(kind):
        trials = simulate(objective, 24, kind).run().trials
        return [trial.params["x"] for trial in trials if len(trial.epochs) >= 9]

    assert min(go_on(MODEL)) <= max(go_on("asha")) < 0.5 < max(go_on(MODEL))


def test_trials_that_only_retrace_another_do_not_go_on():
    def objective(params, epochs):
        return 0 if params["x"] < 0.5 else params["y"] + 1

    trials = simulate(objective, 48).run().trials
    copies = [len(trial.epochs) for trial in trials if trial.params["x"] < 0.5]
    assert copies[0] == 27
    assert median(copies[1:]) == 1


def test_it_never_judges_before_min_epochs():
    state = simulate(options={"min_epochs": 3}).run()
    assert {len(trial.epochs) for trial in state.trials} == {3, 9, 27}


def test_it_learns_options_branches_and_what_fails():
    adam = {"name": "adam", "x": hp_uniform(0, 1)}
    space = {
        "opt": hp_choice([{"name": "sgd", "y": hp_uniform(0, 1)}, {"name": "broken"}, adam]),
        "act": hp_choice(["relu", "tanh", "gelu", None]),
    }

    def objective(params, epochs):
        return params["opt"].get("x", 1.5) + (params["act"] != "tanh") / 2 + 1 / epochs

    def fate(hop):
        return "raise" if hop.point["opt"] == 1 else None

    refining = simulate(objective, 60, space=space, fate=fate).run().trials[40::2]
    assert mean(t.params["opt"].get("x", 1) < 0.4 for t in refining) > 0.7
    assert mean(t.params["act"] == "tanh" for t in refining) > 0.7


def test_a_point_survives_its_encoding_and_unreached_dimensions_are_masked():
    space = Space({"n": hp_choice([8, 2, 4]), "b": hp_choice([0, {"x": hp_choice(["a", "b"])}])})
    encoding, grid = Encoding(space), list(space.grid())
    units = encoding.units(grid)
    assert [encoding.point(row) for row in units] == grid
    filled = units.copy()
    filled[units != units] = 0.3
    assert (encoding.features(encoding.masked(filled)) == encoding.features(units)).all()
    assert len({tuple(row) for row in encoding.features(units)}) == len(grid)


def test_every_draw_is_the_same_after_a_resume_and_whether_or_not_it_was_made_ready():
    simulation = simulate(trials=30, fate=lambda hop: "raise" if hop.trial == 11 else None)
    added = steering.Add({"x": 7.0})
    simulation.at(20, signals.Steered(added))
    policy = simulation.scheduler.policy
    state = simulation.run(lambda _: (policy.groundwork(simulation.state) or int)())
    assert len(state.searched) < len(state.trials)
    for number, event in enumerate(simulation.journal):
        if isinstance(event, events.TrialCreated) and not event.by_user:
            resumed = SearchState.fold(simulation.journal[:number])
            assert policy_of(MODEL, CUBE).propose(resumed) == Create(event.point, event.epochs)


def test_a_draw_that_was_made_ready_fits_no_model(monkeypatch):
    simulation, fitted, fit = simulate(trials=24), [], model.predictions
    ahead = []

    def work_ahead(simulation):
        before = len(fitted)
        (simulation.scheduler.policy.groundwork(simulation.state) or int)()
        ahead.extend(fitted[before:])

    monkeypatch.setattr(model, "predictions", lambda *args: fitted.append(1) or fit(*args))
    simulation.run(work_ahead)
    assert len(ahead) == len(fitted) > 8


def test_draws_avoid_trials_that_have_no_score_yet():
    space = {"x": hp_uniform(0, 1)}
    state = simulate(lambda p, epochs: abs(p["x"] - 0.5), 12, space=space).run()
    state.apply(events.RunStarted(events.Limits(99, 27)))
    sampler, drawn = model.ModelSampler(Space(space)), []
    for number in range(12, 32):
        drawn.append(sampler(state))
        state.apply(events.TrialCreated(number, drawn[-1], drawn[-1], 1))
    assert len({round(point["x"], 2) for point in drawn}) > 8


def test_a_warm_starts_scores_guide_it_from_the_first_draw():
    points = [Space(CUBE).random_point(1, number) for number in range(60)]
    earlier = tuple(EarlierTrial(p, 100 + distance(p)) for p in sorted(points, key=distance))
    state = simulate(trials=12, warm_start=earlier).run()
    assert mean(distance(trial.params) for trial in state.trials[3:8]) < 0.3


def test_the_model_learns_from_a_bounded_number_of_trials(monkeypatch):
    sizes, fit = [], model.predictions
    monkeypatch.setattr(model, "MAX_TRIALS", 12)
    monkeypatch.setattr(
        model, "predictions", lambda x, *rest: sizes.append(len(x)) or fit(x, *rest)
    )
    simulate(trials=40).run()
    assert max(sizes) <= 12 + 2
