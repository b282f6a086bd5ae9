"""Plain state anywhere in a Keras trial moves with it, or fails it by name."""

import threading

import keras
import numpy as np
import pytest
from keras import ops

from cerebro.errors import ConfigError
from cerebro.events import Hop
from cerebro.training import frameworks, hops
from cerebro.training.sidecar import Sidecar
from cerebro.tune import load_result
from tests.keras.frozen.hopping import Worker, assert_alike, epochs
from tests.models import features, make_table, search, tiny
from tests.reference import needs_tensorflow


class Gate(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.options, self._shift = {"scale": 0.0}, [0.0]

    def call(self, x):
        self.last = x  # as layers keep their attention's scores
        return x * self.options["scale"] + self._shift[0]


class Slowed(keras.optimizers.SGD):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.options = {"pace": 1.0}

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient * self.options["pace"], variable, learning_rate)


class Scaled(keras.losses.Loss):
    def __init__(self):
        super().__init__()
        self.options = {"scale": 1.0}

    def call(self, labels, outputs):
        return self.options["scale"] * ops.square(labels - outputs)


class Offset(keras.metrics.Mean):
    def __init__(self, name="offset", dtype=None):
        super().__init__(name, dtype)
        self.options = {"offset": 0.0}

    def update_state(self, labels, outputs, sample_weight=None):
        super().update_state(outputs + self.options["offset"])


def gated(hook, gate=Gate, **options):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((4,)), gate(), keras.layers.Dense(1)])
    parts = {"optimizer": Slowed(0.05, momentum=0.5), "loss": Scaled(), "metrics": [Offset()]}
    return tiny({}, model=model, on_epoch_end=hook, **parts | options)


def hopping(store, builder, count=3):
    """Each epoch's logs and the last build, of a trial that changes builds at every hop."""
    builds, found = [Worker(store).build(builder) for _ in range(2)], []
    with frameworks.loaded(["keras"]):
        for epoch in range(count):
            for kind in ("train", "validate"):
                for n in (0, 1):
                    sidecar, values = builds[0].capture()
                    builds.reverse()
                    builds[0].restore(Sidecar.loads(sidecar), values)
                    hop = Hop("", 0, kind, epoch, n, {}, first=not n, last=bool(n))
                    findings = hops.BY_KIND[kind](builds[0], hop)
            found.append(findings["logs"])
    return found, builds[0]


def change_everything(model, epoch, logs):
    gate = model.layers[0]
    gate.options["scale"], gate._shift[0] = 1.0, epoch / 10
    model.optimizer.options["pace"], model.loss.options["scale"] = 0.5, 2.0
    model.metrics[1].metrics[0].options["offset"] = 100.0


def recompile_and_then_change(model, epoch, logs):
    if epoch == 0:
        model.layers[0].options = {"scale": 1.0}
        model.compile(Slowed(0.05, momentum=0.5), Scaled(), metrics=[Offset()])
    else:
        change_everything(model, epoch, logs)


@pytest.mark.slow
@pytest.mark.parametrize("hook", [change_everything, recompile_and_then_change])
def test_a_hooks_change_to_any_part_holds_on_every_worker(prepared, hook):
    logs, hopped = hopping(prepared, lambda: gated(hook))
    plain = Worker(prepared).build(lambda: gated(hook))
    assert logs == epochs(plain, range(3))
    assert_alike(hopped, plain, 0)
    assert logs[0]["val_offset"] < 50 < logs[2]["val_offset"]


@pytest.mark.slow
@needs_tensorflow
def test_generators_that_a_step_or_a_function_draws_from_go_on(prepared):
    import tensorflow as tf

    class Noise(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng(0)

        def call(self, x):
            return x + tf.cast(
                tf.reshape(tf.numpy_function(self.rng.normal, [], "float64"), []), "float32"
            )

    def build():
        rng = tf.random.Generator.from_seed(1)
        return gated(None, Noise, augment_fn=lambda d: d.map(lambda x, y: (x + rng.normal([4]), y)))

    assert hopping(prepared, build, 1)[0] == epochs(Worker(prepared).build(build), [0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "why"), [(threading.Lock, "lock"), (lambda: keras.Variable(1.0), "the builder's")]
)
def test_what_cannot_travel_fails_the_trial_by_name(prepared, make, why):
    trial = Worker(prepared).build(lambda: gated(lambda *_: None))
    refusal = pytest.raises(ConfigError, match=rf"options\.scale cannot travel: .*{why}")
    with refusal, trial.model.editing():
        trial.model.native.loss.options["scale"] = make()


@pytest.mark.slow
def test_a_stored_model_has_what_a_hook_put_in_a_layers_dict(backend, prepared):
    def switch_on(model, epoch, logs):
        model.layers[0].options["scale"] = 1.0

    def build(params):
        return gated(switch_on)

    search(backend, prepared, build, name="s")
    model, rows = load_result(prepared, "s", build).keras(), features(make_table(5))
    np.testing.assert_allclose(model(rows), model.layers[1](rows), rtol=1e-6)
