"""Data-parallel trials on real workers."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest

from cerebro.backend import LocalBackend
from cerebro.errors import ConfigError
from cerebro.events import HopFinished, HopLost
from cerebro.keras import DataParallel
from cerebro.tracking import Logger
from cerebro.tune import hp_choice
from tests import faults
from tests.linear import linear, native
from tests.models import make_table, search, stateful, tiny
from tests.parallel import tasks
from tests.reference import (
    arrays,
    assert_same_weights,
    compiled,
    evaluate,
    fit_per_partition,
    partitions,
)


def normalised(params, **overrides):
    """Batch norm and momentum, and nothing random."""
    import keras

    keras.utils.set_random_seed(3)
    layers = [keras.layers.BatchNormalization(), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    return tiny(params, model=model, metrics=["accuracy"], **overrides)


def averaged_by_hand(tables, epochs, chunk):
    """Plain Keras: a model for each table, whose trainable weights meet after each `chunk` rows."""
    models = [compiled(normalised, {}).model for _ in tables]

    def meet(groups, rows):
        for copies in zip(*groups, strict=True):
            mean = np.average([copy.numpy() for copy in copies], 0, rows)
            for copy in copies:
                copy.assign(mean)

    for _ in range(epochs):
        losses = []
        for start in range(0, max(map(len, tables)), chunk):
            parts = [table[start : start + chunk] for table in tables]
            for model, part in zip(models, parts, strict=True):
                if len(part):
                    history = model.fit(*arrays(part), 16, shuffle=False, verbose=0).history
                    losses.append(history["loss"][0] * len(part))
            meet([model.trainable_weights for model in models], [*map(len, parts)])
        rest = [model.non_trainable_weights + model.optimizer.variables[2:] for model in models]
        meet(rest, [*map(len, tables)])
    return models[0], sum(losses) / sum(map(len, tables))


def test_average_equals_plain_keras_beside_a_hopping_trial(backend, store, tmp_path):
    def build(params):
        def note(model, epoch, logs):
            with (tmp_path / f"{params['mode']}").open("a") as file:
                print(epoch, model.get_weights()[-1][0], file=file)

        parallel = params["mode"] and DataParallel(params["mode"], sync_every=2)
        kept = (pc.field("part") == 0) | (pc.field("rank") < 5)  # less than a batch of the second
        return normalised(params, data_parallel=parallel, on_epoch_end=note, row_filter=kept)

    table = make_table(180).assign(part=np.arange(180) // 75 % 2, rank=np.arange(180) % 75)
    splits = {store.train_path: [table[:75], table[75:150]], store.val_path: [table[150:]]}
    for folder, files in splits.items():
        store.make_folder(folder)
        for number, rows in enumerate(files):
            rows.to_parquet(f"{folder}/{number}.parquet")
    result = search(backend, store, build, {"mode": hp_choice(["average", None])}, name="s")
    trial = result.trials[0]

    model, loss = averaged_by_hand([table[:75], table[75:80]], 2, 32)
    for ours, theirs in zip(trial.keras().get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert trial.history["train_loss"][-1] == pytest.approx(loss, rel=1e-5)
    assert trial.score == pytest.approx(evaluate(trial.keras(), store)["loss"], rel=1e-6)
    seen = (tmp_path / "average").read_text().split()
    assert (seen[::2], np.float32(seen[-1])) == (["0", "1"], trial.keras().get_weights()[-1][0])
    assert trial.visits == [[0, 1], [0, 1]]
    hops = [hop for hop in faults.journalled(store, "s", HopFinished) if hop.kind == "train"]
    assert {(hop.trial, len(hop.places)) for hop in hops} == {(0, 2), (1, 1)}
    with pytest.raises(ConfigError, match=r'data-parallel \("average"\), which is not sequential'):
        result.replay(0)
    assert_same_weights(result.replay(1), result.trials[1].keras())


@pytest.mark.slow
@pytest.mark.parametrize("task", [tasks.digits, tasks.curved])
def test_every_mode_ends_within_three_points_of_sequential_training(backend, store, task):
    scores = tasks.accuracies(backend, store, task())
    assert scores[None] > 0.95
    assert min(scores.values()) >= scores[None] - 0.03, scores


def test_a_killed_worker_costs_the_epoch_and_an_error_fails_only_its_trial(prepared, tmp_path):
    def build(params):
        def strike(model, epoch, batch):
            if epoch and params["fault"] == "raise":
                raise ValueError("no more")
            with suppress(FileExistsError):
                if epoch:
                    (tmp_path / "struck").touch(exist_ok=False)
                    faults.kill()

        parallel = DataParallel("average", sync_every=1)
        return linear(params, on_batch_end=strike, data_parallel=parallel)

    space = {"fault": hp_choice(["kill", "raise"])}
    result = search(LocalBackend(2), prepared, build, space, 4, name="s")
    assert [trial.status for trial in result.trials] == ["completed", "failed"]
    assert "no more" in result.trials[1].error
    assert len(faults.journalled(prepared, "s", HopLost)) == 1
    assert len(result.trials[0].history["val_loss"]) == 4


def test_a_resumed_trial_has_its_parameter_servers_optimizer(prepared):
    """With one worker there is one order of exchanges, so runs can be compared exactly."""

    class Interrupt(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            raise KeyboardInterrupt

    def build(params):
        return linear(params, data_parallel=DataParallel("downpour", 3, optimizer="adam"))

    with LocalBackend(1) as backend:
        whole = search(backend, prepared, build, epochs=3)
        with pytest.raises(KeyboardInterrupt):
            search(backend, prepared, build, epochs=3, name="s", loggers=[Interrupt()])
        resumed = search(backend, prepared, build, epochs=3, name="s")
    assert_same_weights(native(resumed.best_trial), native(whole.best_trial))


@pytest.mark.slow
def test_averaging_on_one_worker_equals_plain_keras(prepared):
    def build(params):
        return stateful(params, data_parallel=DataParallel("average", 2))

    alone = search(LocalBackend(1), prepared, build)
    assert_same_weights(alone.keras(), fit_per_partition(stateful, alone.trials[0], prepared))


@pytest.mark.slow
def test_every_copy_gets_what_the_callbacks_did_and_a_custom_step_is_merged(backend, prepared):
    def build(params):
        import keras

        class Counting(keras.Sequential):
            def train_step(self, data):
                return super().train_step(data) | {
                    "labels": keras.ops.mean(keras.ops.cast(data[1], "float32"))
                }

        class Thaw(keras.callbacks.Callback):
            def on_epoch_begin(self, epoch, logs=None):
                self.model.layers[0].trainable = epoch > 0
                self.model.optimizer.learning_rate = 0.1 * (epoch != 1)

            def on_epoch_end(self, epoch, logs=None):
                logs["first"] = float(self.model.get_weights()[0].sum())

        model = Counting(
            [keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(1, "sigmoid")]
        )
        model.layers[0].trainable = False
        model.layers[1].kernel.constraint = keras.constraints.UnitNorm()
        return tiny(
            params,
            model=model,
            optimizer="sgd",
            callbacks=[Thaw()],
            data_parallel=DataParallel("async", 2),
        )

    result = search(backend, prepared, build, epochs=3)
    history = result.get_history()
    assert np.linalg.norm(result.keras().get_weights()[2]) == pytest.approx(1, abs=1e-6)
    assert history["first"][0] == history["first"][1] != history["first"][2]
    train = pd.concat(partitions(prepared.train_path))
    assert history["train_labels"] == pytest.approx([train["label"].mean()] * 3)
