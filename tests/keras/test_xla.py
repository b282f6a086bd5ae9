"""`jit_compile="auto"`."""

import keras
import numpy as np
import pytest

from cerebro.backend import LocalBackend
from cerebro.keras.xla import xla_pays
from cerebro.tune import hp_choice
from tests.models import make_table, search, tiny
from tests.reference import assert_same_weights, fit_per_partition, needs_tensorflow
from tests.tables import layout_of


@pytest.fixture
def long(store):
    """Partitions of 1,201 rows: 300 batches of 4, and a short one."""
    LocalBackend(2).prepare_data(store, make_table(2669), 0.1)
    return store


def test_it_pays_for_many_steps_of_a_small_dense_model(long):
    def pays(layer, batch_size=4):
        model = keras.Sequential([keras.Input((4, 1)), layer])
        return xla_pays(model, layout_of(long), batch_size)

    assert pays(keras.layers.Dense(8))
    assert not pays(keras.layers.Dense(8), batch_size=16)
    assert not pays(keras.layers.Dense(300_000))
    assert not pays(keras.layers.Conv1D(8, 2))


@needs_tensorflow
@pytest.mark.slow
def test_trials_that_share_a_compiled_loop_train_as_fit_does_and_replay_exactly(backend, long):
    def build(params, **options):
        return tiny(params, batch_size=4, metrics=[keras.metrics.AUC()], **options)

    def note(model, epoch, logs):
        from cerebro.keras.backends.tensorflow import graphs

        logs["compiled"] = sum(len(each._over_stacks) for *_, (each, _) in graphs._shared.entries)

    space = {"lr": hp_choice([0.1, 0.01])}
    result = search(backend, long, lambda p: build(p, jit_compile="auto", on_epoch_end=note), space)

    for trial in result.trials:
        plain = fit_per_partition(build, trial, long)
        np.testing.assert_allclose(
            trial.keras().get_weights()[0], plain.get_weights()[0], atol=1e-4
        )
        assert trial.history["compiled"][-1] == 1
    assert_same_weights(result.replay(1), result.trials[1].keras())
