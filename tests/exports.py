"""Running exports in a process that cannot import Cerebro, and comparing with `transform`."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd

_SCRIPT = """
import json, pickle, sys
sys.modules["cerebro"] = None
import numpy as np

def saved_model(path):
    import tensorflow as tf

    model = tf.saved_model.load(path).signatures["serving_default"]
    return lambda columns: model(**{name: tf.constant(v) for name, v in columns.items()})

def archive(path):
    import torch

    files = {"cerebro.json": ""}
    model = torch.export.load(path, extra_files=files).module()
    as_dict = json.loads(files["cerebro.json"])["call"] == "dict"

    def call(columns):
        tensors = {name: torch.tensor(v) for name, v in columns.items()}
        found = model(tensors) if as_dict else model(**tensors)
        for key in [key for key in found if key.endswith("__classes")]:
            names = np.array(list(found.pop(key)), object)
            found[key[:-2]] = names[found[key[:-2]].numpy()]
        return found

    return call

models, answers = {}, []
for path, columns in pickle.load(sys.stdin.buffer):
    if path not in models:
        models[path] = (archive if path.endswith(".pt2") else saved_model)(path)
    try:
        answers.append({name: np.asarray(v) for name, v in models[path](columns).items()})
    except Exception as error:
        answers.append(str(error))
with open(sys.argv[1], "wb") as file:
    pickle.dump(answers, file)
"""


def answers(folder, calls):
    """By name, what each call of (path, columns) returns, or its error's text.

    They share one process, since loading the framework takes longer than they do.
    """
    file = folder / "answers.pickle"
    ran = subprocess.run(
        [sys.executable, "-c", _SCRIPT, file],
        input=pickle.dumps([(str(path), columns) for path, columns in calls.values()]),
        capture_output=True,
        cwd=folder,
    )
    assert ran.returncode == 0, ran.stderr.decode()
    return dict(zip(calls, pickle.loads(file.read_bytes()), strict=True))


def take_columns(table, names):
    """Each column as an array in its own type. Missing text is empty."""
    found = {}
    for name in names:
        column = table[name]
        if pd.api.types.is_string_dtype(column.dropna()):
            found[name] = column.fillna("").to_numpy(object)
        else:
            found[name] = np.stack(column) if column.dtype == object else column.to_numpy()
    return found


def plain(values):
    """A returned column as a list, with its text decoded."""
    return [each.decode() if isinstance(each, bytes) else each for each in values.tolist()]


def assert_as_transform(found, model, table):
    """The export has returned just the columns that `transform` adds, with their values."""
    assert not isinstance(found, str), found
    expected = model.transform(table).drop(columns=list(table))
    assert set(found) == set(expected)
    for name, column in expected.items():
        if name.endswith("__class"):
            assert plain(found[name]) == column.tolist()
        else:
            wanted = np.array([*map(_nested, column)])
            got = np.asarray(found[name])
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


def _nested(cell):
    return [*map(_nested, cell)] if isinstance(cell, np.ndarray) else cell


def mixed_table(rows=90):
    """Columns of many types, some with gaps, and a text label."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "fixed acidity": rng.normal(size=rows),
            "Ratio": rng.normal(size=rows).astype("float32"),
            "count": pd.array(rng.integers(0, 9, rows), "Int64"),
            "class": rng.integers(0, 4, rows).astype("int16"),
            "flag": rng.random(rows) < 0.5,
            "pair": list(rng.normal([0, 5], size=(rows, 2))),
        }
    )
    table["label"] = np.array(["low", "mid", "höch"])[np.digitize(table["Ratio"], [-0.5, 0.5])]
    table.loc[::7, "Ratio"] = np.nan
    table.loc[1, "Ratio"] = np.inf
    table.loc[::5, "count"] = None
    table.at[2, "pair"] = np.array([1.0, np.nan])
    return table


MIXED = {
    "feature_columns": ["fixed acidity", "Ratio", "count", "class", "flag", "pair"],
    "missing": {"Ratio": "mean", "count": "median", "pair": "mean"},
}
