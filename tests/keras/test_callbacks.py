import json
import threading

import keras
import numpy as np
import pandas as pd
import pytest

from cerebro.errors import ConfigError, SearchFailed
from cerebro.tune import hp_choice
from tests.models import search, stateful, tiny
from tests.reference import assert_same_weights, evaluate, fit_once, needs_tensorflow

pytestmark = pytest.mark.slow


class Diary(keras.callbacks.Callback):
    """Keeps its notes in memory to the end, so they are whole only if its state travels."""

    def __init__(self, path):
        super().__init__()
        self.path, self.notes = path, []

    def on_train_begin(self, logs=None):
        self.notes.append(["begin", self.params["epochs"], self.params["steps"]])

    def on_epoch_begin(self, epoch, logs=None):
        self.notes.append(["epoch", epoch])

    def on_train_batch_end(self, batch, logs=None):
        self.notes.append(["batch", batch, round(logs["loss"], 5)])

    def on_test_end(self, logs=None):
        self.notes.append(["tested", sorted(logs)])

    def on_epoch_end(self, epoch, logs=None):
        self.notes.append([epoch, sorted(logs), len(self.model.history.epoch)])

    def on_train_end(self, logs=None):
        with self.path.open("a") as file:
            file.write(json.dumps([*self.notes, ["end", sorted(logs)]]) + "\n")


def test_each_trials_callbacks_see_what_they_would_under_one_fit(backend, prepared, tmp_path):
    def build(params):
        return stateful(params, callbacks=[Diary(tmp_path / f"{params['lr']}")])

    space = {"lr": hp_choice([0.1, 0.01])}
    for trial in search(backend, prepared, build, space, 3, fuse=False).trials:
        model, _ = fit_once(build, trial, prepared, 3)
        hopped, plain = (tmp_path / f"{trial.params['lr']}").read_text().splitlines()
        assert json.loads(hopped) == json.loads(plain)
        assert_same_weights(trial.keras(), model)


def test_kerass_own_callbacks_act_as_in_plain_keras(backend, prepared, tmp_path):
    def build(params):
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, lr: lr * 1.5),
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.9),
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        ]
        return stateful({"lr": 0.1}, callbacks=callbacks)

    result = search(backend, prepared, build, epochs=30)
    trial, log = result.best_trial, pd.read_csv(tmp_path / "log.csv")
    assert_same_weights(trial.keras(), keras.saving.load_model(tmp_path / "best.keras"))
    model, history = fit_once(build, trial, prepared, 30)
    assert trial.status == "completed"
    assert len(trial.visits) == len(history["loss"]) < 30
    assert trial.history["learning_rate"] == history["learning_rate"]
    assert_same_weights(trial.keras(), model)
    assert_same_weights(result.replay(0), model)
    assert trial.score == pytest.approx(min(trial.history["val_loss"]), rel=1e-6)
    pd.testing.assert_frame_equal(log, pd.read_csv(tmp_path / "log.csv"), rtol=1e-5)


@pytest.mark.parametrize("ema", [False, True])
def test_a_frozen_layer_rests_and_moves_again_when_thawed(backend, prepared, tmp_path, ema):
    def build(params):
        def hook(model, epoch, logs):
            np.save(tmp_path / f"{params['freeze']}-{epoch}", model.get_weights()[0])
            if params["freeze"]:
                model.get_layer("base").trainable = epoch not in (0, 1)

        optimizer = keras.optimizers.Adam(0.01, use_ema=ema, ema_overwrite_frequency=3)
        return stateful(params, on_epoch_end=hook, optimizer=optimizer)

    search(backend, prepared, build, {"freeze": hp_choice([True, False])}, epochs=4)
    for freeze, expected in ((True, [False, False, True]), (False, [True, True, True])):
        kernels = [np.load(tmp_path / f"{freeze}-{epoch}.npy") for epoch in range(4)]
        assert [bool(step.any()) for step in np.diff(kernels, axis=0)] == expected
        assert np.abs(np.diff(kernels, axis=0)).max() < 0.3


@needs_tensorflow  # on JAX, plain Keras cannot freeze without a new optimizer
def test_freezing_keeps_the_optimizers_state_for_the_rest(backend, prepared):
    def freeze(model, epoch, logs):
        model.get_layer("base").trainable = False

    trial = search(backend, prepared, lambda p: stateful(p, on_epoch_end=freeze)).best_trial
    model = plain_in_stages(stateful, trial, prepared, lambda model: freeze(model, 0, {}))
    assert_same_weights(trial.keras(), model)
    assert not trial.keras().get_layer("base").trainable


def plain_in_stages(builder, trial, store, between):
    """Plain Keras, which makes the change after the first epoch and is told to trace again."""
    from tests.reference import arrays, compiled, partitions

    model, tables = compiled(builder, trial.params).model, partitions(store.train_path)
    for epoch, visits in enumerate(trial.visits):
        for partition in visits:
            model.fit(*arrays(tables[partition]), batch_size=16, shuffle=False, verbose=0)
        if epoch == 0:
            between(model)
            model.make_train_function(force=True)
    return model


def recompile(model):
    model.get_layer("base").trainable = True
    model.compile(keras.optimizers.RMSprop(0.003), "mse", metrics=[keras.metrics.AUC(name="auc")])


def assign(model):
    model.set_weights([weight / 2 for weight in model.get_weights()])
    model.optimizer.learning_rate = 0.5
    model.optimizer.beta_1 = 0.5
    model.layers[2].rate = 0.1


