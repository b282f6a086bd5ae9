"""The policies that the public searches make."""

from cerebro.backend import LocalBackend
from cerebro.tune import ASHASearch, RandomSearch, TPESearch
from cerebro.tune.search import get_definition

DRAWING = {
    "random": (RandomSearch, {}),
    "tpe": (TPESearch, {}),
    "asha": (ASHASearch, {"sampler": "random"}),
    "asha with tpe": (ASHASearch, {"sampler": "tpe"}),
    "asha with a model": (ASHASearch, {"sampler": "model"}),
}


def policy_of(name, space, **options):
    kind, own = DRAWING[name]
    search = kind(LocalBackend(1), "unused", lambda params: None, space, 9, 27, **own, **options)
    return get_definition(search).request.policy
