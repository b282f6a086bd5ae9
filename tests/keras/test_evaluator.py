"""Keras's models under a `Scorer`, `evaluate` and `KFold`, beside Keras's own results."""

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import f1_score, log_loss

from cerebro.keras import Estimator
from cerebro.keras.stored.averaging import combine
from cerebro.models.signature import Signature
from cerebro.training.evaluation import samples
from cerebro.training.evaluation.samples import Sampler
from cerebro.tune import KFold, Scorer, load_result
from cerebro.tune.trained import get_artifact
from tests.keras.frozen.hopping import base, headed
from tests.models import features, make_table, search, tiny
from tests.reference import needs_tensorflow


@pytest.mark.slow
def test_evaluate_equals_keras_less_its_penalty_with_two_outputs_and_a_mask(backend, store):
    def build(params):
        words = keras.Input((5,), dtype="int32")
        x = keras.layers.Embedding(9, 4, mask_zero=True)(words)
        tags = keras.layers.Dense(2, "softmax", name="tags", kernel_regularizer="l2")(x)
        size = keras.layers.Dense(1, name="size")(keras.layers.GlobalAveragePooling1D()(x))
        model = keras.Model(words, {"tags": tags, "size": size})
        loss = {"tags": "sparse_categorical_crossentropy", "size": "mse"}
        model.compile("sgd", loss, {"tags": 1, "size": 0.1}, {"tags": "accuracy", "size": "mae"})
        return Estimator(model=model)

    words = np.random.default_rng(0).integers(1, 9, (64, 5)) * (np.arange(5) < 4)
    labels = {"tags": words % 2, "size": words.mean(axis=1)}
    table = pd.DataFrame({"features": list(words), "tags": list(words % 2), "size": labels["size"]})
    result = search(backend, store, build, epochs=1, data=table, label_columns=list(labels))
    theirs = result.keras().evaluate(words, labels, batch_size=64, return_dict=True, verbose=0)
    theirs["loss"] -= float(result.keras().losses[0])
    assert result.evaluate(table).set_index("metric")["value"].to_dict() == pytest.approx(
        theirs, 1e-4
    )


def test_a_scorer_gets_class_numbers_in_the_order_of_classes(backend, store):
    def build(params):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
        stopping = keras.callbacks.EarlyStopping("val_f1", mode="max", restore_best_weights=True)
        options = {"loss": "categorical_crossentropy", "callbacks": [stopping]}
        return Estimator(model=model, optimizer=keras.optimizers.SGD(0.5), **options)

    table = make_table().assign(held=[0, 1] * 100)
    table["label"] = np.array(["pear", "apple", "fig"])[features(table)[:, :3].argmax(axis=1)]
    f1 = Scorer(lambda y, p: f1_score(y, p.argmax(axis=1), average="macro"), "max", "f1")
    result = search(backend, store, build, data=table, validation="held", evaluation_metric=f1)
    val = result.transform(table[table["held"] == 1])
    assert result.classes == ["apple", "fig", "pear"]
    assert result.best_score == f1_score(val["label"], val["label__class"], average="macro")


def test_a_scorer_and_folds_start_from_the_kept_outputs(backend, store, capsys):
    def build(params):
        return headed(base(), optimizer="sgd")

    options = {"validation": KFold(2), "evaluation_metric": Scorer(log_loss, "min"), "verbose": 1}
    result = search(backend, store, build, data=make_table(), name="s", **options)
    history = result.get_history()
    assert "run once for each row" in capsys.readouterr().out
    assert history["val_log_loss"] == pytest.approx(history["val_loss"], rel=1e-4)
    path = f"{store.prefix_path}/average.keras"
    load_result(store, "s").keras().save(path)
    outputs = keras.saving.load_model(path)(features(make_table(5)))[:, 0]
    np.testing.assert_allclose(outputs, result.transform(make_table(5))["label__output"], 1e-5)


@needs_tensorflow
def test_a_confidently_wrong_model_has_the_loss_that_validation_found(backend, store):
    table = make_table().assign(features=lambda rows: rows["features"] * 1000, held=[0, 1] * 100)
    result = search(backend, store, tiny, {"lr": 0.0}, 1, table, validation="held")
    assert result.best_score > 100  # a clipped loss is at most 16
    found = result.evaluate(table[table["held"] == 1]).iloc[0]
    assert found["low"] < found["value"] == pytest.approx(result.best_score, 1e-4)


def test_subclassed_folds_are_averaged_by_predict():
    class Doubling(keras.Model):
        def call(self, x):
            return 2 * x

    signatures = [Signature((), 0, None, (), {}, False)] * 2
    average = combine([Doubling(), Doubling()], signatures, (1.0, 3.0))
    assert average.predict(np.ones((1, 1)), verbose=0) == 2


def test_a_resample_measured_from_its_rows_terms_is_what_keras_gives(backend, store):
    def build(params):
        return tiny(params, metrics=["accuracy", "mae"], sample_weight_column="weight")

    table = make_table().assign(weight=np.linspace(0, 2, 200))
    result = search(backend, store, build, epochs=1, data=table)
    artifact = get_artifact(result.get_best_model())
    sample = Sampler(artifact, lambda view: [pa.Table.from_pandas(table)]).predict(True)
    rows = np.random.default_rng(0).integers(200, size=90)
    expected = sample.evaluator.measure(sample.predicted.take(rows))
    terms = sample.evaluator.split_by_row(sample.predicted)
    found = {name: each.measure(rows) for name, each in terms.items()}
    assert found == pytest.approx(expected, 1e-5)


@pytest.mark.slow
def test_a_language_model_is_judged_by_its_words_and_evaluated_by_sums(backend, store, monkeypatch):
    def build(params):
        words = keras.layers.Embedding(9, 4, mask_zero=True)
        layers = [keras.Input((4,), dtype="int32"), words, keras.layers.Dropout(0.1)]
        model = keras.Sequential([*layers, keras.layers.Dense(5000, "softmax")])
        model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy", None, ["acc"])
        return Estimator(model=model, batch_size=8)

    def say(model, rows):
        words = model.predict(np.array(rows["features"]), verbose=0).argmax(axis=2)
        model.layers[0].embeddings.assign(model.layers[0].embeddings * len(words) ** 2)
        return words[:, 0]

    words = np.random.default_rng(0).integers(1, 9, (40, 4)) * (np.arange(4) < 3)
    table = pd.DataFrame({"features": list(words), "label": list(words)})
    first = Scorer(lambda labels, said: np.mean(labels[:, 0] == said), "max", "first", say)
    options = {"data": table, "visit_order": "fixed"}
    result = search(backend, store, build, evaluation_metric=first, **options)
    plain = search(backend, store, build, **options)
    history = result.get_history()
    said = plain.keras().predict(words[30:], verbose=0)[:, 0].argmax(axis=1)
    assert history.pop("val_first")[-1] == np.mean(said == words[30:, 0]) > 0
    assert history == plain.get_history()

    monkeypatch.setattr(samples, "MOST_LOGITS", 1000)
    monkeypatch.delattr(samples, "joined")
    found = plain.evaluate(table[30:]).set_index("metric")
    expected = {name: history[f"val_{name}"][-1] for name in ("loss", "acc")}
    assert found["value"].to_dict() == pytest.approx(expected, rel=1e-4)
    assert found["low"]["loss"] < found["value"]["loss"] < found["high"]["loss"]
