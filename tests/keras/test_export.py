"""Keras's exports: SavedModels, and what a `.keras` file lacks."""

import json
import shutil
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest

from cerebro.cli.main import main
from cerebro.errors import ConfigError
from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.tune import KFold, load_result
from tests.exports import MIXED, answers, assert_as_transform, mixed_table, plain, take_columns
from tests.keras.test_jax import on_jax
from tests.linear import reweigh
from tests.models import make_table, search, tiny
from tests.reference import needs_tensorflow

pytestmark = pytest.mark.filterwarnings("ignore:A SavedModel's signature cannot spell")


def classifier(params):
    model = keras.Sequential([keras.Input((7,)), keras.layers.Dense(3, "softmax")])
    return Estimator(model=model, optimizer="adam", loss="sparse_categorical_crossentropy")


@pytest.fixture(scope="module")
def crossed(backend, tmp_path_factory):
    """The store of a cross-validated search, in which each fold has its own fills."""
    store = LocalStore(tmp_path_factory.mktemp("store"))
    options = {"name": "s", "validation": KFold(2), **MIXED}
    search(backend, store, classifier, epochs=1, data=mixed_table(), **options)
    return store.prefix_path


@pytest.mark.slow
def test_folds_with_fills_go_from_raw_columns_to_class_names_on_either_backend(crossed, tmp_path):
    result, table, path = load_result(crossed, "s"), mixed_table(), tmp_path / "best"
    with pytest.warns(UserWarning, match='"fixed acidity", "class", so it has "fixed_acidity"'):
        result.set_output_columns("class shares").export(path)
    columns = take_columns(table, MIXED["feature_columns"])
    columns["class_"] = columns.pop("class")
    calls = {
        "all": columns,
        "one": {name: values[:1] for name, values in columns.items()},
        "none": {name: values[:0] for name, values in columns.items()},
        "gap": columns | {"fixed acidity": np.full(len(table), np.nan)},
        "huge": columns | {"fixed acidity": np.full(len(table), 1e300)},
    }
    calls = {name: (path, each) for name, each in calls.items()}
    on_jax("-m", "cerebro", "export", crossed, "s", "-o", tmp_path / "from_jax")
    found = answers(tmp_path, calls | {"jax": (tmp_path / "from_jax", columns)})
    assert_as_transform(found["jax"], load_result(crossed, "s"), table)
    assert_as_transform(found["all"], result, table)
    assert_as_transform(found["one"], result, table[:1])
    assert found["none"]["class shares"].shape == (0, 3)
    assert "Column `fixed acidity` has a NaN" in found["gap"]
    assert "has a value that float32" in found["huge"]
    described = json.loads((path / "assets.extra/cerebro.json").read_text())
    assert described["classes"] == {"label": result.classes}
    assert described["inputs"]["class"] == {"dtype": "int16", "shape": [], "argument": "class_"}


def branched(params, summary):
    layers = keras.layers
    inputs = {
        "town": keras.Input((1,), dtype="string"),
        "note": keras.Input((1,), dtype="string"),
        "image": keras.Input((2, 3, 1)),
        "ids": keras.Input((None,), dtype="int32"),
        "recent": keras.Input((3,)),
    }
    towns = layers.StringLookup(vocabulary=summary["town"].vocabulary, output_mode="one_hot")
    words = layers.TextVectorization(vocabulary=summary["note"].words, output_mode="count")
    parts = [
        layers.Flatten()(towns(inputs["town"])),
        layers.Flatten()(words(inputs["note"])),
        layers.Flatten()(layers.Conv2D(2, 2)(inputs["image"])),
        layers.GlobalAveragePooling1D()(layers.Embedding(9, 2)(inputs["ids"])),
        inputs["recent"],
    ]
    joined = layers.Concatenate()([keras.ops.cast(part, "float32") for part in parts])
    outputs = {"grade": layers.Dense(6, "softmax")(joined), "size": layers.Dense(2)(joined)}
    loss = {"grade": "sparse_categorical_crossentropy", "size": "mse"}
    return Estimator(model=keras.Model(inputs, outputs), optimizer="adam", loss=loss, truncate=True)


@pytest.mark.slow
@needs_tensorflow
def test_text_arrays_and_ragged_rows_feed_several_inputs_and_outputs(backend, store, tmp_path):
    rng, rows = np.random.default_rng(0), 60
    table = pd.DataFrame(
        {
            "town": rng.choice(["Ayr", "Ely", None], rows),
            "note": [" ".join(rng.choice(["Dry", "wet!", "cold"], 3)) for _ in range(rows)],
            "image": list(rng.random((rows, 6))),
            "ids": [rng.integers(1, 9, 1 + n % 4) for n in range(rows)],
            "recent": [rng.random(1 + n % 5) for n in range(rows)],
            "grade": np.arange(rows) % 6 + 3,
            "width": rng.random(rows),
            "height": rng.random(rows),
        }
    )
    table.at[4, "image"] = np.full(6, np.nan)
    features, labels = list(table)[:5], {"grade": ["grade"], "size": ["width", "height"]}
    options = {"feature_columns": features, "missing": {"town": "Ely", "image": "drop"}}
    result = search(backend, store, branched, None, 1, table, label_columns=labels, **options)
    result.export(tmp_path / "best")
    long = table[:2].assign(ids=[np.arange(7), np.arange(7)[::-1]], recent=[np.arange(5.0)] * 2)
    batches = {"short": table[:60:20], "long": long, "dropped": table[4:60:20]}
    calls = {name: (tmp_path / "best", take_columns(t, features)) for name, t in batches.items()}
    calls["wrapped"] = tmp_path / "best", calls["long"][1] | {"ids": np.full((2, 1), 2**32)}
    found = answers(tmp_path, calls)
    assert_as_transform(found["short"], result, batches["short"])
    assert_as_transform(found["long"], result, long)
    dropped = found["dropped"]
    assert_as_transform({k: v[1:] for k, v in dropped.items()}, result, batches["dropped"][1:])
    assert (plain(dropped["grade__class"])[0], np.isnan(dropped["width__output"][0])) == (-1, True)
    assert "Column `ids` has a value that int32" in found["wrapped"]


