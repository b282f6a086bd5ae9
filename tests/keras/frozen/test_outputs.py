"""Keeping frozen layers' outputs never changes an answer, but for rounding."""

import logging
import random

import keras
import numpy as np
import pyarrow.compute as pc
import pytest
from keras import layers, ops

from cerebro.data.loading import loader
from cerebro.data.loading.options import ReadOptions
from cerebro.errors import ConfigError
from cerebro.keras import DataParallel
from cerebro.training.sidecar import Sidecar
from tests.keras.frozen.hopping import (
    WIDE,
    Worker,
    assert_alike,
    base,
    dense,
    epochs,
    headed,
    make_estimator,
    rows_through,
    weights_of,
)
from tests.reference import needs_tensorflow

pytestmark = pytest.mark.slow


def compared(store, builder, tolerance=2e-5):
    """Trains with and without sharing, to one result. Returns what each pass has kept."""
    shared, plain = (Worker(store, keeps_outputs=keeps).build(builder) for keeps in (True, False))
    for ours, theirs in zip(epochs(shared), epochs(plain), strict=True):
        assert ours == pytest.approx(theirs, abs=tolerance)
    assert_alike(shared, plain, tolerance)
    assert plain.model.steps.cuts == (None, None)
    return tuple(
        cut and [getattr(cut._graph.calls[n].operation, "name", None) for n in cut.kept]
        for cut in shared.model.steps.cuts
    )


def functional(body, **options):
    def build():
        x = keras.Input((4,))
        return make_estimator(keras.Model(x, layers.Dense(1, "sigmoid")(body(x))), **options)

    return build


def frozen(layer):
    layer.trainable = False
    return layer


