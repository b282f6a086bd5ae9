import statistics

import pytest

from cerebro.errors import ConfigError
from cerebro.events import EarlierTrial
from cerebro.scheduling.policies.full import AdaptiveFullTraining, warm_first
from cerebro.scheduling.policies.tpe import TPESampler
from cerebro.space.nearest import nearest_point
from cerebro.space.tree import Space
from cerebro.tune import (
    ASHASearch,
    PBTSearch,
    RandomSearch,
    TPESearch,
    hp_choice,
    hp_loguniform,
    hp_quniform,
    hp_uniform,
)
from tests.linear import linear
from tests.models import search
from tests.simulation import Simulation

RATES = {"lr": hp_loguniform(low=1e-5, high=0.3)}


def drawn(kind, backend, store, space=RATES, models=4, **options):
    return kind(
        backend, store, linear, space, models, 1, verbose=0, **options
    ).fit_on_prepared_data()


@pytest.mark.parametrize("kind", [RandomSearch, TPESearch, ASHASearch, PBTSearch])
def test_the_best_points_go_first_and_the_others_are_new(numpy_backend, prepared, kind):
    before = drawn(RandomSearch, numpy_backend, prepared, models=6, name="monday")
    after = drawn(kind, numpy_backend, prepared, models=8, warm_start="monday")
    rates, earlier = [trial.params["lr"] for trial in after.trials], list(before.to_pandas()["lr"])
    assert rates[:2] == earlier[:2]
    assert not set(rates[2:]) & set(earlier)


def test_a_grid_starts_with_the_earlier_best(numpy_backend, prepared):
    before = search(numpy_backend, prepared, linear, {"lr": hp_choice([0.001, 0.1])}, 1)
    space = {"lr": hp_choice([0.001, 0.01, 0.1])}
    after = search(numpy_backend, prepared, linear, space, 1, warm_start=before)
    assert [trial.params["lr"] for trial in after.trials] == [0.1, 0.001, 0.01]


def test_a_changed_space_is_used_as_far_as_it_can_be(numpy_backend, prepared, caplog):
    before = search(numpy_backend, prepared, linear, {"lr": hp_choice([0.001, 0.1]), "old": 1}, 1)
    space, options = {"lr": hp_uniform(0, 0.05), "new": hp_uniform(0, 1)}, {"name": "s"}
    after = drawn(TPESearch, numpy_backend, prepared, space, warm_start=before, **options)
    assert after.trials[0].params["lr"] == 0.05
    for phrase in ('"old" is no longer in', '"lr" lay outside the space', '"new" is new'):
        assert phrase in caplog.text
    with pytest.raises(ConfigError, match=r"warm_start \(was 'grid-.*', now None\)"):
        drawn(TPESearch, numpy_backend, prepared, space, **options)


def test_a_warm_start_that_is_no_search_is_refused(numpy_backend, prepared):
    drawn(RandomSearch, numpy_backend, prepared, models=1, name="monday")
    for given, message in [("Mondy", 'Did you mean "monday"'), (3, "result"), ("s", "this very")]:
        with pytest.raises(ConfigError, match=message):
            drawn(RandomSearch, numpy_backend, prepared, warm_start=given, name="s")


@pytest.mark.parametrize("harder", [-5, 0, 5])
def test_earlier_scores_guide_tpe_even_if_the_data_has_become_harder(harder):
    space = Space({"x": hp_uniform(0, 1)})
    earlier = sorted((n / 40 for n in range(41)), key=lambda x: abs(x - 0.8))

    def distances(warm_start):
        policy = AdaptiveFullTraining(warm_first(space, TPESampler(space)), 1)
        options = {"objective": lambda p, _: abs(p["x"] - 0.8) + harder, "warm_start": warm_start}
        trials = Simulation(policy, space, (16, 1), **options).run().trials
        return statistics.median(abs(trial.params["x"] - 0.8) for trial in trials[4:])

    assert distances(tuple(EarlierTrial({"x": x}, abs(x - 0.8)) for x in earlier)) < 0.1


def test_nested_parameters_find_their_nearest_point():
    sgd = {"name": "sgd", "momentum": hp_uniform(0.5, 0.9)}
    space = Space(
        {
            "opt": hp_choice([{"name": "adam"}, sgd]),
            "act": hp_choice([max, min]),
            "width": hp_quniform(16, 64, 16),
        }
    )
    earlier = Space({"opt": {"name": "sgd", "momentum": 0.7}, "act": min, "width": 32})
    assert nearest_point(space, earlier.stored_params({})) == (
        {"opt": 1, "opt/1/momentum": 0.7, "act": 1, "width": 32},
        [],
        False,
    )
    point, lost, moved = nearest_point(space, {"opt": {"name": "lion"}, "act": "relu", "width": 41})
    assert (point, len(lost), moved) == ({"width": 48}, 3, True)


def test_objects_of_one_name_are_told_apart_by_their_places():
    space = Space({"scale": hp_choice([{"by": lambda x, n=n: x * n} for n in range(3)])})
    assert nearest_point(space, space.stored_params({"scale": 1})).point == {"scale": 1}
