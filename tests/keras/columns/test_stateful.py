"""A stateful RNN under shuffle="never" is plain Keras over the table's order."""

import keras
import numpy as np
import pandas as pd
import pytest

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.errors import ConfigError
from cerebro.keras import DataParallel, Estimator, backends
from cerebro.keras.binding import bind
from cerebro.keras.building import compile_model
from cerebro.keras.sequences.stateful import require_state_runs_on
from cerebro.keras.trial_model import KerasTrialModel
from cerebro.training.frozen.sharing import Sharing
from cerebro.tune import Scorer, load_result
from tests.models import features, search
from tests.reference import assert_same_weights, needs_tensorflow
from tests.samples import sentences
from tests.tables import layout_of, put_both

pytestmark = pytest.mark.filterwarnings("ignore:The model is stateful")

WAVE = np.sin(np.arange(60) / 3)
TABLE = pd.DataFrame({"features": [WAVE[n : n + 3] for n in range(56)], "label": WAVE[3:59]})
TABLE["held"] = TABLE.index >= 44  # so partitions of 22 and 6 rows, which 4 does not divide


class Reset(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.layers[0].reset_state()


def recurrent(params, **options):
    keras.utils.set_random_seed(1)
    layers = [keras.layers.LSTM(3, stateful=True), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3, 1), batch_size=4), *layers])
    return Estimator(
        **{"model": model, "optimizer": "sgd", "loss": "mse", "batch_size": 4, **options}
    )


def arrays(table):
    return features(table)[..., None], table["label"].to_numpy()


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize("resets", [False, True])
def test_it_trains_scores_and_predicts_as_plain_keras(backend, store, tmp_path, resets):
    def build(params):
        return recurrent(params, callbacks=[Reset()] * resets)

    scorer = Scorer(lambda y, p: np.mean((y - p) ** 2), "min", "own")
    options = {"validation": "held", "shuffle": "never", "evaluation_metric": scorer}
    result, plain = (
        search(backend, store, build, data=TABLE, name="s", **options),
        compile_model(build({})),
    )
    held = {"validation_data": arrays(TABLE[44:]), "shuffle": False}
    history = plain.model.fit(*arrays(TABLE[:44]), 4, 2, 0, plain.callbacks, **held).history
    assert_same_weights(result.keras(), plain.model)
    for name in ("val_loss", "val_own"):
        assert result.get_history()[name] == pytest.approx(history["val_loss"], rel=1e-5)
    assert result.best_score == pytest.approx(history["val_loss"][-1], rel=1e-5)

    plain.model.layers[0].reset_state()
    expected = plain.model.predict(arrays(TABLE)[0], 4, verbose=0)[:54, 0]
    TABLE[:54].to_parquet(tmp_path / "rows.parquet", row_group_size=7)
    for data in (TABLE[:54], TABLE[:54], tmp_path / "rows.parquet"):
        np.testing.assert_allclose(result.transform(data)["label__output"], expected, atol=1e-6)
    found = load_result(store, "s", build).evaluate(tmp_path / "rows.parquet")["value"]
    assert found.tolist() == pytest.approx([np.mean((expected - WAVE[3:57]) ** 2)], rel=1e-5)
    with pytest.raises(ConfigError, match="cannot be exported: it is stateful"):
        result.export(tmp_path / "export")


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize("shuffle", [True, False])
def test_rows_in_another_order_are_refused(backend, store, shuffle):
    with pytest.raises(ConfigError, match=r'stateful.* Pass shuffle="never"'):
        search(backend, store, recurrent, data=TABLE, shuffle=shuffle)


def test_a_backend_that_drops_the_state_is_refused(monkeypatch):
    monkeypatch.setattr(backends.current(), "keeps_rnn_states", False)
    with pytest.raises(ConfigError, match=r"stateful.* Set KERAS_BACKEND=tensorflow"):
        require_state_runs_on(in_order=True)


@pytest.mark.slow
@needs_tensorflow
def test_rows_that_fill_no_batch_are_warned_of(backend, store, caplog):
    result = search(backend, store, recurrent, data=TABLE[:54], validation="held", shuffle="never")
    assert "the last 2 of the 10 validation rows are left out" in caplog.text
    assert result.best_trial.val_rows == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 32}, "each of 4 rows in a batch, but batch_size is 32"),
        ({"data_parallel": DataParallel("average")}, "stateful.* Remove data_parallel"),
    ],
)
def test_batches_that_cannot_follow_one_another_are_refused(store, options, message):
    put_both(store, TABLE)
    with pytest.raises(ConfigError, match=message):
        bind(compile_model(recurrent({}, **options)), layout_of(store))


@pytest.mark.slow
@needs_tensorflow
def test_every_worker_lists_the_states_in_one_order(store):
    put_both(store, TABLE)
    layout = layout_of(store)
    sharing = Sharing(DataLoader(store, layout, ReadOptions()))
    cells = [keras.layers.SimpleRNNCell(units) for units in range(1, 7)]
    layers = [keras.layers.RNN(cell, True, stateful=True) for cell in cells]
    model = keras.Sequential([keras.Input((3, 1), batch_size=4), *layers])
    estimator = recurrent({}, model=model, loss=lambda labels, outputs: outputs)
    states = KerasTrialModel(estimator, layout, 1, sharing).capture()[1]["others"]
    assert [state.shape for state in states] == [(4, units) for units in range(1, 7)]


@pytest.mark.slow
@needs_tensorflow
def test_a_row_longer_than_any_in_training_keeps_its_place(backend, store):
    def build(params):
        words = keras.Input((None,), batch_size=4, dtype="int32")
        layers = [keras.layers.Embedding(10, 2), keras.layers.GRU(1, stateful=True)]
        return recurrent(params, model=keras.Sequential([words, *layers]), truncate=True)

    options = {"label_columns": "weight", "shuffle": "never"}
    result = search(backend, store, build, None, 1, data=sentences(), **options)

    def predicted(length):
        rows = pd.DataFrame({"features": [[1] * length] + [[n] * 6 for n in range(2, 9)]})
        return result.transform(rows)["weight__output"].tolist()

    assert predicted(9) == predicted(6)
