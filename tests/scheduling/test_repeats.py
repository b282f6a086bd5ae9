import pytest

from cerebro.events import EarlierTrial
from cerebro.scheduling import signals, steering
from cerebro.space.tree import Space
from cerebro.tune import hp_choice, hp_qloguniform, hp_uniform
from tests.scheduling.searchers import DRAWING, policy_of
from tests.simulation import Simulation

SMALL = {"x": hp_choice([0.1, 0.2, 0.3]), "opt": hp_choice(["adam", {"decay": hp_choice([0, 1])}])}


def points(kind, root, limits, **options):
    simulation = Simulation(policy_of(kind, root), Space(root), limits, **options)
    assert simulation.run().status == "completed"
    return [trial.point for trial in simulation.state.trials], simulation.journal


@pytest.mark.parametrize("kind", DRAWING)
def test_a_small_space_is_spent_once_over_resumes_and_warm_starts(kind):
    warm = (EarlierTrial({"x": 0, "opt": 0}, 0.5), EarlierTrial({"x": 0}, None))
    first, journal = points(kind, SMALL, (5, 3), warm_start=warm)
    later, _ = points(kind, SMALL, (50, 3), journal=journal)
    assert later[:5] == first
    assert sorted(map(repr, later)) == sorted(map(repr, Space(SMALL).grid()))


def test_a_point_that_the_user_added_is_not_drawn_while_another_is_left():
    root = {"x": hp_choice(range(12))}
    simulation = Simulation(policy_of("asha", root), Space(root), (11, 1), workers=1)
    last = points("asha", root, (11, 1))[0][-1]
    simulation.at(0.1, signals.Steered(steering.Add(last)))
    assert sorted(trial.params["x"] for trial in simulation.run().trials) == list(range(12))


def test_even_the_least_likely_points_are_found():
    root = {"x": hp_qloguniform(low=1, high=150, q=1)}
    assert sorted(p["x"] for p in points("random", root, (200, 1))[0]) == list(range(1, 151))


def test_a_branch_without_dimensions_is_tried_once_beside_an_endless_one():
    found, _ = points("random", hp_choice([{"x": 0.5}, {"x": hp_uniform(0, 1)}]), (20, 1))
    assert (len(found), found.count({"": 0})) == (20, 1)
