"""Trials whose builds cannot share a search, and builds that stay the same from run to run."""

import time

import pytest

from cerebro.errors import ConfigError
from cerebro.keras import Estimator
from cerebro.training.builds.identity import digest_loss
from cerebro.tune import GridSearch, KFold, hp_choice, load_result
from tests.models import make_table, search, tiny


def smoothed(params):
    import keras

    loss = keras.losses.BinaryCrossentropy(label_smoothing=params["smoothing"])
    return tiny(params, loss=loss, metrics=["accuracy"])


def test_a_losss_kind_and_settings_count_and_nothing_else_does():
    import keras

    def digest(loss, width=1, compiled=False, **options):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(width)])
        if compiled:
            model.compile("sgd", loss, **options)
            return digest_loss(Estimator(model=model))
        return digest_loss(Estimator(model=model, optimizer="adam", loss=loss, **options))

    huber = keras.losses.Huber
    assert digest(huber(1.0)) == digest(huber(1.0), width=2, compiled=True)
    unlike = [digest(huber(1.0)), digest(huber(2.0), compiled=True), digest("mse"), digest("mae")]
    assert len({*unlike, digest("mse", loss_weights=[2.0])}) == 5


def test_a_searched_loss_needs_a_metric(backend, prepared):
    space = {"smoothing": hp_choice([0.0, 0.2])}
    with pytest.raises(ConfigError, match='differ in "smoothing" have losses of another kind'):
        search(backend, prepared, smoothed, space, 1, name="s")
    assert not any(trial.visits for trial in load_result(prepared, "s").trials)
    result = search(backend, prepared, smoothed, space, 1, name="s", evaluation_metric="accuracy")
    assert [trial.status for trial in result.trials] == ["completed"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rates", "validation", "message"),
    [([0.1, 0.2], 0.25, "named trial_id"), ([0.1], KFold(2), "all folds of trial 0")],
)
def test_callbacks_may_not_share_a_file(backend, store, tmp_path, rates, validation, message):
    def build(params):
        import keras

        return tiny(params, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "best.keras")])

    with pytest.raises(ConfigError, match=message):
        search(
            backend, store, build, {"lr": hp_choice(rates)}, 1, make_table(), validation=validation
        )
    assert not (tmp_path / "best.keras").exists()


@pytest.mark.slow
def test_a_search_is_extended_unless_a_file_gives_other_weights_or_settings(
    backend, prepared, tmp_path
):
    def build(params):
        import keras

        first, rate = map(float, (tmp_path / "settings").read_text().split())
        layers = [keras.layers.Reshape((4, 1)), keras.layers.LSTM(3), keras.layers.Dropout(rate)]
        model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1, "sigmoid")])
        model.layers[-1].bias.assign([first])
        log = keras.callbacks.CSVLogger(tmp_path / f"{time.time_ns()}.csv")
        return tiny(params, model=model, callbacks=[log])

    def run(settings, epochs):
        (tmp_path / "settings").write_text(settings)
        return search(backend, prepared, build, epochs=epochs, name="s")

    run("0 0.1", 1)
    for settings in ("1 0.1", "0 0.2"):
        with pytest.raises(ConfigError, match=r"builder builds \(for trial 0: model"):
            run(settings, 2)
    result = run("0 0.1", 2)
    assert result.replay(0).count_params() == result.keras().count_params()


@pytest.mark.slow
def test_a_clone_fails_only_for_a_change_that_could_never_apply(backend, prepared):
    def build(params):
        import keras

        last = keras.layers.Dense(1, "sigmoid", kernel_initializer=params["start"])
        layers = [keras.Input((4,)), keras.layers.Dropout(params["dropout"]), last]
        return tiny(params, model=keras.Sequential(layers))

    space = {"start": "glorot_uniform", "dropout": 0.0, "lr": 0.1}
    live = GridSearch(backend, prepared, build, space, 1, verbose=0).start()
    live.result()
    for change in ({"dropout": 0.5}, {"start": "ones"}, {"start": "zeros", "lr": 0.2}):
        live.clone(0, change)
    _, dropping, *idle = live.result().trials
    assert dropping.status == "completed"
    assert all('change of "start" sets only how weights start' in trial.error for trial in idle)


@pytest.mark.slow
def test_a_setting_in_a_models_own_compute_loss_is_found(backend, prepared):
    def build(params):
        import keras

        class Robust(keras.Sequential):
            def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
                return keras.ops.mean(keras.losses.huber(y, y_pred, params["delta"]))

        return tiny(params, model=Robust([keras.Input((4,)), keras.layers.Dense(1)]), loss=None)

    rates = hp_choice([0.1, 0.01])
    assert (
        len(search(backend, prepared, build, {"delta": 1.0, "lr": rates}, 1).get_all_models()) == 2
    )
    with pytest.raises(ConfigError, match='differ in "delta" have'):
        search(backend, prepared, build, {"delta": hp_choice([1.0, 0.01])}, 1)


def test_only_files_that_trials_would_overwrite_count_as_shared():
    import keras

    from cerebro.keras.hooks.callbacks import Callbacks

    saving, logging = keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger
    callbacks = [saving("{epoch}.keras"), saving("{epoch}-{val_loss:.5f}.keras")]
    callbacks += [logging("a.csv"), logging("b.csv", append=True)]
    files = Callbacks(tiny({}, callbacks=callbacks), 1, 1).files
    assert files == ["{epoch}.keras", "a.csv"]
