"""Hops run by hand in this process, where a test needs to choose them or to look inside."""

import gc
import weakref
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest

from cerebro.backend import LocalBackend
from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.data.summary import Summary
from cerebro.errors import ConfigError, DataError
from cerebro.events import Hop, Settings
from cerebro.keras import Estimator
from cerebro.keras.binding import bind
from cerebro.keras.building import custom_scope
from cerebro.keras.stored.loading import LoadedKeras
from cerebro.keras.trial_model import KerasTrialModel
from cerebro.layout import Piece
from cerebro.models import arrays as stored_arrays
from cerebro.models.artifact import Member, Rebuild
from cerebro.models.card import ModelCard
from cerebro.models.check_rows import CheckRows
from cerebro.space.tree import Space
from cerebro.storage.search_folder import SearchFolder
from cerebro.training import trainer
from cerebro.training.builds.inheritance import Succession
from cerebro.training.runners.base import GroupMember
from cerebro.training.spec import SearchSpec
from cerebro.training.visit import derive_hop_seed
from cerebro.tune import hp_uniform
from cerebro.usercode.code import UserCode
from tests.models import make_table, tiny
from tests.reference import arrays, compiled, needs_tensorflow, partitions
from tests.tables import layout_of


class Files(dict):
    write = dict.__setitem__

    def read(self, checkpoint, file):
        return self[file]


class Alone(trainer.Trainer):
    def hop(self, hop, files):
        member = GroupMember(hop, files)
        self.run([member])
        if member.error:
            raise member.error
        return member.outcome


def trainer_for(builder, store, layout=None, cache_bytes=trainer.MODEL_CACHE_BYTES, **settings):
    layout = layout or layout_of(store)
    spec = SearchSpec(UserCode(builder, Space({})).copy, Settings(**settings), layout, 1)
    loader = DataLoader(store, layout, ReadOptions())
    return Alone(spec, SearchFolder(store, "s"), loader, cache_bytes)


BEGIN = Hop("1-0", 0, "begin", 0, 0, {})


def test_auc_over_partitions_of_7_and_400_rows_equals_one_evaluate(store):
    def build(params):
        return tiny(params, metrics=[keras.metrics.AUC()])

    LocalBackend(1).prepare_data(store, make_table(814), 0.5)
    layout, file, files = layout_of(store), "part-00000.parquet", Files()
    uneven = replace(layout.val, partitions=((Piece(file, 0, 7),), (Piece(file, 7, 407),)))
    one, other = (
        trainer_for(build, store, replace(layout, val=uneven), metric="auc") for _ in "ab"
    )
    outcome = one.hop(BEGIN, files)
    assert outcome.mode == "max"
    outcome = one.hop(Hop("1-1", 0, "validate", 0, 0, {}, outcome.checkpoint, first=True), files)
    outcome = other.hop(Hop("1-2", 0, "validate", 0, 1, {}, outcome.checkpoint, last=True), files)
    x, y = arrays(pd.concat(partitions(store.val_path)))
    loss, auc = compiled(build, {}).model.evaluate(x, y, verbose=0)
    assert (outcome.score, outcome.logs["val_loss"]) == (auc, pytest.approx(loss, rel=1e-6))
    assert sum(file.endswith(".safetensors") for file in files) == 1, "validation wrote weights"


def test_the_cache_of_models_is_bounded_and_frees_them(prepared, monkeypatch):
    models = weakref.WeakSet()

    def build(params):
        estimator = tiny(params)
        models.add(estimator.model)
        return estimator

    monkeypatch.setattr(KerasTrialModel, "overhead_bytes", 1 << 20)
    runner, files = trainer_for(build, prepared, cache_bytes=3 << 19), Files()
    for number in range(4):
        outcome = runner.hop(replace(BEGIN, trial=number), files)
        runner.hop(Hop("1-1", number, "train", 0, 0, {}, outcome.checkpoint, first=True), files)
    gc.collect()
    assert len(models) == 2


def dense(units=1, width=4):
    return keras.Sequential([keras.Input((width,)), keras.layers.Dense(units)])