def swap_optimizer(model):
    model.optimizer = keras.optimizers.SGD(0.1, momentum=0.9)


@pytest.mark.parametrize("change", [recompile, assign, swap_optimizer])
def test_a_change_to_the_model_holds_on_every_worker(backend, prepared, change):
    def build(params, **options):
        estimator = stateful(params, **options)
        estimator.model.get_layer("base").trainable = False
        return estimator

    def hook(model, epoch, logs):
        if epoch == 0:
            change(model)

    trial = search(backend, prepared, lambda p: build(p, on_epoch_end=hook), epochs=3).best_trial
    assert_same_weights(trial.keras(), plain_in_stages(build, trial, prepared, change))
    assert {len(values) for values in trial.history.values()} == {3}


@needs_tensorflow  # on JAX, plain Keras compiles the variable in as a constant
def test_state_in_closures_and_in_the_losss_variables_travels(backend, prepared):
    def build(params):
        weight, calls = keras.Variable(1.0, trainable=False), 0

        def count(epoch, logs):
            nonlocal calls
            calls += 1
            weight.assign(weight * 2)

        def stop(epoch, logs):
            estimator.model.stop_training = calls == 3

        estimator = tiny(
            params,
            loss=lambda y, p: weight * (y - p) ** 2,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=count, on_epoch_end=stop)],
        )
        return estimator

    trial = search(backend, prepared, build, epochs=9).best_trial
    assert (trial.status, len(trial.visits)) == ("completed", 3)
    assert_same_weights(trial.keras(), fit_once(build, trial, prepared, 9)[0])


def test_weights_changed_after_validation_are_scored_again(backend, prepared):
    def spoil(model, epoch, logs):
        model.set_weights([-weight for weight in model.get_weights()])

    trial = search(backend, prepared, lambda p: tiny({"lr": 1.0}, on_epoch_end=spoil), epochs=1)
    trial = trial.best_trial
    assert trial.score == pytest.approx(evaluate(trial.keras(), prepared)["loss"], rel=1e-5)
    assert trial.score > 2 * trial.history["val_loss"][-1]


def test_terminate_on_nan_ends_the_epoch_and_fails_the_trial(backend, prepared, capsys):
    def build(params):
        loss = lambda y, p: keras.ops.sqrt(p - 2)  # noqa: E731
        return tiny(params, loss=loss, callbacks=[keras.callbacks.TerminateOnNaN()])

    with pytest.raises(SearchFailed, match="not finite after epoch 0: train_loss is nan"):
        search(backend, prepared, build)
    assert capsys.readouterr().out.count("Batch 0: Invalid loss") == 1


def test_state_that_cannot_travel_is_refused_by_name(backend, prepared):
    def keep_lock(self, logs=None):
        self.guard = threading.Lock()

    def build(params):
        guarded = type("Guarded", (keras.callbacks.Callback,), {"on_train_begin": keep_lock})
        return tiny(params, callbacks=[guarded()])

    with pytest.raises(ConfigError, match=r"callbacks\.0\.guard cannot travel"):
        search(backend, prepared, build)


SEEN, COUNT = [], 0


def counting(model, epoch, logs):
    global COUNT
    COUNT += 1
    SEEN.append(epoch)
    logs.update(count=COUNT, seen=len(SEEN))
    base = model.get_layer("base")
    if epoch == 0:
        base.activation, base.bias.regularizer = keras.activations.tanh, keras.regularizers.L1(0.1)
    if epoch == 1:
        base.bias.regularizer.l1 = 1.0


def test_a_hooks_globals_and_its_changes_to_a_layers_parts_travel(backend, prepared):
    result = search(
        backend, prepared, lambda params: stateful(params, on_epoch_end=counting), epochs=4
    )
    assert result.get_history()["count"] == result.get_history()["seen"] == [1, 2, 3, 4]
    assert_same_weights(result.replay(0), result.keras())


ANNEALED = {"penalty": 0.0, "scale": 1.0}


class Penalized(keras.losses.Loss):
    def call(self, labels, outputs):
        return keras.losses.binary_crossentropy(labels, outputs) + ANNEALED["penalty"]


class Scaling(keras.layers.Layer):
    def call(self, x):
        return x * ANNEALED["scale"]


def test_a_step_sees_a_hooks_change_to_a_global_that_a_method_names(backend, prepared):
    def build(params):
        def anneal(model, epoch, logs):
            ANNEALED.update(penalty=100.0, scale=0.5)

        model = keras.Sequential([tiny(params).model, Scaling()])
        return tiny(params, model=model, loss=Penalized(), on_epoch_end=anneal)

    result = search(backend, prepared, build)
    assert [loss // 100 for loss in result.get_history()["train_loss"]] == [0, 1]
    with pytest.raises(ConfigError, match=r"may have changed a global.*replay"):
        result.keras()


@needs_tensorflow
def test_a_variable_that_keras_does_not_track_is_stored_with_the_model(backend, prepared):
    class Tempered(keras.layers.Layer):
        def __init__(self):
            import tensorflow as tf

            super().__init__(name="tempered")
            self.scale = tf.Variable(1.0, trainable=False)

        def call(self, x):
            return x * self.scale

    def build(params):
        def anneal(model, epoch, logs):
            model.get_layer("tempered").scale.assign(0.5)

        model = keras.Sequential([tiny(params).model, Tempered()])
        return tiny(params, model=model, on_epoch_end=anneal)

    assert search(backend, prepared, build).keras().get_layer("tempered").scale.numpy() == 0.5
