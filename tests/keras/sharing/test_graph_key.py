"""Under `fuse=False`, trials share a traced graph only if nothing but their variables differ."""

import keras
import numpy as np
import pytest

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.events import Hop, Settings
from cerebro.keras import Estimator
from cerebro.space.tree import Space
from cerebro.training import hops
from cerebro.training.built_trial import BuiltTrial
from cerebro.training.spec import SearchSpec
from cerebro.usercode.code import UserCode
from tests.tables import layout_of


def network(*middle, optimizer=None, **options):
    layers = [
        keras.Input((4,)),
        keras.layers.Dense(3, name="first"),
        *middle,
        keras.layers.Dense(1),
    ]
    options = {"loss": "mse", "optimizer": optimizer or keras.optimizers.Adam(0.1), **options}
    return Estimator(model=keras.Sequential(layers), **options)


def changed(change):
    def build(n):
        estimator = network(optimizer=keras.optimizers.AdamW())
        if n:
            change(estimator.model.get_layer("first"), estimator.optimizer)
        return estimator

    return build


def built_trials(store, build):
    layout, code = layout_of(store), UserCode(lambda _, trial_id: build(trial_id), Space({}))
    spec, loader = (
        SearchSpec(code.copy, Settings(fuse=False), layout, 1),
        DataLoader(store, layout, ReadOptions()),
    )
    return [BuiltTrial(spec, loader, Hop("", n, "begin", 0, 0, {})) for n in (0, 1)]


def compiled_of(trial):
    loop = trial.model.steps.train
    return getattr(loop, "_graphs", None) or loop._scans


def test_trials_that_differ_in_variables_share_a_graph_and_nothing_else(prepared):
    def build(n):
        middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)
        return network(
            *middle, optimizer=keras.optimizers.Adam(0.1 + n), metrics=["mae"], batch_size=8 + n
        )

    first, second = built_trials(prepared, build)
    assert compiled_of(first) is compiled_of(second)
    before, untrained = first.capture()[1], second.model.weights()
    hops.visit(second, Hop("", 1, "train", 0, 0, {}, first=True))
    np.testing.assert_equal(first.capture()[1], before)
    assert compiled_of(first) is compiled_of(second)
    assert not any(map(np.array_equal, second.model.weights(), untrained))
    assert (
        first.model.native.get_metrics_result()["mae"],
        second.model.progress.logs["mae"] > 0,
    ) == (0, True)


@pytest.mark.parametrize(
    "build",
    [
        lambda n: network(keras.layers.Dropout(0.1 + n / 10)),
        lambda n: network(keras.layers.Lambda(lambda x: x * n)),
        lambda n: network(keras.layers.Normalization(mean=n, variance=1)),
        lambda n: network(loss=keras.losses.Huber(1.0 + n)),
        lambda n: network(optimizer=keras.optimizers.Adam(beta_1=0.9 - n / 10)),
        lambda n: network(
            optimizer=keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1 + n, 9))
        ),
        lambda n: network(class_weight={0: 1 + n}, loss="binary_crossentropy"),
        changed(lambda layer, _: setattr(layer.bias, "regularizer", keras.regularizers.L1())),
        changed(lambda layer, _: setattr(layer.bias, "trainable", False)),
        changed(lambda layer, _: setattr(layer, "activation", keras.activations.tanh)),
        changed(lambda layer, optimizer: optimizer.exclude_from_weight_decay([layer.bias])),
    ],
)
@pytest.mark.slow
def test_any_other_difference_keeps_them_apart_even_if_no_config_shows_it(prepared, build):
    first, second = built_trials(prepared, build)
    assert compiled_of(first) is not compiled_of(second)
