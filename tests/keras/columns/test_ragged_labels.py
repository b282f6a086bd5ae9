"""The padding of ragged labels counts in no loss or metric, and is in no result."""

import keras
import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import accuracy_score, log_loss, precision_score

from cerebro.errors import ConfigError, DataError
from cerebro.keras import Estimator
from cerebro.tune import Scorer
from tests.keras.checking import begun
from tests.models import search
from tests.reference import needs_tensorflow
from tests.samples import sentences, steps
from tests.tables import put_both

SPARSE = "sparse_categorical_crossentropy"
TABLE = sentences()
HELD = TABLE[TABLE["held"]]


def tagger(units=3, activation="softmax", length=None, **options):
    """It has no mask of its own."""
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Embedding(10, 4), keras.layers.Dense(units, activation)]
    model = keras.Sequential([keras.Input((length,), dtype="int32"), *layers])
    optimizer = keras.optimizers.SGD(0.5)
    return Estimator(**{"model": model, "optimizer": optimizer, "batch_size": 64, **options})


def trained(backend, store, build, **options):
    """With one partition of validation rows, whose one batch has them all."""
    options = {"validation": "held", "shuffle": "never", **options}
    result = search(backend, store, build, data=TABLE, **options)
    return result, result.transform(HELD[["features"]])


def values(result):
    return result.evaluate(HELD).set_index("metric")["value"]


@pytest.mark.slow
def test_text_tags_are_scored_and_predicted_on_their_own_steps_alone(backend, store):
    def build(params):
        return tagger(loss=SPARSE, metrics=["accuracy"])

    scorer = Scorer(lambda y, p: log_loss(y, p, labels=[0, 1, 2]), "min", "own")
    result, found = trained(backend, store, build, label_columns="tags", evaluation_metric=scorer)
    assert [*map(len, found["tags__class"])] == [*map(len, HELD["tags"])]
    accuracy = accuracy_score(steps(HELD["tags"]), steps(found["tags__class"]))
    loss = log_loss(steps(HELD["tags"]), steps(found["tags__output"]))
    assert result.get_history()["val_accuracy"][-1] == pytest.approx(accuracy)
    assert result.best_score == pytest.approx(loss, rel=1e-5)
    assert len(result.transform(HELD[:1].assign(features=[[1] * 9]))["tags__class"].iloc[0]) == 9


@pytest.mark.slow
def test_evaluating_names_a_row_whose_tags_do_not_pair_with_its_words(backend, store):
    result, _ = trained(backend, store, lambda params: tagger(loss=SPARSE))
    words, tags = [[1], [1, 2], [3, 4], [5, 6, 7]], [None, [0, 1], [0, 1, 2], [0]]
    table = pa.table({"features": words, "label": tags})
    result.evaluate(table[:2])
    with pytest.raises(DataError, match='2 items in "features" and 3 in "label"'):
        result.evaluate(table)
    long = pa.table({"features": [[1, 2] * 10, [3]], "label": [[0, 1] * 10, [2]]})
    found = result.transform(long).to_pandas()
    loss = log_loss(steps(found["label"]), steps(found["label__output"]), labels=[0, 1, 2])
    assert result.evaluate(long).value[0] == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
def test_training_equals_keras_with_the_padding_as_its_ignored_class(backend, store):
    def build(params):
        loss = keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)
        return tagger(length=8, loss=loss, batch_size=6)

    def padded(table):
        pad = keras.utils.pad_sequences
        return pad(table["features"], 8, padding="post"), pad(
            table["label"], 8, "int32", "post", value=-1
        )

    result, plain = trained(backend, store, build)[0], build({})
    plain.model.compile(plain.optimizer, plain.loss)
    plain.model.fit(*padded(TABLE[~TABLE["held"]]), 6, 2, verbose=0, shuffle=False)
    for own, expected in zip(result.keras().get_weights(), plain.model.get_weights(), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-6)
    assert result.best_score == pytest.approx(plain.model.evaluate(*padded(HELD), 6, 0), rel=1e-5)


def own_error(labels, outputs):
    return keras.ops.abs(labels - outputs)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "weights"), [("mae", "weights"), (own_error, "weight")])
def test_weights_by_step_or_by_row_weigh_a_regressions_own_steps(backend, store, loss, weights):
    def build(params):
        options = {"loss": loss, "metrics": ["mse", own_error], "sample_weight_column": weights}
        return tagger(1, None, 8, **options)

    result, found = trained(backend, store, build, label_columns="scores")
    errors = np.abs(steps(found["scores__output"])[:, 0] - steps(HELD["scores"]))
    by_step = steps(
        w * np.ones(len(row)) for w, row in zip(HELD[weights], HELD["label"], strict=True)
    )
    expected = {
        "loss": np.mean(errors * by_step),
        "mse": np.mean(errors**2),
        "own_error": errors.mean(),
    }
    assert values(result).to_dict() == pytest.approx(expected, rel=1e-5)
    assert result.get_history()["val_mse"][-1] == pytest.approx(expected["mse"], rel=1e-5)


