import keras
import numpy as np
import pytest

from cerebro.data.tensors.wiring import Wire
from cerebro.errors import ConfigError, DataError
from cerebro.models.signature import Signature
from cerebro.tune import load_result
from tests.models import features, make_table, search, tiny
from tests.reference import arrays, assert_same_weights, fit_per_partition, needs_tensorflow

pytestmark = needs_tensorflow


def test_it_runs_in_training_validation_and_transform(backend, prepared):
    def build(params):
        cube = lambda rows: rows.map(lambda x, y: (x * x * x, y))  # noqa: E731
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

        return tiny(params, transformation_fn=lambda rows: rows.shuffle(50).map(augment))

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
    from cerebro.keras.backends.tensorflow.row_by_row import check_row_by_row

    wires = Wire(("features",), (4,), "float32"), Wire(("label",), (), "float32")
    with pytest.raises(DataError, match=why):
        check_row_by_row(function, Signature(wires, 0, 1, (), {}, True), [features(make_table())])
