"""Trials that were validated on different rows never compete."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro.scheduling.policies.pbt import PBT
from cerebro.scheduling.row_sets import align_costs
from cerebro.space.tree import Space
from cerebro.tune import hp_choice, hp_uniform
from tests.scheduling.searchers import DRAWING, policy_of
from tests.simulation import Simulation

DIMENSIONS = {"x": hp_uniform(0, 1), "rows": hp_choice(["easy", "hard"])}
SPACE, POLICIES = Space(DIMENSIONS), [*DRAWING, "pbt"]


def run(name, handicap, trials=16):
    """The hard rows add `handicap` to every score."""

    def objective(params, epochs):
        return params["x"] + 1 / epochs + handicap * (params["rows"] == "hard")

    def findings(params, hop):
        return {"row_set": params["rows"]}

    policy = PBT(SPACE, 2, 0.25, 0.25) if name == "pbt" else policy_of(name, DIMENSIONS)
    return Simulation(policy, SPACE, (trials, 9), objective=objective, findings=findings).run()


@pytest.mark.parametrize("name", POLICIES)
def test_how_hard_some_rows_are_changes_no_decision(name):
    easier, harder = (run(name, handicap) for handicap in (-8, 8))
    assert [(t.point, len(t.epochs), t.parent) for t in easier.trials] == [
        (t.point, len(t.epochs), t.parent) for t in harder.trials
    ]


@pytest.mark.parametrize("name", POLICIES)
def test_each_set_of_rows_has_a_fully_trained_winner_and_none_is_the_best_of_all(name):
    state = run(name, 8, trials=10)
    assert (state.status, state.best) == ("completed", None)
    winners = {rows: ranking[0] for rows, ranking in state.rankings().items()}
    assert {rows: (t.params["rows"], len(t.epochs)) for rows, t in winners.items()} == {
        "easy": ("easy", 9),
        "hard": ("hard", 9),
    }


@given(st.lists(st.tuples(st.integers(-9, 9) | st.just(math.inf), st.sampled_from("abc"))))
def test_aligned_costs_keep_the_order_within_each_set(results):
    aligned = align_costs([cost for cost, _ in results], [rows for _, rows in results])
    for (cost, rows), own in zip(results, aligned, strict=True):
        assert (own == math.inf) == (cost == math.inf)
        for (rival, rival_rows), other in zip(results, aligned, strict=True):
            assert rows != rival_rows or (cost < rival) == (own < other)
