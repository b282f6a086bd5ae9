"""Loading and replaying call the builder in the user's process, and must leave its objects be."""

import functools

import pytest
from cerebro_numpy import Linear

from cerebro.space.tree import Space
from cerebro.training.travel.copies import use_private_copy
from cerebro.tune import hp_choice
from cerebro.usercode.code import UserCode
from tests.linear import assert_same_weights, linear, native
from tests.models import search

BASE = Linear(seed=1)
SETTINGS = {"base": BASE}


class Holder:
    def __init__(self):
        self.base = BASE

    def get(self, params):
        return self.base


def get_global(params):
    return BASE


def get_default(params, base=BASE):
    return base


def close_over(base):
    return lambda params: base


@pytest.mark.parametrize(
    "builder",
    [
        get_global,
        get_default,
        close_over(BASE),
        functools.partial(get_default, base=BASE),
        Holder().get,
        lambda params: get_global(params),
        lambda params: SETTINGS["base"],
        lambda params: Holder().base,
    ],
)
def test_however_a_builder_reaches_an_object_it_gets_a_copy(builder):
    base = BASE
    with use_private_copy(UserCode(builder, Space({}))) as code:
        built = code.builder({})
    assert type(built) is Linear
    assert built is not base
    assert_same_weights(built, base)
    assert builder({}) is base is BASE


def test_a_replay_does_not_train_the_users_global_model(numpy_backend, prepared):
    def build(params):
        return linear(params, model=BASE)

    result = search(numpy_backend, prepared, build, {"lr": hp_choice([0.1, 0.2])})
    replayed = [result.replay(trial.id) for trial in result.trials]
    for trial, model in zip(result.trials, replayed, strict=True):
        assert_same_weights(model, native(trial))
    assert_same_weights(BASE, Linear(seed=1))
