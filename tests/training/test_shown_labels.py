"""Which models may have a label among their features."""

import numpy as np
import pandas as pd
import pytest
from cerebro_numpy import Linear

from cerebro.backend import LocalBackend
from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError
from cerebro.layout import Column, Layout, Piece, Split
from cerebro.models.signature import Output, Signature
from cerebro.training.shown_labels import check_roles
from cerebro.tune import hp_choice
from tests.linear import linear
from tests.models import search

COLUMNS = [
    *(Column(name, "float32", (), -1, 1, False) for name in "abc"),
    Column("flag", "int64", (), 0, 1, True),
    Column("one_hot", "int64", (10,), 0, 1, True),
    Column("past", "float32", (24,), -1, 1, False),
    Column("future", "float32", (6,), -1, 1, False),
    Column("pixels", "float32", (8, 8), 0, 1, False),
    *(Column(name, "int64", (12,), 0, 99, True) for name in ("source", "ids")),
    Column("tags", "int64", (12,), 0, 8, True),
    Column("mask", "int64", (12,), 0, 1, True),
    Column("kind", "str", (), 0, 0, False, classes=("ham", "spam")),
    Column("text", "str", (), 0, 0, False),
]
ROWS = Split("", "", ((Piece("", 0, 50),),))
LAYOUT = Layout(ROWS, ROWS, (), (), {column.name: column for column in COLUMNS})


def check(inputs, labels, task, shape=(10,)):
    """Spaces part the inputs and the outputs, and commas the columns that stand side by side."""
    given, wanted = ([tuple(each.split(",")) for each in text.split()] for text in (inputs, labels))
    wires = tuple(Wire(columns, (), "float32") for columns in given + wanted)
    outputs = tuple(Output("output", shape, columns, task, False, False) for columns in wanted)
    check_roles(Signature(wires, list(range(len(given))), 0, outputs, {}, False), LAYOUT)


@pytest.mark.parametrize(
    "model",
    [
        ("a,b", "a,b", "elementwise"),
        ("a", "a", "elementwise"),
        ("pixels", "pixels flag", "binary"),
        ("pixels one_hot", "pixels", "binary"),
        ("a,b past", "a,b c", "elementwise"),
        ("ids", "ids", "sparse", (12, 100)),
        ("ids mask", "ids", "sparse", (12, 100)),
        ("source ids", "ids", "other"),
        ("kind text", "text", "other"),
    ],
    ids=str,
)
def test_a_model_may_reconstruct_its_input(model):
    assert check(*model) is None


@pytest.mark.parametrize(
    "model",
    [
        ("a,flag", "flag", "binary"),
        ("a flag", "flag", "other"),
        ("flag", "flag", "binary"),
        ("a,b,c", "b,c", "elementwise"),
        ("a b", "b c", "elementwise"),
        ("a one_hot", "one_hot", "categorical"),
        ("a one_hot", "one_hot", "binary"),
        ("past future", "future", "elementwise"),
        ("ids tags", "tags", "sparse", (12, 100)),
        ("ids tags", "tags", "other"),
        ("text kind", "kind", "other"),
    ],
    ids=str,
)
def test_a_model_may_not_be_shown_the_answer(model):
    with pytest.raises(ConfigError, match="would be shown the answer"):
        check(*model)


RNG = np.random.default_rng(0)
FLIPS = pd.DataFrame({"x": RNG.random(40), "y": RNG.random(40), "label": RNG.integers(0, 2, 40)})


def pair(params):
    return linear({}, model=Linear(2), feature_columns=params.get("columns"))


def test_a_trial_that_is_shown_its_label_cannot_win(numpy_backend, store):
    with pytest.raises(ConfigError, match='"label" is in both'):
        search(numpy_backend, store, pair, data=FLIPS, feature_columns=["x", "label"])
    space = {"columns": hp_choice([["x", "label"], ["x", "y"]])}
    result = search(numpy_backend, store, pair, space, data=FLIPS, feature_columns=["x"])
    assert (result.best_trial.id, result.trials[0].visits) == (1, [])


def test_the_column_that_marks_the_validation_rows_is_no_feature(numpy_backend, store):
    table, options = FLIPS.assign(held=[0, 1] * 20), {"feature_columns": ["x", "held"]}
    with pytest.raises(ConfigError, match='"held" marks the validation rows'):
        search(numpy_backend, store, pair, data=table, validation="held", **options)
    LocalBackend(2).prepare_data(store, table, "held")
    with pytest.raises(ConfigError, match='"held" marks the validation rows'):
        search(numpy_backend, store, pair, **options)
