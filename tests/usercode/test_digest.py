import subprocess
import sys

import pytest

from cerebro.usercode.digest import Digest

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
        return layers(), rate, SCALE, NAMES, Block(), lambda x: x + 1, dict(l1=0.1)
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
    ],
)
def test_code_and_the_values_that_it_uses_count(old, new):
    assert digest(BUILDER.replace(old, new)) != digest(BUILDER)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("UNUSED = 1", "UNUSED = 2\n\n\n"),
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
