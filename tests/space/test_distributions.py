import math

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from scipy import stats

from cerebro.errors import ConfigError
from cerebro.space.tree import Space
from cerebro.tune import hp_choice, hp_loguniform, hp_qloguniform, hp_quniform, hp_uniform
from cerebro.usercode.digest import Digest


def draws(distribution, count=1500):
    space = Space({"x": distribution})
    return [space.params(space.random_point(0, number))["x"] for number in range(count)]


@pytest.mark.parametrize(
    ("foreign", "own"),
    [
        (stats.uniform(1, 2), hp_uniform(1.0, 3.0)),
        (stats.loguniform(1e-4, 1e-1), hp_loguniform(low=1e-4, high=1e-1)),
        (stats.randint(1, 5), hp_quniform(1, 4, 1)),
        (stats.randint(3, 4), 3),
        (FloatDistribution(0, 0.5), hp_uniform(0.0, 0.5)),
        (FloatDistribution(1e-5, 1, log=True), hp_loguniform(low=1e-5, high=1.0)),
        (FloatDistribution(0.1, 0.5, step=0.1), hp_quniform(0.1, 0.5, 0.1)),
        (FloatDistribution(0.05, 0.25, step=0.1), hp_choice([0.05, 0.15, 0.25])),
        (IntDistribution(1, 7, step=2), hp_choice([1, 3, 5, 7])),
        (IntDistribution(8, 512, log=True), hp_qloguniform(low=8, high=512, q=1)),
        (CategoricalDistribution(["a", None]), hp_choice(["a", None])),
    ],
)
def test_a_distribution_that_has_a_dimension_is_that_dimension(foreign, own):
    assert repr(Space({"x": foreign}).root["x"]) == repr(own)


@pytest.mark.parametrize(
    "distribution",
    [
        stats.norm(3, 2),
        stats.lognorm(2),
        stats.beta(0.5, 5),
        stats.expon(scale=1e-6),
        stats.loguniform(1, 100, loc=50),
        stats.rv_histogram(([1, 3], [0, 1, 2]), density=False),
        stats.Normal(mu=1),
    ],
)
def test_any_continuous_distribution_is_drawn_from(distribution):
    assert stats.kstest(draws(distribution), distribution.cdf).statistic < 0.04
    dimension = Space({"x": distribution}).dimensions["x"]
    for unit in (0.01, 0.3, 0.99):
        assert dimension.unit_of(dimension.at(unit)) == pytest.approx(unit, abs=1e-3)


@pytest.mark.parametrize(
    "distribution", [stats.poisson(3), stats.rv_discrete(values=([2, 8, 64], [0.7, 0.2, 0.1]))]
)
def test_a_discrete_distribution_gives_only_its_own_whole_numbers(distribution):
    found, space = draws(distribution), Space({"x": distribution})
    assert {type(value) for value in found} == {int}
    for value in set(found):
        assert found.count(value) / len(found) == pytest.approx(distribution.pmf(value), abs=0.035)
    assert set(found) <= {point["x"] for point in space.grid()}
    assert space.size == len(space.grid())
    assert distribution.pmf(space.dimensions["x"].nearest(6.2)) > 0


def test_distributions_may_be_nested_and_the_users_space_is_left_alone():
    given = {"opt": hp_choice([{"decay": (stats.uniform(), 1)}, None]), "data": np.zeros(2)}
    space = Space(given)
    assert list(space.dimensions) == ["opt", "opt/0/decay/0"]
    assert space.params({"opt": 0, "opt/0/decay/0": 0.5})["opt"] == {"decay": (0.5, 1)}
    assert hasattr(given["opt"].options[0]["decay"][0], "rvs")
    assert space.root["data"] is given["data"]


def test_a_fingerprint_follows_the_parameters_and_not_scipys_generator():
    def digest(distribution):
        distribution.rvs()
        return Digest(Space({"x": distribution}).root).text

    assert digest(stats.norm(0, 1)) == digest(stats.norm()) != digest(stats.norm(0, 2))


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (stats.loguniform, "lacks its parameters"),
        (stats.norm([0, 1]), "arrays"),
        (stats.norm(0, -1), "not finite"),
        (stats.uniform(0, -1), "not finite"),
        (stats.norm(math.nan), "not finite"),
        (stats.poisson(3, loc=0.5), "neither continuous nor integers"),
        (IntDistribution(1, 10**9 + 1, step=2), "limit is 100,000"),
    ],
)
def test_a_distribution_that_cannot_be_searched_is_refused_by_name(distribution, message):
    with pytest.raises(ConfigError, match=f'"opt/lr" cannot be searched.*{message}'):
        Space({"opt": {"lr": distribution}})
