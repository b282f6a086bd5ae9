"""Greedy selection gains from members whose errors differ, and does not fit noise."""

import numpy as np
import pytest

from cerebro.tune.ensembles.greedy import select


def choose(errors, size=None):
    def cost(taken, rows):
        return np.mean(np.average(errors[[*taken]][:, rows], 0, [*taken.values()]) ** 2)

    return select(cost, len(errors), np.arange(errors.shape[1]), size)


@pytest.mark.parametrize("seed", range(5))
def test_independent_errors_are_averaged_and_a_poor_candidate_is_left_out(seed):
    errors = np.random.default_rng(seed).normal(size=(5, 400)) * np.c_[[1, 1, 1, 1, 9]]
    assert set(choose(errors)) == {0, 1, 2, 3}
    assert len(choose(errors, size=2)) == 2


def test_what_helps_only_on_the_rows_that_chose_it_is_not_taken():
    errors = np.ones((3, 40))
    errors[1], errors[2] = np.tile([-3, 5], 20), np.tile([5, -3], 20)
    errors[1:] += 0.5
    assert choose(errors) == {0: 1}
