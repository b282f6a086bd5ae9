import pytest

from cerebro.errors import ConfigError
from cerebro.scheduling.policies.pbt import PBT
from cerebro.space.conditions import Case, Conditional
from cerebro.space.locating import locate
from cerebro.space.nearest import nearest_point
from cerebro.space.tree import Space
from cerebro.tune import hp_choice, hp_quniform
from tests.simulation import Simulation


def when(node, **parents):
    return Conditional((Case(parents, node),))


SPACE = Space(
    {
        "kind": hp_choice(["linear", "mlp", "cnn"]),
        "width": Conditional(
            (Case({"kind": ("mlp",)}, hp_choice([8, 16])), Case({"kind": ("cnn",)}, 3))
        ),
        "layers": when(hp_quniform(1, 2, 1), kind=("mlp",)),
        "second": when(hp_choice([4, 5, 6]), layers=(2,)),
        "x": hp_choice([0.1, 0.2]),
    }
)
ALL = [SPACE.params(point) for point in SPACE.grid()]


def test_the_grid_has_each_model_once_with_flat_parameters():
    assert len(ALL) == len(set(map(repr, ALL))) == SPACE.size == 2 * (1 + 2 * (1 + 3) + 1)
    assert {tuple(params) for params in ALL} == {
        ("kind", "x"),
        ("kind", "width", "x"),
        ("kind", "width", "layers", "x"),
        ("kind", "width", "layers", "second", "x"),
    }
    assert all(SPACE.random_point(0, number) in SPACE.grid() for number in range(50))


def test_parameters_lead_back_to_their_point_from_anywhere():
    for point in SPACE.grid():
        assert nearest_point(SPACE, SPACE.stored_params(point)) == (point, [], False)
        for base in SPACE.grid():
            assert locate(SPACE, dict(reversed(SPACE.params(point).items())), base) == point


def test_a_changed_parent_brings_its_children_and_an_absent_child_is_refused():
    linear = SPACE.grid()[0]
    assert SPACE.params(locate(SPACE, {"kind": "mlp"}, linear)) in ALL
    bases = [point for point in SPACE.grid() if "second/0" not in point]
    assert len({locate(SPACE, {"kind": "mlp", "layers": 2}, b)["second/0"] for b in bases}) > 1
    with pytest.raises(ConfigError, match=r'"second", which does not exist .* "layers"'):
        locate(SPACE, {"second": 4}, linear)


def test_pbt_keeps_a_childs_parents():
    state = Simulation(PBT(SPACE, 1, 0.5, 1.0), SPACE, (8, 6)).run()
    children = [trial for trial in state.trials if trial.origin]
    assert children
    for child in children:
        assert child.params.keys() == state.trials[child.parent].params.keys()
