"""Trials share a traced graph only where nothing but their variables can differ."""

import keras
import numpy as np
import pytest

from cerebro.data.feed import Feed
from cerebro.data.reading import Reading
from cerebro.events import Hop, Settings
from cerebro.keras import Estimator, hops
from cerebro.keras.blueprint import Blueprint, UserCode
from cerebro.keras.trainee import Trainee
from cerebro.space.tree import Space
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


def trainees(store, build):
    layout = layout_of(store)
    blueprints = [
        Blueprint(UserCode(lambda _, n=n: build(n), Space({})).copy, Settings(), layout, 1)
        for n in (0, 1)
    ]
    return [
        Trainee(blueprint, Hop("", n, "begin", 0, 0, {})) for n, blueprint in enumerate(blueprints)
    ]


def compiled_of(trainee):
    return getattr(trainee.train, "_graphs", None) or trainee.train._scans


def test_trials_that_differ_in_variables_share_a_graph_and_nothing_else(prepared):
    def build(n):
        middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)
        return network(
            *middle, optimizer=keras.optimizers.Adam(0.1 + n), metrics=["mae"], batch_size=8 + n
        )

    first, second = trainees(prepared, build)
    assert compiled_of(first) is compiled_of(second)
    before, untrained = first.values(), second.weights()
    feed = Feed(prepared, layout_of(prepared), Reading())
    hops.train(second, feed, Hop("", 1, "train", 0, 0, {}, first=True), Settings())
    np.testing.assert_equal(first.values(), before)
    assert compiled_of(first) is compiled_of(second)
    assert not any(map(np.array_equal, second.weights(), untrained))
    assert (first.model.get_metrics_result()["mae"], second.progress.logs["mae"] > 0) == (0, True)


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
    first, second = trainees(prepared, build)
    assert compiled_of(first) is not compiled_of(second)