def decoding(params):
    import tensorflow as tf

    kinds = keras.layers.StringLookup(vocabulary=["cat", "dog"])

    def decoded(row, label):
        pixels = tf.reshape(tf.io.decode_png(row["file"], 1), [3]) / 255
        if pixels[0] > 0.5:  # which only AutoGraph can trace
            pixels = 1 - pixels
        return tf.concat([pixels, tf.cast(kinds(row["kind"][None]), "float32")], 0), label

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, "sigmoid")

        def call(self, x):
            return self.dense(x)

    return tiny(
        params,
        model=Net(),
        feature_columns={"file": ["file"], "kind": ["kind"]},
        transformation_fn=lambda rows: rows.shuffle(9).map(decoded),
        augment_fn=lambda rows: rows.map(lambda x, y: (x + tf.random.normal([4]), y)),
    )


@pytest.mark.slow
@needs_tensorflow
def test_a_transformation_fn_goes_in_with_its_lookup_table(backend, store, tmp_path, capsys):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    files = [tf.io.encode_png(each).numpy() for each in rng.integers(0, 256, (40, 1, 3, 1), "u1")]
    table = pd.DataFrame({"file": files, "kind": ["cat", "dog"] * 20, "label": [True, False] * 20})
    result = search(backend, store, decoding, epochs=1, data=table, name="s")
    result.export(tmp_path / "best")
    columns = {name: table[name].to_numpy(object) for name in ("file", "kind")}
    found = answers(tmp_path, {"all": (tmp_path / "best", columns)})
    assert_as_transform(found["all"], result, table)

    assert main(["export", store.prefix_path, "s", "-o", str(tmp_path / "other")]) == 2
    assert "--estimator" in capsys.readouterr().err
    shutil.rmtree(store.absolute("data"))
    result.export(tmp_path / "best")  # which is checked by the rows that are stored with it
    model = result.get_best_model()
    as_in_format_2 = replace(model._artifact.members[0], raw_rows=None)
    model._artifact = replace(model._artifact, members=(as_in_format_2,))
    with pytest.raises(ConfigError, match="it would be checked are gone from"):
        model.export(tmp_path / "other")


def calling_python(params):
    import tensorflow as tf

    def changed(x, y):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], "float32"), [4]), y

    return tiny(params, transformation_fn=lambda rows: rows.map(changed))


@pytest.mark.slow
@needs_tensorflow
def test_what_cannot_go_in_is_refused(backend, store, tmp_path):
    result = search(backend, store, calling_python, None, 1, make_table(40))
    with pytest.raises(ConfigError, match="transformation_fn calls Python"):
        result.export(tmp_path / "out" / "best")
    assert list(tmp_path.glob("out/*")) == []


def test_the_commands_output_chooses_the_form(crossed, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(crossed, "store", ignore=shutil.ignore_patterns("data"))  # no rows to check by
    assert main(["export", "store", "s", "-o", "models/1"]) == 0
    assert (tmp_path / "models/1/saved_model.pb").is_file()
    assert main(["export", "store", "s", "-o", "best.pt2"]) == 2
    assert "must end in .keras, or name a SavedModel" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"best\.keras would mislead"):
        load_result("store", "s").export("best.keras")
    with pytest.raises(ConfigError, match="a path on this machine"):
        load_result("store", "s").export("s3://bucket/best")


def test_a_keras_file_averages_the_folds_and_says_what_it_lacks(
    crossed, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # so that the command's own is undone
    assert main(["export", crossed, "s", "-o", "s.keras"]) == 0
    said = capsys.readouterr().err
    assert 'lacks the fill for missing values in "Ratio", "count", "pair"' in said
    assert said.endswith("as a SavedModel's folder, pass -o s\n")
    table = mixed_table().iloc[[3, 4, 6]]
    x = np.column_stack([*take_columns(table, MIXED["feature_columns"]).values()]).astype("float32")
    expected = np.stack(load_result(crossed, "s").transform(table)["label__output"])
    np.testing.assert_allclose(keras.saving.load_model("s.keras")(x), expected, rtol=1e-4)


@pytest.mark.slow
@needs_tensorflow
def test_weighted_members_are_exported_when_the_prepared_rows_are_gone(crossed, tmp_path):
    import tensorflow as tf

    store, table = shutil.copytree(crossed, tmp_path / "store"), mixed_table()
    shutil.rmtree(store / "data")
    model = reweigh(load_result(store, "s"), 1.0, 3.0)
    model.export(tmp_path / "best")
    columns = take_columns(table, MIXED["feature_columns"])
    columns["class_"] = columns.pop("class")
    served = tf.saved_model.load(tmp_path / "best")
    found = served.signatures["serving_default"](**{k: tf.constant(v) for k, v in columns.items()})
    assert_as_transform({name: each.numpy() for name, each in found.items()}, model, table)
