"""Tests that need KERAS_BACKEND=jax from the start. test_jax.py runs them in a subprocess."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version

import jax
import keras
import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest

from cerebro.backend import SparkBackend
from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.errors import ConfigError, DataError
from cerebro.events import Hop, Settings
from cerebro.keras import Estimator, backends, variables
from cerebro.keras.backends.jax.scans import Scans
from cerebro.space.tree import Space
from cerebro.training import hops
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.spec import SearchSpec
from cerebro.tune import PBTSearch, hp_choice, hp_uniform, load_result
from cerebro.tune.trained import get_artifact
from cerebro.usercode.code import UserCode
from tests.models import features, make_table, search, stateful, tiny
from tests.reference import assert_same_weights, assert_sequential, compiled, fit_per_partition
from tests.tables import arrays, layout_of, partitions, put_both

TRAIN = Hop("", 0, "train", 0, 0, {}, first=True)


@pytest.fixture(autouse=True)
def no_tensorflow():
    yield
    assert "tensorflow" not in sys.modules


def plain_keras():
    """Left alone, Keras would import TensorFlow just to seed it."""
    return backends.current().contained()


def built(builder, store):
    code, layout = UserCode(builder, Space({})).copy, layout_of(store)
    spec = SearchSpec(code, Settings(shuffle=False, fuse=False), layout, 1)
    with plain_keras():
        return BuiltTrial(
            spec, DataLoader(store, layout, ReadOptions()), Hop("", 0, "begin", 0, 0, {})
        )


def train(trial, hop=TRAIN):
    with plain_keras():
        hops.visit(trial, hop)


def note_the_worker(model, epoch, logs):
    logs.update(
        tensorflow="tensorflow" in sys.modules,
        on_jax=keras.backend.backend() == "jax",
        preallocates=os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] != "false",
    )


def assert_on_jax_alone(result):
    for trial in result.trials:
        assert all(trial.history["on_jax"])
        assert not any(trial.history["tensorflow"] + trial.history["preallocates"])


def test_hopping_equals_fit_and_no_process_imports_tensorflow(backend, prepared, monkeypatch):
    def build(params):
        return stateful(params, on_epoch_end=note_the_worker)

    monkeypatch.delenv("KERAS_BACKEND")  # so the workers can only have it from the driver
    result = search(backend, prepared, build, {"lr": hp_choice([0.1, 0.01])}, fuse=False)
    assert_on_jax_alone(result)
    assert len(result.transform(make_table(5))["label__class"]) == 5
    with plain_keras():
        assert_sequential(result, build, prepared)


class WrittenForTensorFlow(keras.Sequential):
    def train_step(self, data):
        return {}


class Noise(keras.layers.Layer):
    def call(self, x, training=False):
        return x + keras.random.normal(x.shape) if training else x


def around(*layers, kind=keras.Sequential, **options):
    return tiny({}, model=kind([keras.Input((4,)), *layers, keras.layers.Dense(1)]), **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda p: tiny(p, transformation_fn=lambda rows: rows),
            "transformation_fn maps a tf.data.Dataset, so it needs TensorFlow, and Keras's "
            "backend is jax. Set KERAS_BACKEND=tensorflow",
        ),
        (
            lambda p: tiny(p, callbacks=[keras.callbacks.TensorBoard()]),
            "TensorBoard needs TensorFlow, .* curves to runs/logs/",
        ),
        (
            lambda p: around(kind=WrittenForTensorFlow),
            r"WrittenForTensorFlow.train_step takes \(data\), but on JAX .* \(state, data\)",
        ),
        (lambda p: tiny(p, loss=None), "has no loss"),
        (lambda p: around(keras.layers.Dense(1, dtype="float64")), "float64, but JAX would"),
    ],
)
def test_what_jax_cannot_do_is_refused_before_training(prepared, build, message):
    with pytest.raises(ConfigError, match=message):
        built(build, prepared)


def test_a_draw_with_no_seed_fails_before_training_and_keras_gives_the_fix(prepared):
    with pytest.raises(ValueError, match="SeedGenerator"):
        built(lambda p: around(Noise()), prepared)


class Open(keras.Model):
    def call(self, x):
        return keras.ops.cast(x, "float32")


def test_a_string_input_is_refused(store):
    put_both(store, {"features": ["a", "b"], "label": [0, 1]})
    with pytest.raises(ConfigError, match='string input, as for "features", needs TensorFlow'):
        built(lambda p: tiny(p, model=Open()), store)


def test_integers_that_would_wrap_around_are_refused(store):
    put_both(store, {"features": [2**40, 1], "label": [0, 1]})
    with pytest.raises(DataError, match=r'"features" run from .* 1099511627776, .* in int32'):
        train(built(lambda p: tiny(p, model=Open()), store))


def test_a_model_that_turns_xla_off_is_told_that_it_stays_on(prepared):
    def build(params):
        model = tiny(params).model
        model.compile("sgd", "mse", jit_compile=False)
        return Estimator(model=model)

    with pytest.warns(UserWarning, match="compiles every step with XLA all the same"):
        built(build, prepared)


def test_windows_of_any_length_need_only_a_few_scans():
    scans = Scans({}, [])
    for batches in range(600, 0, -1):
        total = 0
        for count in scans.counts(batches, 16):
            scans.compiled[count, 16], total = None, total + count
        assert total == batches
    assert sorted(count for count, _ in scans.compiled) == [1, 8, 64, 512, 598, 599, 600]


def test_arrays_that_were_read_or_assigned_are_the_callers_own(prepared):
    weights = built(tiny, prepared).model._weights
    given = [np.ones_like(value) for value in variables.read(weights)]
    variables.assign(weights, given)
    for array in given + variables.read(weights):
        array += 1
    assert all((value == 1).all() for value in variables.read(weights))


class TwoOptimizers(keras.Model):
    """Reports a loss that no metric tracks, and keeps an optimizer that Keras does not pass it."""

    def __init__(self, built=True):
        super().__init__()
        self.last = keras.layers.Dense(1)
        self(np.zeros((1, 4), "float32"))
        self.other = keras.optimizers.Adam(0.05)
        if built:
            self.other.build(self.last.weights)

    def call(self, x):
        return self.last(x)[:, 0]

    def error(self, weights, data):
        return keras.ops.mean((self.stateless_call(weights, [], data[0])[0] - data[1]) ** 2)

    def train_step(self, state, data):
        loss, gradients = jax.value_and_grad(self.error)(state[0], data)
        self.other.apply(gradients, self.last.weights)
        return {"loss": loss}, state

    def test_step(self, state, data):
        return {"loss": self.error(state[0], data)}, state


def test_a_custom_step_with_its_own_optimizer_and_logs(backend, prepared):
    def build(params):
        keras.utils.set_random_seed(3)
        return Estimator(model=TwoOptimizers(), optimizer="sgd", batch_size=16)

    result = search(backend, prepared, build)
    with plain_keras():
        model, tables = build({}).model, partitions(prepared.train_path)
    for x, y in (arrays(tables[n]) for epoch in result.best_trial.visits for n in epoch):
        for rows in (slice(start, start + 16) for start in range(0, len(x), 16)):
            model.train_step([[w.value for w in model.last.weights]], (x[rows], y[rows]))
    np.testing.assert_allclose(result.keras().get_weights()[0], model.get_weights()[0], atol=1e-5)
    x, y = arrays(pd.concat(partitions(prepared.val_path)))
    errors = np.asarray(result.keras()(x)) - y
    assert result.best_trial.score == pytest.approx(np.mean(errors**2), 1e-5)
    with pytest.raises(ConfigError, match=r"train_step makes the variables .*momentum"):
        built(lambda p: Estimator(model=TwoOptimizers(False), optimizer="sgd"), prepared)


def test_alike_trials_compile_once_unless_a_hook_has_changed_one(prepared):
    def build(params):
        return around(keras.layers.Dropout(0.25), loss="mae")

    def programs(trial):
        return list(trial.model.steps.train._scans.compiled)

    first, second, changed = (built(build, prepared) for _ in range(3))
    with plain_keras(), changed.model.editing():
        changed.model.native.layers[0].rate = 0.5
    train(changed)
    assert not programs(first)
    train(first)
    assert programs(second) == [(4, 16), (1, 11)]
    train(second)
    assert_same_weights(first.model.native, second.model.native)


@pytest.mark.parametrize("row_filter", [None, pc.field("label") == 1])
def test_a_batch_hooks_edit_waits_for_the_next_hop_even_if_the_last_batch_is_short(
    prepared, row_filter
):
    class Freeze(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.layers[0].trainable = False

    def build(*callbacks):
        return lambda p: around(keras.layers.Dense(2), callbacks=callbacks, row_filter=row_filter)

    trials = built(build(Freeze()), prepared), built(build(), prepared)
    hooked, plain = (trial.model.native for trial in trials)
    plain.set_weights(hooked.get_weights())
    for trial in trials:
        train(trial)
    assert_same_weights(hooked, plain)
    train(trials[0], replace(TRAIN, partition=1, first=False))
    assert_same_weights(hooked.layers[0], plain.layers[0])


def test_a_variable_in_the_losss_closure_is_no_constant(backend, prepared):
    def build(params):
        weight = keras.Variable(1.0, trainable=False)
        return tiny(
            params,
            loss=lambda y, p: weight * (y - p) ** 2,
            on_epoch_end=lambda model, epoch, logs: weight.assign(weight * 2),
        )

    trial = search(backend, prepared, build).best_trial
    with plain_keras():
        estimator, tables = compiled(build, {}), partitions(prepared.train_path)
        for visits in trial.visits:
            estimator.model.make_train_function(force=True)  # or Keras keeps the first value
            for x, y in (arrays(tables[partition]) for partition in visits):
                estimator.model.fit(x, y, batch_size=16, shuffle=False, verbose=0)
            estimator.on_epoch_end(estimator.model, 0, {})
    assert_same_weights(trial.keras(), estimator.model)


def test_freezing_keeps_the_optimizers_state_for_the_rest(prepared):
    def freeze(model, epoch, logs):
        model.layers[0].trainable = False

    trial = built(
        lambda p: around(keras.layers.Dense(2), loss="mse", on_epoch_end=freeze), prepared
    )
    train(trial)
    before = trial.capture()[1]
    with plain_keras():
        trial.model.begin_training()
        trial.model.end_epoch(0, {}, diverged=False)
    iterations, rate, _, _, *last_momenta = before["optimizers"]
    np.testing.assert_equal(trial.capture()[1]["optimizers"], [iterations, rate, *last_momenta])
    train(trial)
    same = list(map(np.array_equal, trial.model.weights(), before["weights"]))
    assert same == [True, True, False, False]


def test_a_regularizer_counts_as_a_loss(prepared):
    def build(params):
        layer = keras.layers.Dense(
            1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5)
        )
        model = keras.Sequential([keras.Input((4,)), layer])
        return Estimator(model=model, optimizer=keras.optimizers.SGD(0.1), batch_size=75)

    trial = built(build, prepared)
    train(trial)  # one step, in which each weight's gradient is the weight itself
    assert trial.model.progress.logs["loss"] == pytest.approx(0.5 * 4)
    np.testing.assert_allclose(trial.model.weights()[0], 0.9, rtol=1e-6)

    trial = built(lambda p: around(keras.layers.ActivityRegularization(0.1), loss=None), prepared)
    train(trial)
    assert trial.model.progress.logs["loss"] > 0


class Scaled(keras.Model):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.last = scale, keras.layers.Dense(1, "sigmoid")

    def call(self, x):
        return self.last(x * self.scale)


def test_a_model_that_needs_its_builder_is_loaded_and_predicts_any_number_of_rows(
    backend, prepared
):
    def build(params):
        keras.utils.set_random_seed(3)
        return Estimator(model=Scaled(2.0), optimizer="adam", loss="mse", batch_size=3)

    trial = search(backend, prepared, build, name="s").best_trial
    result, table = load_result(prepared, "s", build), make_table(48 + 5)
    with plain_keras():
        model = fit_per_partition(build, trial, prepared)
    assert_same_weights(result.keras(), model)
    predicted = result.transform(table)["label__output"]
    np.testing.assert_allclose(predicted, model(features(table))[:, 0], rtol=1e-5)


def test_a_child_inherits_and_replays(backend, prepared):
    space = {"lr": hp_uniform(0.01, 0.5)}
    options = {"visit_order": "fixed", "verbose": 0}
    result = PBTSearch(backend, prepared, tiny, space, 3, 3, **options).fit_on_prepared_data()
    child = [t for t in result.trials if t.parent is not None and t.status == "completed"][-1]
    assert_same_weights(result.replay(child.id), child.keras())


def test_an_mlflow_model_asks_for_jax_and_is_served_on_it(backend, prepared, tmp_path):
    from cerebro.tracking import mlflow_model

    result, table = search(backend, prepared, tiny), make_table(5)[["features"]]
    mlflow_model.save(get_artifact(result.get_best_model()), str(tmp_path / "model"))
    needed = (tmp_path / "model/requirements.txt").read_text()
    assert f"jax=={version('jax')}" in needed
    assert "tensorflow" not in needed
    table.to_parquet(tmp_path / "rows.parquet")
    script = """
