"""An inventory tells builds apart by what they hold, and by nothing else."""

import time
from datetime import datetime
from functools import partial

import numpy as np
import pytest
from cerebro_numpy import Linear
from hypothesis import given, settings
from hypothesis import strategies as st

from cerebro.events import Hop, Settings
from cerebro.training.builds.identity import identify
from cerebro.training.builds.inventory import find_differences, name_paths, take_inventory
from tests.linear import linear

WITNESS = Hop("", 0, "begin", 0, 0, {}, witness=True)


def differences(earlier, build):
    stored = identify(earlier, WITNESS, Settings())["inventory"]
    return name_paths(find_differences(stored, take_inventory(build()), take_inventory(build())))


def noting(**notes):
    model = Linear(seed=1)
    model.notes = notes
    return linear({}, model=model)


def hooked(**settings):
    return linear({}, on_epoch_end=lambda *_: print(settings["every"], settings["file"]))


def scaling(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 2),
        ("Answer briefly: ", "Answer: "),
        ([1, 2], [1, 2, 3]),
        ({"a": 1, "b": 2}, {"a": 1}),
        ({1: "a"}, {2: "a"}),
        (dict.fromkeys(map(str, range(2000))), dict.fromkeys(map(str, range(1, 2001)))),
        (np.arange(3), np.arange(3)[::-1]),
        (np.array([1.0, 2.0]), np.array([2.0, 1.0])),
        (np.zeros(2), np.zeros(3)),
        (np.array([-np.inf, 0]), np.array([0, -np.inf])),
        (np.tanh, np.sin),
        (scaling(1), scaling(2)),
        (lambda x: x + 1, lambda x: x - 1),
        (partial(max, 1), partial(max, 2)),
    ],
)
def test_whatever_the_estimator_reaches_counts(one, other):
    assert differences(noting(part=one), lambda: noting(part=one)) == []
    stored = identify(noting(part=one), WITNESS, Settings())["inventory"]
    assert find_differences(stored, *[take_inventory(noting(part=other))] * 2)


def test_a_difference_is_named_by_its_place():
    assert differences(linear({}), lambda: linear({"lr": 0.5})) == ["lr"]
    assert differences(linear({}), lambda: linear({}, model=Linear(seed=2))) == ["model.weights"]


def test_places_times_and_a_hooks_file_names_do_not_count():
    earlier = noting(cache="/a/b", device="cuda:1", began=time.perf_counter())
    assert not differences(earlier, lambda: noting(cache="/c", began=time.perf_counter()))
    assert not differences(hooked(every=1, file="1200.csv"), lambda: hooked(every=1, file="9.csv"))
    assert differences(hooked(every=1, file=""), lambda: hooked(every=2, file=""))


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ("mlp-20270102-120000", "mlp-20270103-090000"),
        ("Sat Jan  2 12:00:00 2027", "Sun Jan  3 09:00:00 2027"),
        (1_798_000_000, 1_798_000_060),
        (datetime(2027, 1, 2), datetime(2027, 1, 3)),
    ],
)
def test_a_timestamp_does_not_count(then, now):
    assert not differences(noting(run=then), lambda: noting(run=now))


def test_of_a_dict_only_the_keys_that_may_be_read_count():
    def reading(settings):
        return noting(part=lambda: settings["gain"])

    def passing_on(settings):
        return noting(part=lambda: settings["gain"] * len(settings.keys()) * max(settings.values()))

    before, after = {"gain": 1, "epochs": 5}, {"gain": 1, "epochs": 9}
    assert not differences(reading(before), lambda: reading(after))
    assert differences(passing_on(before), lambda: passing_on(after))


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(0, 199_999))
def test_rounding_does_not_count_but_one_changed_weight_does(seed, position):
    weights = np.random.default_rng(seed).normal(size=200_000).astype("float32")
    rounded, changed = np.nextafter(weights, np.float32(9)), weights.copy()
    changed[position] += 5 * np.sign(changed[position])
    assert not differences(noting(table=weights), lambda: noting(table=rounded))
    assert differences(noting(table=weights), lambda: noting(table=changed))


def test_a_later_library_may_add_attributes_but_not_change_them(monkeypatch):
    import cerebro_numpy

    stored = identify(noting(old=1), WITNESS, Settings())["inventory"]
    monkeypatch.setattr(cerebro_numpy, "__version__", "2", raising=False)
    assert not find_differences(stored, *[take_inventory(noting(old=1, new=2))] * 2)
    assert find_differences(stored, *[take_inventory(noting(old=2, new=2))] * 2)
