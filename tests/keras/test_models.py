"""Each style of Keras model trains across hops as it does under `fit`."""

import keras
import numpy as np
import pandas as pd
import pytest

from cerebro.errors import ConfigError
from cerebro.keras import Estimator
from cerebro.tune import hp_choice, load_result
from tests.models import features, make_table, search, stateful, tiny
from tests.reference import (
    arrays,
    assert_same_weights,
    assert_sequential,
    evaluate,
    fit_per_partition,
    needs_tensorflow,
    partitions,
)


class Scaled(keras.Model):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.hidden, self.last = keras.layers.Dense(4, "tanh"), keras.layers.Dense(1, "sigmoid")

    def call(self, x, training=False):
        noise = keras.random.normal(keras.ops.shape(x)) / 10 if training else 0
        return self.last(self.hidden(x * self.scale + noise))


class TwoOptimizers(keras.Model):
    """Reports a loss that no metric tracks, and steps each layer with its own optimizer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = keras.layers.Dense(3), keras.layers.Dense(1)
        self.other = keras.optimizers.Adam(0.05)

    def call(self, x):
        return self.last(self.first(x))[:, 0]

    def train_step(self, data):
        import tensorflow as tf

        with tf.GradientTape(persistent=True) as tape:
            logs = self.test_step(data)
        for optimizer, layer in ((self.optimizer, self.first), (self.other, self.last)):
            weights = layer.trainable_weights
            optimizer.apply(tape.gradient(logs["loss"], weights), weights)
        return logs

    def test_step(self, data):
        return {"loss": keras.ops.mean((self(data[0]) - keras.ops.cast(data[1], "float32")) ** 2)}


@needs_tensorflow
@pytest.mark.slow
def test_a_subclassed_model_with_unseeded_noise(backend, prepared):
    def build(params):
        keras.utils.set_random_seed(3)
        return Estimator(model=Scaled(params["scale"]), optimizer="adam", loss="mse")

    result = search(backend, prepared, build, {"scale": hp_choice([1.0, 2.0])}, name="s")
    assert_sequential(result, build, prepared)
    with pytest.raises(ConfigError, match=r'needs its builder.*load_result\(store, "s", estimator'):
        load_result(prepared, "s").keras()
    assert_same_weights(load_result(prepared, "s", build).keras(), result.keras())
    with pytest.raises(ConfigError, match="does not make the model that trial"):
        load_result(prepared, "s", lambda params: build({"scale": 9.0})).keras()


@needs_tensorflow
@pytest.mark.slow
def test_a_custom_train_step_with_its_own_optimizer_and_logs(backend, prepared):
    def build(params):
        keras.utils.set_random_seed(3)
        return Estimator(model=TwoOptimizers(), optimizer=keras.optimizers.RMSprop(0.01))

    result = search(backend, prepared, build)
    assert_sequential(result, build, prepared)
    x, y = arrays(pd.concat(partitions(prepared.val_path)))
    assert result.best_trial.score == pytest.approx(np.mean((result.keras()(x) - y) ** 2), 1e-5)


@pytest.mark.slow
def test_losses_that_close_over_different_values_train_differently(backend, prepared):
    def build(params):
        def loss(y, p):
            return -params["weight"] * y * keras.ops.log(p) - (1 - y) * keras.ops.log(1 - p)

        def hits(y, p):
            return keras.ops.cast(keras.ops.abs(y - p) < 0.5, "float32")

        return tiny({}, loss=loss, metrics=["hits"], custom_objects={"hits": hits})

    space = {"weight": hp_choice([1.0, 9.0])}
    result = search(backend, prepared, build, space, evaluation_metric="hits", mode="max")
    low, high = (
        trial.keras().predict(features(make_table()), verbose=0) for trial in result.trials
    )
    assert high.mean() > low.mean() + 0.1
    assert_sequential(result, lambda params: replaced(build(params), metrics=None), prepared)


def replaced(estimator, **changes):
    vars(estimator).update(changes)
    return estimator


def test_columns_reach_dict_inputs_and_outputs_by_name_not_by_sorted_position(backend, store):
    def build(params):
        keras.utils.set_random_seed(3)
        inputs = {"z": keras.Input((2,)), "a": keras.Input((1,), dtype="int32")}
        embedded = keras.layers.Flatten()(keras.layers.Embedding(3, 2)(inputs["a"]))
        both = keras.layers.Concatenate()([inputs["z"], embedded])
        outputs = {
            "size": keras.layers.Dense(1, name="size")(both),
            "kind": keras.layers.Dense(3, "softmax", name="kind")(both),
        }
        return Estimator(
            model=keras.Model(inputs, outputs),
            optimizer="adam",
            loss={"size": "mse", "kind": "sparse_categorical_crossentropy"},
            loss_weights={"size": 0.5, "kind": 2.0},
            metrics={"kind": ["accuracy"]},
        )

    def to_arrays(table):
        x = {"z": table[["q", "p"]].to_numpy(), "a": table[["group"]].to_numpy()}
        return x, {"size": table["size"].to_numpy(), "kind": table["kind"].to_numpy()}

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(150, 3)), columns=["p", "q", "size"])
    table = table.assign(group=rng.integers(0, 3, 150), kind=rng.integers(0, 3, 150).astype("int8"))
    backend.prepare_data(store, table, 0.5)
    columns = {"feature_columns": {"a": ["group"], "z": ["q", "p"]}}
    columns |= {"label_columns": ["size", "kind"], "evaluation_metric": "kind_accuracy"}
    result = search(backend, store, build, **columns)

    model = fit_per_partition(build, result.best_trial, store, to_arrays)
    assert_same_weights(result.keras(), model)
    val = pd.concat(partitions(store.val_path))
    logs = model.evaluate(*to_arrays(val), batch_size=len(val), return_dict=True, verbose=0)
    history = result.get_history()
    assert {key: history[f"val_{key}"][-1] for key in logs} == pytest.approx(logs, rel=1e-5)
    predicted, expected = result.transform(val), model.predict(to_arrays(val)[0], verbose=0)
    np.testing.assert_allclose(predicted["size__output"], expected["size"][:, 0], atol=1e-6)
    assert predicted["kind__class"].tolist() == expected["kind"].argmax(axis=1).tolist()
    assert (predicted["kind__class"].dtype, "size__class" in predicted) == ("int8", False)


@pytest.mark.slow
def test_a_compiled_model_needs_no_optimizer_and_ema_ends_as_in_keras(backend, prepared):
    from tests.reference import fit_once

    def build(params):
        model = stateful(params).model
        model.compile(keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.8), "mse")
        return Estimator(model=model, batch_size=16)

    trial = search(backend, prepared, build, epochs=3).best_trial
    model, history = fit_once(build, trial, prepared, 3)
    assert_same_weights(trial.keras(), model)
    assert trial.history["train_loss"] == pytest.approx(history["loss"], rel=1e-6)
    assert trial.history["val_loss"] == pytest.approx(history["val_loss"], rel=1e-5)
    assert trial.score == pytest.approx(evaluate(model, prepared)["loss"], rel=1e-5)
    assert trial.score != pytest.approx(trial.history["val_loss"][-1], rel=1e-3)


@pytest.mark.slow
def test_xla_trains_the_same_model_but_for_rounding(backend, prepared):
    trial = search(backend, prepared, lambda params: tiny(params, jit_compile=True)).best_trial
    plain = fit_per_partition(tiny, trial, prepared)
    np.testing.assert_allclose(trial.keras().get_weights()[0], plain.get_weights()[0], rtol=1e-4)


@pytest.mark.slow
def test_the_scripts_precision_policy_and_registered_layers_reach_the_workers(backend, prepared):
    @keras.saving.register_keras_serializable("tests")
    class Halve(keras.layers.Layer):
        def call(self, x):
            return x / 2

    def build(params):
        layers = [keras.Input((4,)), Halve(), keras.layers.Dense(1, dtype="float32")]
        return tiny(params, model=keras.Sequential(layers), loss="mse")

    keras.config.set_dtype_policy("mixed_float16")
    try:
        search(backend, prepared, build, name="s")
        keras.config.set_dtype_policy("float32")
        layer = load_result(prepared, "s").keras().layers[0]
    finally:
        keras.config.set_dtype_policy("float32")
        del keras.saving.get_custom_objects()["tests>Halve"]
    assert (type(layer), layer.compute_dtype) == (Halve, "float16")
