import keras
import numpy as np
import pandas as pd
import pytest

from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError, DataError
from cerebro.models.signature import Signature
from cerebro.tune import load_result
from tests.keras.checking import begun
from tests.models import features, make_table, search, tiny
from tests.reference import (
    arrays,
    assert_same_weights,
    evaluate,
    fit_per_partition,
    needs_tensorflow,
)
from tests.tables import partitions

pytestmark = [needs_tensorflow, pytest.mark.slow]


def test_it_runs_in_training_validation_and_transform(backend, prepared):
    def build(params):
        return tiny(params, transformation_fn=cube)

    def cubed(table):
        x, y = arrays(table)
        return x * x * x, y

    result, table = search(backend, prepared, build, name="s"), make_table(70, seed=5)
    model = fit_per_partition(tiny, result.best_trial, prepared, cubed)
    assert_same_weights(result.keras(), model)
    predicted = result.transform(table.drop(columns="label"))["label__output"]
    np.testing.assert_allclose(predicted, model.predict(cubed(table)[0], verbose=0)[:, 0], 1e-5)
    with pytest.raises(ConfigError, match=r"needs its builder, because .* transformation_fn"):
        load_result(prepared, "s").transform(table)


def test_its_random_draws_are_seeded_per_hop(backend, prepared):
    import tensorflow as tf

    def build(params):
        dropout = keras.layers.Dropout(0.2)

        def augment(x, y):
            return dropout(x, training=True) + tf.random.normal([4]) / 10, y

        return tiny(
            params,
            transformation_fn=lambda rows: rows.shuffle(50),
            augment_fn=lambda rows: rows.map(augment),
        )

    result = search(backend, prepared, build, epochs=3, shuffle=True)
    assert_same_weights(result.replay(0), result.keras())


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda rows: rows.filter(lambda x, y: x[0] > 0), "drops or adds rows"),
        (lambda rows: rows.repeat(2), "drops or adds rows"),
        (lambda rows: rows.map(lambda x, y: (x + y, y)), "uses the labels"),
        (
            lambda rows: rows.batch(8).map(lambda x, y: (x - keras.ops.mean(x, 0), y)).unbatch(),
            "combines several rows",
        ),
    ],
)
def test_transform_refuses_a_function_that_cannot_keep_rows_apart(function, why):
    from cerebro.keras.backends.tensorflow.row_by_row import RowByRow

    wires = Wire(("features",), (4,), "float32"), Wire(("label",), (), "float32")
    with pytest.raises(DataError, match=why):
        RowByRow(function, Signature(wires, 0, 1, (), {}, True)).check_row_by_row(
            [features(make_table())]
        )


def cube(rows):
    return rows.map(lambda x, y: (x * x * x, y))


def noisy(rows):
    import tensorflow as tf

    return rows.map(lambda x, y: (x + tf.random.normal([4]), y))


def test_an_augment_fn_follows_it_in_training_only(backend, prepared):
    def build(params):
        halve = lambda rows: rows.map(lambda x, y: (x / 2, y))  # noqa: E731
        return tiny(params, transformation_fn=lambda r: cube(r).shuffle(1), augment_fn=halve)

    def augmented(table):
        x, y = arrays(table)
        return x * x * x / 2, y

    result, val = search(backend, prepared, build), pd.concat(partitions(prepared.val_path))
    model = fit_per_partition(tiny, result.best_trial, prepared, augmented)
    assert_same_weights(result.keras(), model)
    loss = model.evaluate(features(val) ** 3, val["label"], verbose=0)
    assert [result.best_score, result.evaluate(val)["value"][0]] == pytest.approx([loss] * 2, 1e-5)


def test_a_random_augment_fn_is_seeded_and_changes_no_prediction(backend, prepared):
    result = search(backend, prepared, lambda p: tiny(p, augment_fn=noisy), name="s")
    assert_same_weights(result.replay(0), result.keras())
    assert result.best_score == pytest.approx(evaluate(result.keras(), prepared)["loss"], 1e-5)
    table = make_table(9)
    predicted = load_result(prepared, "s").transform(table)["label__output"]
    np.testing.assert_allclose(predicted, result.keras()(features(table))[:, 0], 1e-5)


def test_a_random_transformation_fn_is_refused_unless_it_adds_an_autoencoders_noise(prepared):
    with pytest.raises(ConfigError, match="Move its random part to augment_fn"):
        begun(prepared, tiny({}, transformation_fn=noisy))
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    denoising = tiny({}, model=model, loss="mse", transformation_fn=noisy)
    assert begun(prepared, denoising, labels=("features",)).signature.transformed


def test_a_function_may_choose_rows_by_their_labels_but_not_show_the_model_those(prepared):
    def repeated(rows):
        import tensorflow as tf

        return rows.flat_map(lambda x, y: tf.data.Dataset.from_tensors((x, y)).repeat(1 + y))

    def shown(rows):
        return rows.map(lambda x, y: (x + keras.ops.cast(y, "float32"), y))

    for function in (repeated, lambda rows: rows.filter(lambda x, y: y > 0)):
        assert begun(prepared, tiny({}, transformation_fn=function)).signature.transformed
    with pytest.raises(ConfigError, match="would be shown the answer"):
        begun(prepared, tiny({}, transformation_fn=shown))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rows: rows.batch(4), "validation skips it"),
        (lambda rows: 3, "augment_fn must return"),
    ],
)
def test_an_augment_fns_mistakes_are_named(backend, prepared, function, message):
    with pytest.raises(ConfigError, match=message):
        search(backend, prepared, lambda params: tiny(params, augment_fn=function))
