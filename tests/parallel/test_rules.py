"""Each rule, and the parameter server, against values worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cerebro.errors import ConfigError
from cerebro.keras import DataParallel
from cerebro.parallel import rules
from cerebro.parallel.parameter_server import ParameterServer
from cerebro.parallel.protocol import Done, Opening, Push, Ready

C, X, X0 = np.array([1.0, 2.0]), np.array([3.0, -2.0]), np.array([2.0, 2.0])


def test_average_weights_by_rows():
    assert_allclose(rules.average([C, X], [30, 10]), [1.5, 1])


def test_async_adds_a_share_of_the_change():
    assert_allclose(rules.add_change(C, X, X0), [2, -2])
    assert_allclose(rules.add_change(C, X, X0, 0.5), [1.5, 0])


def test_downpours_optimizers_take_the_change_as_a_gradient():
    assert_allclose(rules.sgd(C, X0 - X, np.ones(2), 0.1, 0.5), [[1.6, 2.1], [0.6, 0.1]])
    c, mean, square, steps = rules.adam(C, X0 - X, [0 * C, 0 * C, np.array(0)], 0.1, 0.5)
    assert_allclose([c, mean, square], [[1.1, 1.9], [-0.5, 2], [0.001, 0.016]], 1e-6)
    # The mean is then (0.25, 0), or (1/3, 0) corrected; the corrected squares are (1, 10).
    c, *_, steps = rules.adam(c, np.array([1.0, -2.0]), [mean, square, steps], 0.1, 0.5)
    assert_allclose([*c, steps], [1.1 - 0.1 / 3, 1.9, 2], 1e-6)


def test_easgd_moves_both_by_the_old_values():
    assert_allclose(rules.easgd(C, X, 0.25), [[1.5, 1], [2.5, -1]])


def test_gem_scales_each_step_to_the_energy_that_is_left():
    c, x0, x = np.array([1.0, 9, 0, 0]), np.zeros(4), np.array([2.0, 1, -0.1, 0])
    c, m = rules.gem(c, x, x0, np.array([10.0, 0, 10, 1]), 0.5, 0.9)
    assert_allclose(m, [11, 1, 8.9, 0.9])
    assert_allclose(c, [1 + 2.25 * 2, 9, 5 * -0.1, 0])  # pi is 2.25, 0 and 5


def opened(settings, workers=2, memory=()):
    server = ParameterServer(workers)
    assert server.hear(0, Opening(settings, C, list(memory), "state")) == {}
    replies = [server.hear(rank, Ready()) for rank in range(1, workers)][-1]
    assert [replies[rank].handover for rank in range(workers)] == [None] + ["state"] * (workers - 1)
    return server


def test_average_waits_for_all_who_are_still_training():
    server = opened(DataParallel("average"), 3)
    assert server.hear(2, Push(X, 10)) == server.hear(0, Push(C, 30)) == {}
    replies = server.hear(1, Done(0, [], []))
    assert_allclose([replies[0], replies[2]], [[1.5, 1]] * 2)


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        (DataParallel("async"), [2, 0], [3, -2]),
        (DataParallel("async", learning_rate=1), [3, -2], [5, -6]),
        (DataParallel("hogwild"), [2.5, 1], [4, 0]),
        (DataParallel("downpour"), [1.5, 1], [2.25, -0.5]),
        (DataParallel("easgd"), [2.1, -0.2], [2.505, -1.01]),
        (DataParallel("gem"), [1.5, 1], [1.5, 1]),
    ],
)
def test_each_modes_defaults_answer_two_workers_in_turn(settings, first, second):
    server = opened(settings)
    replies = [server.hear(rank, Push(X, 1))[rank] for rank in (0, 1)]
    assert_allclose(replies, [first, second])


def test_the_rest_of_the_state_is_merged_by_its_kind():
    server, frozen = opened(DataParallel("async")), np.float32([0.1, 0.7])
    server.hear(1, Done(20, [np.float32([4]), np.array(7), frozen], [np.array(2.0)]))
    merged = server.hear(0, Done(10, [np.float32([1]), np.array(5), frozen], [np.array(3.0)]))[0]
    assert [value.tolist() for value in merged.averaged] == [[3], 7, frozen.tolist()]
    assert merged.tallies == [[3], [2]]


@pytest.mark.parametrize(("memory", "expected"), [([np.ones(2)], [2, 1.5]), ([C[:1]], [1.5, 1])])
def test_the_servers_optimizer_goes_on_unless_layers_have_thawed(memory, expected):
    server = opened(DataParallel("downpour"), memory=memory)
    assert_allclose(server.hear(0, Push(X, 1))[0], expected)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"mode": "sync"}, 'mode must be one of "average", "async"'),
        ({"mode": "gem", "sync_every": 0}, "sync_every must be an integer of at least 1"),
        ({"mode": "average", "alpha": 0.1}, 'alpha is for "easgd", and not "average"'),
        ({"mode": "easgd", "alpha": 2}, r"alpha must be in \(0, 1\]"),
        ({"mode": "downpour", "optimizer": "lamb"}, 'optimizer must be one of "sgd", "adam"'),
        ({"mode": "downpour", "momentum": 1}, r"momentum must be in \[0, 1\)"),
    ],
)
def test_bad_settings_are_refused(arguments, words):
    with pytest.raises(ConfigError, match=words):
        DataParallel(**arguments)
