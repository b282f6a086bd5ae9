import os
import subprocess
import sys

import pytest

from cerebro.usercode.digest import Digest, find_package

BUILDER = """
import numpy as np
WIDTH = 8
SCALE = np.ones(3)
NAMES = {"a", "b", "c"}
UNUSED = 1
class Block:
    def call(self, x):
        return x * 2
def layers(depth=2):
    return [WIDTH] * depth
def make(rate):
    def build(params):
        class Inner:
            width = SCALE[:2]
        return Inner, layers(), rate, SCALE, NAMES, Block(), lambda x: x + 1, dict(l1=0.1)
    return build
build = make(0.1)
"""


def digest(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return Digest(namespace["build"]).text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("WIDTH = 8", "WIDTH = 9"),
        ("depth=2", "depth=3"),
        ("make(0.1)", "make(0.2)"),
        ("np.ones", "np.zeros"),
        ('"c"', '"d"'),
        ("x * 2", "x * 3"),
        ("x + 1", "x - 1"),
        ("dict(l1=", "dict(l2="),
        ("[:2]", "[:1]"),
        ("call(self, x)", "call(x, self)"),
    ],
)
def test_code_and_the_values_that_it_uses_count(old, new):
    assert digest(BUILDER.replace(old, new)) != digest(BUILDER)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 1", "UNUSED = 2\n\n\n"),
        ("class Inner:", 'class Inner:\n            """Doc."""'),
        ("def build(params):", 'def build(params):\n        """Doc."""\n        # comment'),
    ],
)
def test_comments_positions_and_unused_values_do_not(old, new):
    assert digest(BUILDER.replace(old, new)) == digest(BUILDER)


def test_another_process_gets_the_same_digest():
    script = f"{BUILDER}\nfrom cerebro.usercode.digest import Digest\nprint(Digest(build).text)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == digest(
        BUILDER
    )


def test_what_a_model_or_a_scaler_has_learnt_counts():
    import keras
    from sklearn.preprocessing import StandardScaler

    base, scaler = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), StandardScaler()
    seen = [
        Digest([base, scaler.fit([[0], [1]])]).text,
        Digest([base, scaler.fit([[0], [2]])]).text,
    ]
    base.set_weights([weight + 1 for weight in base.get_weights()])
    assert len({*seen, Digest([base, scaler]).text}) == 3


OBJECTS = {
    "import jax.numpy as jnp": "jnp.full(3, N)",
    "import jax": "jax.random.key(N)",
    "import tensorflow as tf": "tf.Variable([N])",
    "from sklearn.utils import TargetTags": "TargetTags(required=N)",  # a library's dataclass
    "from sklearn.tree import DecisionTreeRegressor as T": "T(random_state=0).fit([[0]], [N])",
    "import pandas as pd": "pd.DataFrame({f'c{N}': [0], 't': ['text']})",
    "import pyarrow as pa": "pa.table({'c': [[N], None]})",
    "import pyarrow.compute as pc": "pc.field('a').isin([*range(99), 99 + N, *range(200, 299)])",
    "import numpy as np": "np.random.default_rng(N)",
    "import numpy.ma": "numpy.ma.array([5, 5], mask=[N == 1, N == 2])",
    "from scipy import stats": "stats.norm(N)",
    "from collections import defaultdict": "defaultdict(eval(f'lambda: {N}'))",
    "import enum": "enum.Enum('E', {'A': 1, 'lr': eval(f'lambda self: {N}')}, module='__main__').A",
    "from keras.layers import StringLookup as S": "(s := S(), s.adapt(['a', 'b', 'ab'[N - 1]]))",
    "from sklearn.feature_extraction import text": "text.TfidfVectorizer().fit(['aa' * N])",
    "import re": "re.compile('a' * N)",
    "import collections": "collections.Counter('a' * N).get",
    "from random import shuffle": "[shuffle, N]",
    "from keras import initializers": "initializers.GlorotUniform(seed=N)",
    "from keras import optimizers": "optimizers.Adam(N / 10)",
    "from keras import layers": "layers.Lambda((lambda x: x, lambda x: -x)[N - 1])",
    "import keras as k": "k.Model(i := k.Input((1,)), k.layers.Subtract()([i, -i][:: 3 - 2 * N]))",
}
DIGESTS = f"""
from cerebro.usercode.digest import Digest
def digests(N):
    for setup, expression in {OBJECTS}.items():
        exec(setup, space := {{"N": N, "__name__": "__main__"}})
        digest = Digest(eval(expression, space))
        yield digest.text + "".join(digest.unseen)
"""


@pytest.fixture(scope="module")
def digests():
    exec(DIGESTS, space := {})
    return lambda number: list(space["digests"](number))


def test_a_librarys_object_counts_by_its_state(digests):
    alike = zip(OBJECTS, digests(1), digests(1), digests(2), strict=True)
    assert [setup for setup, one, again, other in alike if not one == again != other] == []


@pytest.mark.slow
def test_another_process_sees_the_same_states(digests):
    output = subprocess.check_output(
        [sys.executable, "-c", f"{DIGESTS}print(*digests(1))"], text=True
    )
    assert output.split() == digests(1)


def test_an_own_layer_counts_by_its_code_and_its_settings_inside_a_model():
    import keras

    def model(factor, power):
        class Scale(keras.Layer):
            def __init__(self):
                super().__init__()
                self._factor = factor

            call = (lambda self, x: x * self._factor) if power == 1 else (lambda self, x: x**2)

        return Digest(keras.Sequential([keras.Input((1,)), Scale()])).text

    assert model(1, 1) == model(1, 1)
    assert len({model(1, 1), model(2, 1), model(1, 2)}) == 3


def test_an_installed_builders_own_package_counts(monkeypatch):
    import json.tool

    def text():
        return Digest(json.tool.main, find_package(json.tool.main)).text

    before, by_name = text(), Digest(json.tool.main).text
    monkeypatch.setattr(json.dump, "__kwdefaults__", {"indent": 9})
    assert (text() != before, Digest(json.tool.main).text) == (True, by_name)


def test_the_environment_counts_by_its_name(monkeypatch):
    before = Digest(os.environ).text
    monkeypatch.setenv("JOB_ID", "another")
    assert Digest(os.environ).text == before
