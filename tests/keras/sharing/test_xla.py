"""Where XLA compiles a loop of steps, by default and under `jit_compile="auto"`."""

import keras
import numpy as np
import pytest

from cerebro.backend import LocalBackend
from cerebro.keras import Estimator
from cerebro.keras.xla import xla_pays
from cerebro.tune import hp_choice
from tests.keras.sharing.test_numbers import around, train
from tests.models import search, tiny
from tests.reference import assert_same_weights, fit_per_partition, needs_tensorflow
from tests.tables import layout_of


def test_it_pays_for_many_steps_of_a_small_dense_model(long):
    def pays(layer, batch_size=4):
        model = keras.Sequential([keras.Input((4, 1)), layer])
        return xla_pays(model, layout_of(long), batch_size)

    assert pays(keras.layers.Dense(8))
    assert not pays(keras.layers.Dense(8), batch_size=16)
    assert not pays(keras.layers.Dense(300_000))
    assert not pays(keras.layers.Conv1D(8, 2))


@needs_tensorflow
@pytest.mark.slow
def test_trials_that_share_a_compiled_loop_train_as_fit_does_and_replay_exactly(long):
    def build(params, **options):
        return tiny(params, batch_size=4, metrics=[keras.metrics.AUC()], **options)

    def note(model, epoch, logs):
        from cerebro.keras.backends.tensorflow import graphs

        logs["compiled"] = sum(len(each._over_stacks) for *_, (each, _) in graphs._shared.entries)

    space = {"lr": hp_choice([0.1, 0.01])}
    fresh = LocalBackend(2)  # a warm worker has other searches' loops too
    result = search(fresh, long, lambda p: build(p, jit_compile="auto", on_epoch_end=note), space)

    for trial in result.trials:
        plain = fit_per_partition(build, trial, long)
        np.testing.assert_allclose(
            trial.keras().get_weights()[0], plain.get_weights()[0], atol=1e-4
        )
        assert trial.history["compiled"][-1] == 1
    assert_same_weights(result.replay(1), result.trials[1].keras())


@needs_tensorflow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dropout_that_xla_compiles_draws_the_masks_of_tensorflow(dtype):
    from cerebro.keras.backends.tensorflow.dropout import drawing_alike

    def drop():
        return keras.random.dropout(keras.ops.ones((33, 2, 7), dtype), 0.3, (None, 1, 7), seed=5)

    with drawing_alike():
        ours = drop()
    np.testing.assert_array_equal(ours, drop())


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("place", ["Estimator", "compile"])
def test_a_jit_compile_of_false_is_respected_wherever_it_is_given(long, place):
    def build(_):
        model = around().model
        model.compile("sgd", "mse", **{"jit_compile": False} if place == "compile" else {})
        return Estimator(model=model, batch_size=4, jit_compile={"Estimator": False}.get(place))

    model = train(long, build, 0)
    assert (model.steps.train._graphs._over_stacks, model.steps.obstacle) == ({}, None)


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(("epochs", "is_compiled"), [(24, False), (25, True)])
def test_only_a_shape_with_enough_steps_in_the_search_is_compiled(long, epochs, is_compiled):
    model = train(long, lambda _: around(), 0, epochs_per_shape=epochs)
    assert (model.steps.train._jit_loop, model.steps.obstacle) == (is_compiled, None)


def check_finite(x):
    import tensorflow as tf

    return tf.debugging.check_numerics(x, "not finite")


def shift_by_a_sign(x):
    """Its shapes depend on the rows, in a way that XLA cannot bound."""
    import tensorflow as tf

    return x + tf.reduce_sum(tf.tile([0.5], [tf.cast(x[0, 0] > 0, "int32") + 1]))


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_layer", "reason"),
    [
        (lambda: keras.layers.RepeatVector(1), "its RepeatVector layer"),
        (lambda: keras.layers.GaussianNoise(0.1), "the StatelessRandomGetKeyCounter operation"),
        (lambda: keras.layers.Lambda(check_finite), "the CheckNumerics operation"),
        (lambda: keras.layers.Lambda(shift_by_a_sign), "XLA cannot compile its step"),
    ],
)
def test_what_xla_does_not_suit_trains_without_it_and_says_why(long, make_layer, reason):
    def build(_):
        return around(make_layer(), keras.layers.Flatten())

    fused, alone = (train(long, build, 0, fuse) for fuse in (True, False))
    assert reason in fused.steps.obstacle
    assert_same_weights(fused.native, alone.native)
