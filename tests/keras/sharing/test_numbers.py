"""Trials that differ in numbers share a compiled step, and each still trains as it would alone."""

import math
import random

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.events import Hop, Settings
from cerebro.keras import Estimator, backends
from cerebro.keras.backends.numbers import MOST_INPUTS, Number, Numbers, Usage
from cerebro.space.tree import Space
from cerebro.training import hops
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.spec import SearchSpec
from cerebro.tune import hp_choice
from cerebro.usercode.code import UserCode
from tests.models import search
from tests.reference import assert_same_weights, needs_tensorflow
from tests.tables import layout_of, partitions

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
FLOATX, TOLERANCE = ("float64", 1e-12) if ON_TENSORFLOW else ("float32", 1e-4)


def train(store, build, number, fuse=True, epochs_per_shape=100):
    """Trains `build(number)` on the first partition, in the order of its rows."""
    layout, code = layout_of(store), UserCode(lambda _: build(number), Space({}))
    settings = Settings(shuffle=False, fuse=fuse, epochs_per_shape=epochs_per_shape)
    spec = SearchSpec(lambda: code, settings, layout, 1)
    with backends.current().contained():
        loader = DataLoader(store, layout, ReadOptions())
        trial = BuiltTrial(spec, loader, Hop("", 0, "begin", 0, 0, {}))
        with trial.surroundings.in_use():
            hops.visit(trial, Hop("", 0, "train", 0, 0, {}, first=True))
    return trial.model


def get_program(model):
    loop = model.steps.train
    return loop._graphs if ON_TENSORFLOW else next(iter(loop._scans.compiled.values()))[0]


def assert_close(model, other, tolerance=1e-5):
    for ours, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


def around(*middle, **options):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), *middle, layers.Dense(1)])
    options = {"optimizer": optimizers.SGD(0.01), "loss": "mse", "batch_size": 4, **options}
    return Estimator(model=model, **options)


def test_a_graph_fits_the_trials_for_which_python_would_have_learned_the_same():
    holder, usage = {"rate": 0.25, "slope": 4.0, "units": 3}, Usage()
    with Numbers([holder]).traced(Number, usage, None):
        assert 0 < holder["rate"] < 1
        assert (1 / (1 - holder["rate"])).claim_input() == 0
        assert math.sqrt(holder["slope"]) == 2
        holder["left"] = holder["slope"] + 1
    assert repr(holder) == "{'rate': 0.25, 'slope': 4.0, 'units': 3, 'left': 5.0}"
    assert type(holder["left"]) is float
    assert usage.fill([0.5, 4.0]) == [2.0] + [0.0] * (MOST_INPUTS - 1)
    others = [0.5, 4.0], [0.0, 4.0], [1.0, 4.0], [0.25, 9.0]
    assert [usage.fits(values) for values in others] == [True, False, False, False]


def make_random(shape_seed, numbers_seed):
    """One of many models and optimizers, with numbers that are drawn apart from its shape."""
    shapes, draw = random.Random(shape_seed), random.Random(numbers_seed).uniform
    keras.config.set_floatx(FLOATX)
    keras.config.set_dtype_policy(FLOATX)
    keras.utils.set_random_seed(numbers_seed)
    middle = [layers.BatchNormalization(momentum=draw(0.5, 0.9)), layers.LayerNormalization()]
    penalty = shapes.choice([keras.regularizers.L2, keras.regularizers.L1L2])(l2=draw(1e-4, 1e-2))
    model = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(shapes.choice([5, 7]), "tanh", kernel_regularizer=penalty),
            layers.Dropout(draw(0.1, 0.5)),
            *shapes.sample(middle, shapes.randint(0, 1)),
            layers.Dense(2, "softmax"),
        ]
    )
    rate, schedules = draw(1e-3, 4e-3), optimizers.schedules
    first = np.dtype(FLOATX).type(rate)  # which gives a schedule its precision
    cosine = schedules.CosineDecay(first, 200, draw(0, 1))
    rates = rate, cosine, schedules.ExponentialDecay(first, 99, draw(0.5, 0.9))
    kinds = [
        (optimizers.AdamW, {"beta_1": draw(0.8, 0.9), "beta_2": draw(0.99, 0.999)}),
        (optimizers.SGD, {"momentum": draw(0.1, 0.9)}),
        (optimizers.RMSprop, {"rho": draw(0.8, 0.99), "epsilon": draw(1e-5, 1e-4)}),
        (optimizers.Nadam, {"beta_1": draw(0.8, 0.9)}),
    ]
    kind, options = kinds[shape_seed % len(kinds)]
    options[shapes.choice(["clipnorm", "clipvalue", "global_clipnorm"])] = draw(0.1, 2)
    optimizer = kind(shapes.choice(rates), weight_decay=draw(1e-3, 0.1), **options)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return Estimator(model=model, batch_size=4, class_weight={0: draw(0.5, 2), 1: draw(0.5, 2)})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_models_train_as_fit_does_on_the_step_of_another(long, seed, request):
    request.addfinalizer(lambda: keras.config.set_floatx("float32"))
    request.addfinalizer(lambda: keras.config.set_dtype_policy("float32"))
    first, second = (train(long, lambda n: make_random(seed, n), n) for n in (1, 2))
    assert get_program(first) is get_program(second)
    assert second.steps.train._jit_loop if ON_TENSORFLOW else second.steps.train.is_borrowed

    with backends.current().contained():
        plain, rows = make_random(seed, 2), partitions(long.train_path)[0]
        x, y = np.stack(rows["features"]), rows["label"].to_numpy()
        weights = np.where(y, plain.class_weight[1], plain.class_weight[0])
        plain.model.fit(x, y, 4, sample_weight=weights, shuffle=False, verbose=0)
    assert_close(second.native, plain.model, TOLERANCE)