class Scale(keras.layers.Layer):
    def __init__(self, factor, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class Noisy(keras.layers.Layer):
    """It draws in training only, and seldom to any effect."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x, training=False):
        return ops.where(keras.random.uniform((), seed=self.seeds) < 0.1, -x, x) if training else x


def masked(x):
    tokens = ops.cast(ops.clip(ops.abs(x) * 2 + np.float32([1, 0, 0, 0]), 0, 7), "int32")
    embedded = frozen(layers.Embedding(8, WIDE, mask_zero=True))(tokens)
    return dense(1, name="steps")(embedded)


def siamese(x):
    tower = base()
    return layers.Concatenate()([dense(7, 8, frozen=False)(tower(x)), tower(-x)])


def dropping_base():
    inner = [dense(0), dense(1, name="early"), layers.Dropout(0.5), dense(2, name="late")]
    return keras.Sequential([keras.Input((4,)), *inner])


def normalised(freeze):
    norm = layers.BatchNormalization(trainable=not freeze, name="norm")
    return lambda x: dense(5, name="after")(norm(base()(x)))


LAST = ["base2"], ["base2"]
CASES = {
    "nested": (lambda: headed(base()), LAST),
    "partly frozen": (lambda: headed(base(frozen=2)), (["base1"], ["base1"])),
    "weighted and filtered": (
        lambda: headed(base(), class_weight={0: 3}, row_filter=pc.field("label") >= 0),
        LAST,
    ),
    "flag that reaches no layer": (
        lambda: headed(keras.Sequential([dense(n, frozen=False) for n in (0, 1)], trainable=False)),
        (None, None),
    ),
    "augmented": (lambda: headed(layers.GaussianNoise(0.1), base()), (None, ["base2"])),
    "own random layer": (lambda: headed(Noisy(), base()), (None, ["base2"])),
    "dropout inside": (lambda: headed(dropping_base()), (["early"], ["late"])),
    "called for inference": (
        functional(lambda x: layers.Dropout(0.3)(dropping_base()(x, training=False))),
        (["late"], ["late"]),
    ),
    "random in validation too": (
        functional(lambda x: base()(layers.Dropout(0.3)(x, training=True))),
        (None, None),
    ),
    "frozen norm": (lambda: functional(normalised(True))(), (["after"], ["after"])),
    "norm that learns": (lambda: functional(normalised(False))(), LAST),
    "own layer and a lambda": (
        lambda: headed(layers.Lambda(lambda x: x / 2), Scale(3.0), base()),
        LAST,
    ),
    "rows mixed": (functional(lambda x: base()(x - ops.mean(x, axis=0))), (None, None)),
    "scaled by the batch": (
        lambda: headed(layers.Lambda(lambda x: x / ops.max(x)), base()),
        (None, None),
    ),
    "clipped by the batch": (
        lambda: headed(layers.Lambda(lambda x: ops.maximum(abs(x), ops.max(x) / 1e3)), base()),
        (None, None),
    ),
    "activity regularizer": (
        lambda: headed(base(), dense(9, activity_regularizer=keras.regularizers.L2(1e-3))),
        LAST,
    ),
    "mask that goes on": (
        functional(lambda x: layers.GlobalAveragePooling1D()(dense(2, 3, False)(masked(x)))),
        (None, None),
    ),
    "mask that is spent": (
        functional(lambda x: layers.GlobalAveragePooling1D(name="pooled")(masked(x))),
        (["pooled"], ["pooled"]),
    ),
    "shared tower": (functional(siamese), (["base2", "base2"], ["base2", "base2"])),
    "wide and deep": (
        functional(lambda x: layers.Concatenate()([x, dense(8, 2, False)(base()(x))])),
        LAST,
    ),
}
QUICK = ("nested", "dropout inside", "own layer and a lambda")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CASES]
)
def test_only_what_cannot_vary_is_kept(prepared, name):
    builder, kept = CASES[name]
    assert compared(prepared, builder) == kept


def random_graph(seed):
    """Branches, shared and nested layers, norms, dropout and regularizers, some of them frozen."""
    rng, x = random.Random(seed), keras.Input((4,))
    made, tensors = [], [dense(0)(x)]

    def new_layer(number):
        freeze = rng.random() < 0.8
        return rng.choice(
            [
                *[lambda: dense(number, frozen=freeze)] * 4,
                lambda: dense(number, frozen=freeze, kernel_regularizer="l2"),
                lambda: dense(number, frozen=freeze, activity_regularizer="l1"),
                lambda: layers.BatchNormalization(trainable=not freeze),
                lambda: layers.Dropout(0.2),
                lambda: keras.Sequential([new_layer(number + 50), new_layer(number + 100)]),
            ]
        )()

    for number in range(1, 8):
        made.append(rng.choice(made) if made and rng.random() < 0.2 else new_layer(number))
        options = {"training": False} if rng.random() < 0.15 else {}
        tensor = made[-1](rng.choice(tensors[-2:]), **options)
        tensors.append(tensor + rng.choice(tensors) if rng.random() < 0.3 else tensor)
    joined = layers.Average()([tensors[-1], *rng.sample(tensors, 2)])
    return make_estimator(keras.Model(x, layers.Dense(1, "sigmoid")(joined)))


def test_random_graphs_train_as_they_do_without_sharing(prepared):
    kept = [compared(prepared, lambda seed=seed: random_graph(seed), 2e-4) for seed in range(6)]
    assert sum(training is not None for training, _ in kept) >= 3


def test_mixed_precision_is_kept_in_its_own_type(prepared):
    def build():
        keras.config.set_dtype_policy("mixed_bfloat16")
        try:
            return headed(base())
        finally:
            keras.config.set_dtype_policy("float32")

    assert compared(prepared, build, 2e-2) == LAST


def test_a_row_meets_the_base_once_whatever_the_trials_depth_or_batch(prepared, monkeypatch):
    first, last = (rows_through(name, monkeypatch) for name in ("base0", "base2"))
    worker = Worker(prepared)
    builders = [lambda: headed(base()), lambda: headed(base(frozen=2), batch_size=32)]
    deep, shallow = (worker.build(builder, n) for n, builder in enumerate(builders))
    for trial in (deep, shallow):
        epochs(trial)

    assert first == last == [64, 16, 64, 16, 32, 32]  # partitions of 75 and 25, in powers of two
    alone = Worker(prepared).build(builders[1], 1)
    epochs(alone)
    assert_alike(shallow, alone, 0)


def test_no_cache_window_or_other_trial_changes_a_bit(prepared, monkeypatch):
    monkeypatch.setattr(loader, "WINDOW_BYTES", 48 * 20)  # so blocks straddle windows
    seen, trials, calls = rows_through("base2", monkeypatch), [], []
    after_another = Worker(prepared)
    epochs(shallow := after_another.build(lambda: headed(base(frozen=2)), 1))
    on_disk, nowhere = (Worker(prepared, ReadOptions("arrow", 8, 2, 0, gb)) for gb in (1, 0))
    for worker in (Worker(prepared), after_another, on_disk):
        trials.append(worker.build(lambda: headed(base())))
        epochs(trials[-1])
        calls.append(len(seen))
        seen.clear()
    with pytest.warns(UserWarning, match="Raise the backend's disk_cache_size_gb"):
        epochs(uncached := nowhere.build(lambda: headed(base())))

    assert calls == [6, 6, 6]
    assert len(seen) > 12
    assert shallow.model.steps.cuts[0]
    for trial in (*trials[1:], uncached):
        assert_alike(trial, trials[0], 0)


@pytest.mark.parametrize(
    "variant",
    [
        lambda n: [keras.Sequential([dense(0), dense(1 + n)])],
        lambda n: [dense(0), dense(1, activation=["tanh", "relu"][n])],
        lambda n: [layers.Lambda(lambda x: x * (1 + n)), base()],
        lambda n: [Scale(np.float32([1, 1, 1, 1 + n])), base()],
    ],
    ids=["weights", "setting", "closure", "attribute"],
)
def test_bases_that_differ_share_nothing_after_the_difference(prepared, variant):
    worker = Worker(prepared)
    trials = [worker.build(lambda n=n: headed(*variant(n)), n) for n in (0, 1)]
    alone = Worker(prepared).build(lambda: headed(*variant(1)), 1)
    for trial in (*trials, alone):
        epochs(trial, [0])

    assert alone.model.steps.cuts[0]
    assert_alike(trials[1], alone, 0)


@pytest.mark.parametrize("change", ["thaw", "assign", "setting"])
def test_a_callbacks_change_ends_the_sharing_at_that_layer(prepared, change):
    def after(model, epoch, logs):
        last = model.get_layer("base").get_layer("base2")
        if change == "assign":
            last.kernel.assign(last.kernel * 0.5)
        else:
            setattr(last, *{"thaw": ("trainable", True), "setting": ("use_bias", False)}[change])
            last.activation = keras.activations.relu

    kept = ["base2" if change == "setting" else "base1"]
    assert compared(prepared, lambda: headed(base(), on_epoch_end=after)) == (kept, kept)


def test_a_changed_layer_that_feeds_both_the_kept_part_and_the_head_is_seen(prepared):
    def halve(model, epoch, logs):
        model.get_layer("stem").kernel.assign(model.get_layer("stem").kernel / 2)

    def body(x):
        stem = dense(0, name="stem")(x)
        return layers.Concatenate()([stem, dense(2)(dense(1)(stem))])

    assert compared(prepared, functional(body, on_epoch_end=halve)) == (None, None)


def test_a_callbacks_copy_of_the_base_does_not_travel(prepared):
    def build():
        return headed(base(), callbacks=[keras.callbacks.EarlyStopping(restore_best_weights=True)])

    worker = Worker(prepared)
    trial, other = worker.build(build), worker.build(build)
    epochs(trial, [0])
    sidecar, values = trial.capture()
    other.restore(Sidecar.loads(sidecar), values)

    assert len(sidecar) < 20_000
    for copied, own in zip(
        other.estimator.callbacks[0].best_weights, weights_of(trial), strict=True
    ):
        np.testing.assert_array_equal(copied, own)


def test_a_data_parallel_trial_averages_a_layers_own_state_beside_a_base(prepared):
    class Counting(keras.layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight((7,), "zeros", trainable=False)

        def call(self, x):
            self.seen.assign_add(ops.ones(7))
            return x

    trial = Worker(prepared).build(
        lambda: headed(base(), Counting(), data_parallel=DataParallel("average"))
    )

    shapes = [array.shape for array in trial.model.replica().averaged()]
    assert (7,) in shapes
    assert (WIDE, WIDE) not in shapes


def test_a_change_to_a_lambdas_closure_reaches_no_other_trial(prepared):
    def build(factor):
        held = {"factor": 1}
        change = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: held.update(factor=factor)
        )
        return headed(layers.Lambda(lambda x: x * held["factor"]), base(), callbacks=[change])

    worker = Worker(prepared)
    trials = [worker.build(lambda: build(5), 1), worker.build(lambda: build(1))]
    for trial in (*trials, alone := Worker(prepared).build(lambda: build(1))):
        epochs(trial, [0])

    assert_alike(trials[1], alone, 0)


def test_a_trial_that_changes_a_shared_weight_changes_only_its_own(prepared):
    def spoil(model, epoch, logs):
        model.weights[0].assign_add(ops.ones(model.weights[0].shape))

    worker = Worker(prepared)
    bystander = worker.build(lambda: headed(base()))
    spoiler = worker.build(lambda: headed(base(), on_epoch_end=spoil), 1)
    before = weights_of(bystander)[0]
    ours, theirs = (each.model._part._shared[0] for each in (bystander, spoiler))
    assert ours.is_unchanged(0, theirs.tensor(0)), "they hold one copy"

    epochs(spoiler, [0])

    np.testing.assert_array_equal(weights_of(bystander)[0], before)
    np.testing.assert_allclose(weights_of(spoiler)[0], before + 1, atol=1e-6)
    assert [len(each.capture()[1]["weights"]) for each in (bystander, spoiler)] == [2, 3]


@needs_tensorflow
def test_a_step_that_changes_a_kept_layers_weights_is_refused(prepared):
    class Meddler(keras.layers.Layer):
        def call(self, x):
            self.target().assign(self.target() * 0.9)
            return x

    def build():
        first, meddler = base(), Meddler()
        meddler.target = lambda: first.weights[0]
        return headed(first, meddler)

    with pytest.raises(ConfigError, match="cache_frozen=False"):
        epochs(Worker(prepared).build(build))


@needs_tensorflow
@pytest.mark.parametrize(
    ("case", "because"),
    [
        ("tf.random", '"lambda" may draw random numbers'),
        ("numpy", '"lambda" draws random numbers'),
        ("variable", '"lambda" may draw random numbers, or use state from outside it'),
        ("function", "what a transformation_fn gives may vary"),
        ("hook", "a callback runs between batches"),
    ],
)
def test_it_says_why_nothing_is_shared(prepared, caplog, case, because):
    import tensorflow as tf

    def build():
        outside = tf.Variable(1.0, trainable=False)
        first = {
            "tf.random": lambda x: tf.where(tf.random.uniform(()) < 1e-9, -x, x),
            "numpy": lambda x: x * (np.random.random() > 1e-9),
            "variable": lambda x: x * outside,
        }
        hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)
        options = {"function": {"transformation_fn": lambda d: d}, "hook": {"callbacks": [hook]}}
        layer = layers.Lambda(first.get(case, lambda x: x), output_shape=(4,))
        return headed(layer, base(), **options.get(case, {}))

    with caplog.at_level(logging.INFO, "cerebro"):
        trial = Worker(prepared).build(build)

    assert trial.model.steps.cuts == (None, None)
    (said,) = [record.message for record in caplog.records if record.name == "cerebro.sharing"]
    assert said.startswith(f"Frozen layers: all run at every step, because {because}")
