"""A pickle for strangers has only what its code names."""

import functools
import sys
from argparse import Namespace
from dataclasses import dataclass
from enum import Enum
from os import environ
from types import ModuleType
from typing import NamedTuple

import pandas as pd
import pytest

from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError
from cerebro.models.pickling import ModelPickler
from cerebro.models.signature import Signature
from cerebro.usercode.shipping import unpack
from cerebro.usercode.trimming import TrimmingPickler

SECRET = "hunter2"
CONFIG = {"size": 3, "password": SECRET}
ARGUMENTS = Namespace(size=3, password=SECRET)
WHOLE = {"a": 1, "b": 2}
NESTED = {"model": CONFIG, "parts": WHOLE, "password": SECRET}

settings = ModuleType("own_settings")
vars(settings).update(__file__=__file__, SIZE=3, PASSWORD=SECRET, CONFIG=CONFIG)


@dataclass
class Options:
    size: int = 3
    password: str = SECRET


class Constants:
    SIZE, PASSWORD = 3, SECRET


class Sizing:
    def __missing__(self, key):
        return self.size

    def get(self, key):
        return self[key]


class Sizes(Sizing, dict):
    """hunter2"""

    def __init__(self):
        self.size, self.password = 3, SECRET

    def connect(self):
        return SECRET


@dataclass
class Answer:
    value: int


class Pair(NamedTuple):
    first: int
    second: int


class Level(Enum):
    HIGH = 3


def closing_over(options, config):
    return lambda: options.size * config.get("size") // 3


def importing():
    import own_settings

    return own_settings.SIZE


FUNCTIONS = {
    "a module": lambda: settings.SIZE,
    "a module's dict": lambda: settings.CONFIG["size"],
    "a module that it imports": importing,
    "a namespace": lambda: ARGUMENTS.size,
    "a class": lambda: Constants.SIZE,
    "a closure": closing_over(Options(), CONFIG),
    "a method": functools.partial(Sizes().get, "any"),
    "a nested dict": lambda: NESTED["model"]["size"],
    "a nested dict that it reads whole": lambda: sum(NESTED["parts"].values()),
    "a dict that it reads whole": lambda: sum(WHOLE.values()),
    "classes that it makes": lambda: Answer(sum(Pair(0, Level(3).value))).value,
    "the environment": lambda: int(environ.get("UNSET_SIZE", "3")),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
@pytest.mark.parametrize("strict", [True, False])
def test_a_function_brings_only_what_it_names(kind, strict, monkeypatch):
    monkeypatch.setenv("PASSWORD", SECRET)
    monkeypatch.setitem(sys.modules, "own_settings", settings)
    packed = TrimmingPickler(strict).pack(FUNCTIONS[kind])
    del sys.modules["own_settings"]
    assert unpack(packed)() == 3
    assert __file__.encode() not in packed
    assert (SECRET.encode() in packed) is (kind == "a method" and not strict)


def test_a_data_sets_method_brings_none_of_its_rows():
    class Corpus:
        def __init__(self):
            self.rows, self.size = [SECRET], 3

        def __getitem__(self, number):
            return self.rows[number]

        def collate(self):
            return self.size

    packed = TrimmingPickler().pack(Corpus().collate)
    assert (unpack(packed)(), SECRET.encode() in packed) == (3, False)


def test_a_method_that_indexes_its_own_object_can_still_do_so():
    class Vocabulary:
        def __getitem__(self, word):
            return len(word)

        def encode(self):
            return [self[word] for word in ("a", "bc")]

    assert unpack(TrimmingPickler().pack(Vocabulary().encode))() == [1, 2]


def test_loading_leaves_the_users_own_class_as_it_is():
    method = Sizing.get
    assert type(unpack(TrimmingPickler().pack(FUNCTIONS["a method"])).func.__self__) is not Sizes
    assert Sizing.get is method


def test_code_that_refers_to_the_table_of_rows_is_refused():
    signature = Signature((Wire(("x",), (), "float32"),), 0, None, (), {}, False)
    rows, prices = pd.DataFrame({"x": [1.0]}), pd.DataFrame({"price": [3]})
    assert unpack(ModelPickler(signature).pack(lambda: prices["price"][0]))() == 3
    with pytest.raises(ConfigError, match="refers to a table of rows"):
        ModelPickler(signature).pack(lambda: rows["x"].mean())