class Scaled(layers.Layer):
    """Has a number of its own, a layer with another, and a constant that no attribute shows."""

    def __init__(self, scale, rate, shifts):
        super().__init__()
        self.scale, self.dropout = scale, layers.Dropout(rate)
        self.shift = lambda x: x + ops.convert_to_tensor(shifts)[-1]

    def call(self, x, training=False):
        return self.shift(self.dropout(x, training=training) * self.scale)


@pytest.mark.slow
def test_a_users_own_layer_shares_what_it_traces_to_but_no_constant_of_another(long):
    def build(n):
        shifts = np.zeros(2000, "float32")
        shifts[-1] = n == 2
        return around(Scaled(1 + n / 10 * ON_TENSORFLOW, 0.1 + n / 10, shifts))

    first, second, shifted = (train(long, build, n) for n in range(3))
    assert get_program(first) is get_program(second) is not get_program(shifted)
    assert_close(second.native, train(long, build, 1, fuse=False).native)
    assert_close(shifted.native, train(long, build, 2, fuse=False).native)


@pytest.mark.slow
def test_a_number_that_keras_branches_on_keeps_trials_apart(prepared):
    def build(n):
        return around(optimizer=optimizers.SGD(0.01, clipvalue=[0.01, 0.0][n]))

    clipped, free = (train(prepared, build, n) for n in (0, 1))
    assert get_program(clipped) is not get_program(free)
    assert_close(free.native, train(prepared, build, 1, fuse=False).native)


@needs_tensorflow
@pytest.mark.slow
def test_a_step_that_takes_no_stand_in_for_a_float_is_traced_with_its_own(prepared):
    class Strict(layers.Layer):
        def __init__(self):
            super().__init__()
            self.scale = 0.5

        def call(self, x):
            return x * {float: self.scale}[type(self.scale)]

    fused, alone = (train(prepared, lambda _: around(Strict()), 0, fuse) for fuse in (True, False))
    assert_same_weights(fused.native, alone.native)


@needs_tensorflow
@pytest.mark.slow
def test_a_search_whose_hooks_change_numbers_and_flags_differs_only_by_rounding(
    backend, long, monkeypatch
):
    monkeypatch.setattr(Space, "estimate_alike", lambda *_: 100)  # so that XLA compiles it

    def change(model, epoch, logs):
        model.optimizer.learning_rate = model.optimizer.learning_rate * 0.5
        model.optimizer.momentum, model.layers[1].rate = 0.2, model.layers[1].rate / 2
        model.layers[0].trainable = epoch == 0

    def build(params):
        optimizer = optimizers.SGD(0.01, momentum=params["rate"])
        return around(layers.Dropout(params["rate"]), optimizer=optimizer, on_epoch_end=change)

    space, options = {"rate": hp_choice([0.3, 0.6])}, {"visit_order": "fixed", "shuffle": True}
    fused, alone = (
        search(backend, long, build, space, 3, fuse=fuse, **options) for fuse in ("auto", False)
    )
    for ours, theirs in zip(fused.trials, alone.trials, strict=True):
        assert_close(ours.keras(), theirs.keras())
        assert ours.history["val_loss"] == pytest.approx(theirs.history["val_loss"], 1e-5)
    assert_same_weights(fused.replay(1), fused.trials[1].keras())
