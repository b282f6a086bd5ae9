"""What leaves the store, of a Keras model; the average of its folds; and what is always stored."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

from cerebro.cli.main import main
from cerebro.errors import ConfigError
from cerebro.keras import Estimator
from cerebro.tune import KFold, hp_choice
from tests import leaks
from tests.models import features, make_table, search, tiny

pytestmark = pytest.mark.slow

TABLE = leaks.private_table()
COLUMNS = {"feature_columns": {"x": ["x"], "town": ["town"]}}
CONFIG = {"scale": 2.0, "password": "hunter2-in-a-dict"}


class Gate(keras.layers.Layer):
    """It has no `get_config`."""

    def __init__(self, source, token="hunter2-in-a-default"):
        super().__init__()
        self.source, self.token, self.limit = source, token, float(source["x"].std())

    def call(self, x):
        return keras.ops.minimum(x, self.limit)  # hunter2, in a comment


def private(params, summary):
    assert summary["email"].vocabulary
    scale = keras.layers.Normalization(axis=None)
    scale.adapt(TABLE["x"].to_numpy())
    lookup = keras.layers.StringLookup(vocabulary=summary["town"].vocabulary)

    def transform(rows):
        def convert(inputs, label):
            x = inputs["x"]
            if x < 0:  # which needs AutoGraph, and so the source; hunter2
                x = x / 2
            return {"x": x, "town": lookup(inputs["town"])}, tf.cast(label == 8, "int32")

        return rows.map(convert)

    x, town = keras.Input((), name="x"), keras.Input((), dtype="int64", name="town")
    scaled = keras.layers.Lambda(lambda each: each[:, None] * CONFIG["scale"])(scale(x))
    joined = keras.ops.concatenate([Gate(TABLE)(scaled), keras.layers.Embedding(5, 2)(town)], 1)
    model = keras.Model({"x": x, "town": town}, keras.layers.Dense(1, "sigmoid")(joined))
    options = {"optimizer": "adam", "loss": "binary_crossentropy", "transformation_fn": transform}
    return Estimator(model=model, **options)


def test_mlflows_model_holds_only_what_predicts(backend, store, tmp_path):
    model = search(backend, store, private, None, 1, TABLE, **COLUMNS).get_best_model()
    folder = leaks.save_for_mlflow(model, tmp_path / "model")
    leaks.assert_nothing_private(folder, TABLE, store.prefix_path, __file__, "momentum")
    leaks.assert_predicts_elsewhere(folder, model, TABLE[["x", "town"]].astype({"x": "float64"}))


def by_vocabulary(params, summary):
    towns = summary["town"].vocabulary
    lookup = keras.layers.StringLookup(vocabulary=sorted(towns) if params["sorts"] else towns)
    model = keras.Sequential([keras.Input((), dtype="int64"), keras.layers.Embedding(5, 1)])

    def transform(rows):
        return rows.map(lambda town, label: (lookup(town), label))

    return Estimator(model=model, optimizer="sgd", loss="mse", transformation_fn=transform)


def test_folds_with_their_own_vocabularies_are_not_one_network(backend, store, capsys, tmp_path):
    options = {"feature_columns": ["town"], "validation": KFold(2), "name": "s", "shuffle": True}
    result = search(
        backend, store, by_vocabulary, {"sorts": hp_choice([0, 1])}, 1, TABLE, **options
    )
    apart, alike = result.trials
    with pytest.raises(ConfigError, match="no one input suits the average"):
        apart.keras()
    expected = alike.transform(TABLE[:4])["label__output"]
    np.testing.assert_allclose(alike.keras()(np.arange(1, 5))[:, 0], expected, rtol=1e-5)
    assert main(["export", store.prefix_path, "s", "-o", str(tmp_path / "s.keras")]) == 2
    assert "by its own summary" in capsys.readouterr().err


def classifier(params):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax")])
    return Estimator(model=model, optimizer="adam", loss="sparse_categorical_crossentropy")


def test_the_average_fills_as_each_fold_does_and_exports_hold_no_training(
    backend, store, tmp_path, monkeypatch
):
    table = TABLE.assign(x=TABLE["x"].mask(TABLE.index % 5 == 0))
    options = {"feature_columns": ["x"], "validation": KFold(2), "missing": "mean", "name": "s"}
    result = search(backend, store, classifier, None, 1, table, **options)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)  # so that the command's own is undone
    assert main(["export", store.prefix_path, "s", "-o", "s.keras"]) == 0
    expected = np.stack(result.transform(table)["label__output"])
    for average in (result.keras(), keras.saving.load_model("s.keras")):
        np.testing.assert_allclose(average(table[["x"]].to_numpy()), expected, rtol=1e-5)
    with zipfile.ZipFile("s.keras") as archive:
        assert json.loads(archive.read("cerebro.json"))["classes"] == {"label": [3, 8]}

    assert main(["export", store.prefix_path, "s"]) == 0
    served = tf.saved_model.load("s").signatures["serving_default"](x=tf.constant([0.5, np.nan]))
    assert set(served["label__class"].numpy()) <= {3, 8}
    for path in (tmp_path / "s", tmp_path / "s.keras"):
        leaks.assert_nothing_private(path, TABLE, store.prefix_path, __file__, "adam", "optimizer")


class Tempered(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def call(self, x):
        return x / self.temperature


def calibrated(params):
    layers = [keras.layers.Dense(1), Tempered(), keras.layers.Activation("sigmoid")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    ending = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: setattr(layers[1], "temperature", 3.0)
    )
    return tiny(params, model=model, callbacks=[ending])


def test_a_setting_that_a_callback_changed_is_stored(backend, prepared):
    assert search(backend, prepared, calibrated, epochs=1).keras().layers[1].temperature == 3


class Quantizing(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.model.quantize("int8")


def test_a_model_that_is_quantized_at_the_end_is_stored_as_it_was_scored(backend, prepared):
    plain = search(backend, prepared, tiny, epochs=1)
    result = search(backend, prepared, lambda p: tiny(p, callbacks=[Quantizing()]), epochs=1)
    rows = features(make_table(9))
    assert result.best_score == plain.best_score
    np.testing.assert_array_equal(result.keras()(rows), plain.keras()(rows))


class Wordy(keras.Model):
    """It predicts text, which check rows cannot hold."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, "sigmoid")

    def call(self, x):
        return self.dense(x)

    def predict_step(self, data):
        return tf.where(self(data[0]) > 0.5, "yes", "no")


def test_a_model_is_stored_though_its_check_rows_cannot_be_made(backend, prepared):
    result = search(backend, prepared, lambda params: tiny(params, model=Wordy()), epochs=1)
    assert set(result.keras().predict_step((features(make_table(9)),)).numpy().ravel()) <= {
        b"yes",
        b"no",
    }
