"""A setting of Keras's that a builder makes holds for its trial, and for nothing else."""

import keras
import pytest

from cerebro.tune import hp_choice
from tests.models import search, tiny


@pytest.mark.slow
def test_a_builders_epsilon_is_its_trials_alone(backend, prepared):
    def build(params):
        if params["epsilon"]:
            keras.config.set_epsilon(params["epsilon"])
        return tiny(params, loss="mape", on_epoch_end=note)  # which divides a label of 0 by it

    def note(model, epoch, logs):
        logs["epsilon"] = keras.config.epsilon()

    result = search(backend, prepared, build, {"epsilon": hp_choice([0.5, None]), "lr": 0.0})
    own, usual = (trial.history for trial in result.trials)
    assert (own["epsilon"], usual["epsilon"]) == ([0.5] * 2, [1e-7] * 2)
    assert max(own["val_loss"]) < 200 < 1e6 < min(usual["val_loss"])
    result.replay(0)
    assert keras.config.epsilon() == 1e-7