@pytest.mark.parametrize(
    ("build", "settings", "error", "message"),
    [
        (lambda p: dense(), {}, ConfigError, "returned Sequential .* must return a .*Estimator"),
        (lambda p: None, {}, ConfigError, "returned NoneType"),
        (lambda p: Estimator(model="net"), {}, ConfigError, "must be a keras.Model; got 'net'"),
        (lambda p: Estimator(model=dense()), {}, ConfigError, "no optimizer"),
        (lambda p: tiny(p, loss=None), {}, ConfigError, "no loss"),
        (lambda p: tiny(p, loss="msee"), {}, ConfigError, "'msee' cannot be used"),
        (lambda p: tiny(p, optimizer="adom"), {}, ConfigError, "adom"),
        (lambda p: tiny(p, metrics=["acuracy"]), {}, ValueError, "acuracy"),
        (lambda p: tiny(p, batch_size=0.5), {}, ConfigError, "batch_size must be an integer"),
        (lambda p: tiny(p, callbacks=[print]), {}, ConfigError, "plain function as on_epoch_end"),
        pytest.param(
            lambda p: tiny(p, transformation_fn=list),
            {},
            ConfigError,
            "must return a tf.data",
            marks=needs_tensorflow,
        ),
        pytest.param(
            lambda p: tiny(p, transformation_fn=lambda d: d.repeat()),
            {},
            ConfigError,
            "endless",
            marks=needs_tensorflow,
        ),
        pytest.param(
            lambda p: tiny(p, transformation_fn=lambda d: d.batch(8)),
            {},
            ConfigError,
            "unbatched",
            marks=needs_tensorflow,
        ),
        (lambda p: tiny(p, on_epoch_end=lambda e, logs: 0), {}, ConfigError, "model, epoch, logs"),
        (lambda p: tiny(p, row_filter="n > 1"), {}, ConfigError, "must be an expression"),
        (lambda p: tiny(p, class_weight={0: -1}), {}, ConfigError, "must not be negative"),
        (lambda p: tiny(p, model=dense(width=5)), {}, DataError, r"\(5,\).*Input\(\(4,\)\)"),
        (lambda p: tiny(p, model=dense(3), loss="mse"), {}, DataError, r"\(1,\).*shape \(3,\)"),
        (
            lambda p: tiny(p, loss="sparse_categorical_crossentropy"),
            {},
            DataError,
            "run from 0 to 1, but .* has 1 classes",
        ),
        (
            lambda p: tiny(p, metrics=["accuracy"]),
            {"metric": "acc"},
            ConfigError,
            'is "acc", but the model reports "loss", "accuracy"',
        ),
        (
            lambda p: tiny(
                p, metrics=[keras.metrics.MeanMetricWrapper(lambda y, p: p, "accuracy")]
            ),
            {"metric": "accuracy"},
            ConfigError,
            'will not guess. Pass mode="max"',
        ),
    ],
)
def test_mistakes_are_found_before_training(prepared, build, settings, error, message):
    with pytest.raises(error, match=message):
        trainer_for(build, prepared, **settings).hop(BEGIN, Files())


@pytest.mark.parametrize(
    ("metric", "mode"), [("mae", "min"), ("accuracy", "max"), ("val_accuracy", "max")]
)
def test_kerass_own_metrics_have_a_direction(prepared, metric, mode):
    runner = trainer_for(lambda p: tiny(p, metrics=["mae", "accuracy"]), prepared, metric=metric)
    assert runner.hop(BEGIN, Files()).mode == mode


def test_row_order_depends_only_on_seed_trial_epoch_and_partition():
    def seed(seed=0, attempt="1-1", trial=0, epoch=0, partition=0):
        return derive_hop_seed(
            Settings(seed=seed), Hop(attempt, trial, "train", epoch, partition, {}), ""
        )

    assert seed() == seed(attempt="2-9")
    assert len({seed(), seed(seed=1), seed(trial=1), seed(epoch=1), seed(partition=1)}) == 5


def point_that_fits(spec, hop, parent_point):
    return Succession(spec, hop, parent_point, {}).plan(parent_refroze=False).point


def test_a_child_keeps_only_changes_that_its_parents_weights_do_not_undo(prepared):
    def build(params):
        start = keras.initializers.Constant(params["bias"])
        layer = keras.layers.Dense(1, bias_initializer=start, trainable=params["frozen"] < 1)
        return tiny(params, model=keras.Sequential([keras.Input((4,)), layer]))

    parent = {"bias": 0.5, "frozen": 0.5, "lr": 0.5}
    space = Space({name: hp_uniform(0, 2) for name in parent})
    spec = SearchSpec(UserCode(build, space).copy, Settings(), layout_of(prepared), 1)
    hop = replace(BEGIN, point=dict.fromkeys(parent, 1.5))
    assert point_that_fits(spec, hop, parent) == parent | {"lr": 1.5}


class BuiltLate(keras.Model):
    def build(self, shape):
        self.last = keras.layers.Dense(1, keras.activations.deserialize("halved"))

    def call(self, x):
        return self.last(x)


def built_late(params):
    return tiny(params, model=BuiltLate(), custom_objects={"halved": lambda x: x / 2})


def test_a_childs_model_finds_its_custom_objects(prepared):
    code = UserCode(built_late, Space({"lr": hp_uniform(0, 1)}))
    spec = SearchSpec(code.copy, Settings(), layout_of(prepared), 1)
    assert point_that_fits(spec, replace(BEGIN, point={"lr": 0.2}), {"lr": 0.1}) == {"lr": 0.2}


def test_a_model_that_is_rebuilt_to_be_loaded_finds_its_custom_objects(prepared):
    layout, rows = layout_of(prepared), np.ones((1, 4), "float32")
    estimator = built_late({})
    with custom_scope(estimator):
        signature = bind(estimator, layout)
    card = ModelCard(signature, 16, ([True] * 2, [True] * 2), 0, "Not saved.", framework="keras")
    weights = stored_arrays.dumps({"weights": [np.full((4, 1), 3, "f4"), np.zeros(1, "f4")]})
    rebuild = Rebuild(UserCode(built_late, Space({})).copy, {}, 0, Summary(layout))
    model = LoadedKeras(
        Member(0, card, None, CheckRows([rows], []).dumps(), weights, rebuild)
    ).native
    assert np.asarray(model(rows)).tolist() == [[6]]
