import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro.errors import ConfigError
from cerebro.tune import hp_choice, hp_loguniform, hp_qloguniform, hp_quniform, hp_uniform

UNITS = [(n + 0.5) / 1600 for n in range(1600)]


def test_a_choice_keeps_its_value_and_type():
    options = [1, 2.5, "a", None, True, (1, 2), [3], len]
    for option in options:
        value = hp_choice([option]).sample_value()
        assert (value, type(value)) == (option, type(option))
    assert type(hp_choice(np.arange(3)).sample_value()) is int


def test_quniform_gives_each_multiple_equally_often_as_an_int():
    counts = Counter(map(hp_quniform(16, 256, 16).at, UNITS))
    assert counts == dict.fromkeys(range(16, 257, 16), 100)
    assert {type(value) for value in counts} == {int}


def test_a_fractional_step_leaves_no_rounding_noise():
    assert set(map(hp_quniform(0.1, 0.3, 0.1).at, UNITS)) == {0.1, 0.2, 0.3}


def test_exponents_and_bounds_are_two_spellings_of_one_range():
    assert hp_loguniform(-4, -1) == hp_loguniform(low=1e-4, high=1e-1)
    assert hp_qloguniform(1, 3, 10) == hp_qloguniform(low=10, high=1000, q=10)
    assert hp_loguniform(-4, 0).at(0.25) == pytest.approx(1e-3)


@pytest.mark.parametrize(
    "bounds", [(1e-4, 1e-1), (1, 100), (0.001, 1), (0.01, 5), (0.9, 0.999), (0.5, 2), (1, 3)]
)
def test_bounds_given_as_exponents_are_refused_with_the_fix(bounds):
    with pytest.raises(ConfigError, match=rf"hp_loguniform\(low={bounds[0]}, high={bounds[1]}\)"):
        hp_loguniform(*bounds)


@pytest.mark.parametrize("exponents", [(0, 1), (0, 2), (-5.5, -0.5), (-1, 1)])
def test_plausible_exponents_are_accepted(exponents):
    assert hp_loguniform(*exponents).high == pytest.approx(10 ** exponents[1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hp_choice([]), "no options"),
        (lambda: hp_choice("relu"), "list of options"),
        (lambda: hp_choice({1, 2}), "fixed order"),
        (lambda: hp_uniform(1, 0), "lower bound below"),
        (lambda: hp_uniform(0, float("inf")), "finite"),
        (lambda: hp_quniform(1, 3, 5), "no multiple of 5"),
        (lambda: hp_quniform(1, 3, 0), "above 0"),
        (lambda: hp_loguniform(low=0, high=1), "above 0"),
        (lambda: hp_loguniform(-3, high=1), "some of each"),
        (lambda: hp_qloguniform(16, 256, 16), "low=16, high=256, q=16"),
        (lambda: hp_qloguniform(2, 8, 1), "low=2, high=8, q=1"),
        (lambda: hp_loguniform(1, 3), "mean those powers, .*low=10.0, high=1000.0"),
        (lambda: hp_loguniform(math.log(1e-4), math.log(0.3)), "low=0.0001, high=0.3"),
    ],
)
def test_a_bad_dimension_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@given(
    low=st.floats(0.001, 100),
    ratio=st.floats(4, 1000),
    kind=st.integers(0, 3),
    unit=st.floats(0, 1),
)
def test_values_stay_within_bounds_and_map_back(low, ratio, kind, unit):
    high, q = low * ratio, low * 1.3
    dimension = [
        hp_uniform(low, high),
        hp_quniform(low, high, q),
        hp_loguniform(low=low, high=high),
        hp_qloguniform(low=low, high=high, q=q),
    ][kind]
    value = dimension.at(unit)
    assert low <= value <= high
    assert dimension.at(dimension.unit_of(value)) == pytest.approx(value)