@pytest.mark.slow
def test_each_of_two_outputs_has_its_own_padding(backend, store):
    def build(params):
        words = keras.Input((None,), dtype="int32")
        x = keras.layers.Embedding(10, 4, mask_zero=True)(words)
        outputs = {
            "odd": keras.layers.Dense(1, "sigmoid", bias_initializer="ones")(x),
            "tags": keras.layers.Dense(3, "softmax")(x),
            "weight": keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)),
        }
        loss = {"odd": "binary_crossentropy", "tags": "categorical_crossentropy", "weight": "mse"}
        metrics = {"odd": keras.metrics.Precision(), "tags": keras.metrics.F1Score("micro")}
        return tagger(model=keras.Model(words, outputs), loss=loss, metrics=metrics)

    table = TABLE.assign(odd=[row % 2 for row in TABLE["features"]])
    labels = ["odd", "tags", "weight"]
    result = search(backend, store, build, data=table, validation="held", label_columns=labels)
    found, history = result.transform(table[table["held"]]), result.get_history()
    precision = precision_score(steps(found["odd"]), steps(found["odd__class"]))
    accuracy = accuracy_score(steps(found["tags"]), steps(found["tags__class"]))
    assert history["val_odd_precision"][-1] == pytest.approx(precision)
    assert history["val_tags_f1_score"][-1] == pytest.approx(accuracy, rel=1e-5)


@pytest.mark.slow
@needs_tensorflow
def test_padding_passes_through_a_function_and_an_export_adds_none(backend, store, tmp_path):
    import tensorflow as tf

    def build(params):
        def one_hot(rows):
            return rows.map(lambda words, tags: (words, tf.one_hot(tags, 3)))

        return tagger(length=8, loss="categorical_crossentropy", transformation_fn=one_hot)

    result, found = trained(backend, store, build)
    loss = log_loss(steps(HELD["label"]), steps(found["label__output"]))
    assert values(result)["loss"] == pytest.approx(loss, rel=1e-5)
    result.export(tmp_path / "export")
    serve = tf.saved_model.load(str(tmp_path / "export")).signatures["serving_default"]
    served = serve(features=HELD["features"].iloc[0][None])["label__class"]
    assert served.numpy().tolist() == [found["label__class"].iloc[0].tolist()]


@pytest.mark.slow
def test_a_class_that_the_loss_ignores_may_be_among_the_labels(backend, store):
    def build(params):
        return tagger(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))

    table = TABLE.assign(label=[np.where(row == 2, -1, row) for row in TABLE["label"]])
    result = search(backend, store, build, data=table, validation="held")
    held = table[table["held"]]
    labels, outputs = steps(held["label"]), steps(result.transform(held)["label__output"])
    loss = log_loss(labels[labels >= 0], outputs[labels >= 0], labels=[0, 1, 2])
    assert result.evaluate(held)["value"].item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.slow
@needs_tensorflow
def test_a_function_may_scale_whole_numbers_that_are_no_classes(backend, store):
    def build(params):
        def scaled(rows):
            return rows.map(lambda words, counts: (words, counts[:, None] / 10))

        return tagger(1, None, loss="mae", transformation_fn=scaled)

    result, found = trained(backend, store, build)
    errors = steps(found["label__output"])[:, 0] - steps(HELD["label"]) / 10
    assert values(result)["loss"] == pytest.approx(np.abs(errors).mean(), rel=1e-5)


@needs_tensorflow
@pytest.mark.parametrize("name", ["transformation_fn", "augment_fn"])
def test_a_function_that_changes_the_padding_is_refused(store, name):
    put_both(store, TABLE)
    options = {"transformation_fn": lambda rows: rows}
    options[name] = lambda rows: rows.map(lambda words, tags: (words, tags - 1))
    with pytest.raises(ConfigError, match="changes the padding of ragged labels"):
        begun(store, tagger(loss=SPARSE, **options))


@pytest.mark.slow
@needs_tensorflow
def test_a_decoder_may_be_fed_its_labels_but_not_their_padding(store):
    def fed(inputs_from):
        function = lambda rows: rows.map(lambda words, tags: (inputs_from(tags), tags))  # noqa: E731
        return begun(store, tagger(loss=SPARSE, transformation_fn=function))

    put_both(store, TABLE)
    assert fed(lambda tags: keras.ops.maximum(tags, 0)).signature.wires[1].masked
    with pytest.raises(ConfigError, match="among its inputs"):
        fed(lambda tags: tags)


def averaged_error(labels, outputs):
    return keras.ops.mean(keras.ops.abs(labels - outputs))


class Total(keras.metrics.Sum):
    def update_state(self, labels, outputs, sample_weight=None):
        super().update_state(keras.ops.abs(outputs))


class Averaging(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return averaged_error(y, y_pred)


@pytest.mark.slow
@pytest.mark.parametrize("culprit", ["loss", "averaged_error", "total", "compute_loss"])
def test_own_code_in_which_the_padding_would_count_is_refused(store, culprit):
    options = {
        "loss": {"loss": averaged_error},
        "averaged_error": {"metrics": [own_error, averaged_error]},
        "total": {"metrics": [Total("total")]},
        "compute_loss": {"model": Averaging(tagger(1, None).model._layers)},
    }
    put_both(store, TABLE)
    with pytest.raises(ConfigError, match=f'would count in "{culprit}"\\. '):
        begun(store, tagger(1, None, **{"loss": "mae"} | options[culprit]), labels=("scores",))


@pytest.mark.slow
def test_a_loss_that_masks_by_itself_scores_each_real_step_alike(backend, store):
    def masked_error(labels, outputs):
        counted = keras.ops.cast(labels != 0, "float32")
        return keras.ops.sum(keras.ops.abs(labels - outputs) * counted) / keras.ops.sum(counted)

    def build(params):
        return tagger(1, None, loss=masked_error, batch_size=2)

    result, found = trained(backend, store, build, label_columns="scores")
    errors = np.abs(steps(found["scores__output"])[:, 0] - steps(HELD["scores"]))
    assert [result.best_score, values(result)["loss"]] == pytest.approx([errors.mean()] * 2, 1e-5)