import mlflow, pandas, sys
rows = pandas.read_parquet("rows.parquet")
mlflow.pyfunc.load_model("model").predict(rows).to_parquet("predicted.parquet")
assert "tensorflow" not in sys.modules
"""
    unset = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=unset, check=True)
    predicted = pd.read_parquet(tmp_path / "predicted.parquet")["label__output"]
    np.testing.assert_allclose(predicted, result.transform(table)["label__output"], rtol=1e-5)


def test_spark_executors_take_the_drivers_backend_over_their_own(prepared, request, monkeypatch):
    class OnlyOnJax(keras.layers.Layer):
        def call(self, x):
            assert "tensorflow" not in sys.modules
            return jax.numpy.tanh(x)

    def build(params):
        return around(OnlyOnJax(), loss="mse", on_epoch_end=note_the_worker)

    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    spark, table = request.getfixturevalue("spark"), make_table(9)
    result = search(SparkBackend(spark, 1), prepared, build, epochs=1)
    assert_on_jax_alone(result)
    frame = spark.createDataFrame([(row.tolist(),) for row in table["features"]], ["features"])
    predicted = [row["label__output"] for row in result.transform(frame.coalesce(1)).collect()]
    np.testing.assert_allclose(predicted, result.transform(table)["label__output"], rtol=1e-5)
