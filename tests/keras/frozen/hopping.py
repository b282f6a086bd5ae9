"""Trials that hop between two `Trainer`s in this process, where a test can look inside."""

from dataclasses import dataclass, field

import keras
import numpy as np

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.events import Hop, Settings
from cerebro.keras import Estimator
from cerebro.space.tree import Space
from cerebro.training import frameworks, hops
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.frozen.sharing import Sharing
from cerebro.training.spec import SearchSpec
from cerebro.usercode.code import UserCode
from tests.tables import layout_of

WIDE = 256  # a layer of this width on both sides is worth keeping


def dense(seed, units=WIDE, frozen=True, **options):
    """A layer whose weights, like pretrained ones, are the same in every trial."""
    initializer = keras.initializers.GlorotUniform(seed)
    options = {"activation": "tanh", "kernel_initializer": initializer, **options}
    return keras.layers.Dense(units, trainable=not frozen, **options)


def base(depth=3, frozen=3):
    layers = [dense(n, frozen=n < frozen, name=f"base{n}") for n in range(depth)]
    return keras.Sequential([keras.Input((4,)), *layers], name="base")


def make_estimator(model, **options):
    optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
    defaults = {"optimizer": optimizer, "loss": "binary_crossentropy", "batch_size": 16}
    return Estimator(model=model, **defaults | options)


def headed(*layers, **options):
    head = [keras.layers.Dropout(0.2), keras.layers.Dense(1, "sigmoid")]
    return make_estimator(keras.Sequential([keras.Input((4,)), *layers, *head]), **options)


@dataclass
class Worker:
    store: object
    reading: ReadOptions = field(default_factory=ReadOptions)
    keeps_outputs: bool = True

    def __post_init__(self):
        self.loader = DataLoader(self.store, layout_of(self.store), self.reading)
        self.sharing = Sharing(self.loader)
        if not self.keeps_outputs:
            self.sharing.outputs = None

    def build(self, builder, trial=0):
        code = UserCode(lambda params: builder(), Space({})).copy
        spec = SearchSpec(code, Settings(), self.loader.layout, 2)
        with frameworks.loaded(["keras"]):
            built = BuiltTrial(
                spec, self.loader, begin := Hop("", trial, "begin", 0, 0, {}), self.sharing
            )
            hops.begin(built, begin)
        return built


def epochs(trial, numbers=(0, 1)):
    """Trains and validates on both partitions, and returns each epoch's logs."""
    found = []
    with frameworks.loaded(["keras"]):
        for epoch in numbers:
            for kind in ("train", "validate"):
                for n in (0, 1):
                    hop = Hop("", 0, kind, epoch, n, {}, first=not n, last=bool(n))
                    findings = hops.BY_KIND[kind](trial, hop)
            found.append(findings["logs"])
    return found


def weights_of(trial):
    return [np.asarray(weight.numpy(), "float64") for weight in trial.estimator.model.weights]


def assert_alike(one, other, tolerance=2e-5):
    """With no tolerance, to the bit."""
    for ours, theirs in zip(weights_of(one), weights_of(other), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


def rows_through(layer_name, monkeypatch):
    """A list that grows by the rows of each untraced call of that Dense layer, where frozen."""
    seen, call = [], keras.layers.Dense.call

    def counting(self, inputs, training=None):
        is_traced = "Tracer" in type(inputs).__name__
        if self.name == layer_name and not (self.trainable or is_traced):
            seen.extend([inputs.shape[0]] if (inputs.shape[0] or 0) > 3 else [])
        return call(self, inputs, training)

    monkeypatch.setattr(keras.layers.Dense, "call", counting)
    return seen
