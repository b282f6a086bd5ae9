import numpy as np
import pytest

from cerebro.errors import ConfigError
from cerebro.events import Opaque
from cerebro.space.tree import Space
from cerebro.tune import hp_choice, hp_quniform, hp_uniform

CONDITIONAL = {
    "opt": hp_choice([{"name": "adam"}, {"name": "sgd", "momentum": hp_choice([0.0, 0.9])}]),
    "sizes": (hp_quniform(8, 16, 8), 4),
    "note": "constant",
}


def test_a_grid_follows_only_the_chosen_branch():
    space = Space(CONDITIONAL)
    optimizers = [{"name": "adam"}, *({"name": "sgd", "momentum": m} for m in (0.0, 0.9))]
    assert [space.params(point) for point in space.grid()] == [
        {"opt": opt, "sizes": (size, 4), "note": "constant"}
        for opt in optimizers
        for size in (8, 16)
    ]


def test_random_points_reach_every_branch_and_no_other():
    space = Space(CONDITIONAL)
    drawn = {str(space.random_point(0, trial)) for trial in range(200)}
    assert drawn == set(map(str, space.grid()))


def test_dimensions_are_sampled_independently():
    shared = hp_uniform(0, 1)
    points = [Space({"a": shared, "b": shared}).random_point(0, n) for n in range(500)]
    assert abs(np.corrcoef([p["a"] for p in points], [p["b"] for p in points])[0, 1]) < 0.15


def test_adding_a_dimension_leaves_the_other_draws_alone():
    a = hp_uniform(0, 1)
    one, two = Space({"a": a}), Space({"b": a, "a": a})
    assert one.random_point(3, 5)["a"] == two.random_point(3, 5)["a"] != one.random_point(4, 5)["a"]


def test_an_object_is_stored_by_index_and_name():
    space = Space({"f": hp_choice([min, max]), "n": np.int64(3)})
    assert space.params({"f": 1})["f"] is max
    assert space.stored_params({"f": 1}) == {"f": Opaque("max", 1), "n": 3}


def test_a_grid_over_a_continuous_range_is_refused():
    with pytest.raises(
        ConfigError, match=r'"lr" is the continuous range hp_uniform\(0, 1\).*Random'
    ):
        Space({"lr": hp_uniform(0, 1)}).grid()


def test_a_huge_grid_is_refused_without_being_listed():
    with pytest.raises(ConfigError, match="limit is 100,000"):
        Space({name: hp_quniform(1, 10**6, 1) for name in "abcd"}).grid()


def test_a_space_must_be_a_finite_dict():
    loop = {}
    loop["self"] = loop
    with pytest.raises(ConfigError, match="nested over 32"):
        Space(loop)
    with pytest.raises(ConfigError, match="must be a dict"):
        Space([1, 2])


@pytest.mark.parametrize(
    ("root", "trials", "alike"),
    [
        ({"width": hp_choice([8, 16, 32]), "lr": hp_uniform(0.1, 0.9)}, 48, 16),
        ({"width": hp_choice([8.0, 16.0]), "lr": hp_choice([0.1, 0.2, 0.3])}, 6, 3),
        (hp_choice([{"sizes": [n, 4], "lr": n / 7} for n in range(1, 6)]), 5, 1),
        ({"activation": hp_choice([lambda x: x, lambda x: -x])}, 2, 1),
        ({}, 1, 1),
    ],
)
def test_trials_are_alike_if_they_differ_only_in_fractions(root, trials, alike):
    assert Space(root).estimate_alike(trials) == alike
