import itertools
import shutil

import keras
import pytest

from cerebro.backend import LocalBackend
from cerebro.errors import CerebroError, ConfigError, DataError, SearchFailed
from cerebro.keras import Estimator
from cerebro.tune import (
    ASHASearch,
    GridSearch,
    PBTSearch,
    RandomSearch,
    hp_choice,
    hp_loguniform,
    hp_quniform,
    load_result,
)
from tests.linear import (
    assert_same_weights,
    assert_sequential,
    decaying,
    fit_with_hooks,
    linear,
    native,
    validation_loss,
)
from tests.models import make_table, search, tiny
from tests.reference import fit_once

QUIET = {"shuffle": False, "verbose": 0}


def test_a_fixed_order_repeats_exactly_under_one_seed(backend, store):
    def build(params):
        layers = [keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
        return Estimator(model=keras.Sequential(layers), optimizer=params["optimizer"], loss="mse")

    space = {"optimizer": keras.optimizers.Adam(0.1), "x": hp_quniform(1, 99, 1)}
    first, second, other = (
        RandomSearch(backend, store, build, space, 2, 3, visit_order="fixed", seed=seed).fit(
            make_table()
        )
        for seed in (5, 5, 6)
    )
    assert first.name != second.name
    assert first.trials == second.trials
    for one, again in zip(first.trials, second.trials, strict=True):
        assert_same_weights(one.keras(), again.keras())
    assert len({trial.score for trial in first.trials + other.trials}) == 4


def test_a_promoted_trial_equals_an_unbroken_run(numpy_backend, prepared):
    space = {"lr": hp_loguniform(low=0.01, high=1)}
    asha = ASHASearch(numpy_backend, prepared, decaying, space, 4, 4, reduction_factor=2, **QUIET)
    result = asha.fit_on_prepared_data()
    ends = {(len(trial.visits), trial.status) for trial in result.trials}
    assert (
        {(1, "stopped"), (4, "completed")}
        <= ends
        <= {(1, "stopped"), (2, "stopped"), (4, "completed")}
    )
    for trial in result.trials:
        assert_same_weights(native(trial), fit_with_hooks(decaying, trial, prepared))


@pytest.mark.slow
def test_pbt_children_continue_their_parents_in_the_same_shape(backend, prepared):
    def build(params):
        layers = [keras.Input((4,)), keras.layers.Dense(params["width"]), keras.layers.Dense(1)]
        optimizer = keras.optimizers.Adam(params["lr"])
        return Estimator(model=keras.Sequential(layers), optimizer=optimizer, loss="mse")

    space = {"lr": hp_loguniform(low=1e-3, high=1e-1), "width": hp_quniform(2, 30, 1)}
    options = {"resample_probability": 0, "visit_order": "fixed", **QUIET}
    result = PBTSearch(backend, prepared, build, space, 2, 3, **options).fit_on_prepared_data()
    children = [trial for trial in result.trials if trial.parent is not None]
    assert len(children) == 2
    for child in children:
        parent = result.trials[child.parent]
        assert child.params["width"] == parent.params["width"]
        assert child.params["lr"] != parent.params["lr"]
        assert child.history["val_loss"][0] == parent.history["val_loss"][0]
        optimizer = child.keras().optimizer
        assert float(optimizer.learning_rate) == pytest.approx(child.params["lr"])
        assert int(optimizer.iterations) == 6 * len(child.visits)
    assert_same_weights(result.replay(children[-1].id), children[-1].keras())


def test_a_budget_ends_the_search_with_scored_models(numpy_backend, prepared):
    search(numpy_backend, prepared, linear, epochs=1)  # so that the budget is not spent on starting
    result = search(numpy_backend, prepared, linear, epochs=10**6, time_budget_s=1.5)
    trial = result.best_trial
    assert (result.status, trial.status) == ("stopped", "stopped")
    assert trial.score == pytest.approx(validation_loss(native(trial), prepared), rel=1e-5)


def test_a_named_search_is_returned_extends_and_refuses_changes(numpy_backend, prepared, tmp_path):
    def build(params):
        def finish(model):  # an extension must go on from the weights before this
            model.weights = [weight / 2 for weight in model.weights]
            with (tmp_path / "ends").open("a") as file:
                file.write(".")

        return linear(params, on_train_end=finish)

    def fit(models, epochs, builder=build, high=1, **options):
        space = {"lr": hp_loguniform(low=0.01, high=high)}
        options = {"name": "s", **QUIET, **options}
        random = RandomSearch(numpy_backend, prepared, builder, space, models, epochs, **options)
        return random.fit_on_prepared_data()

    first = fit(1, 1)
    again = fit(1, 1)
    assert (again.trials, again._state.runs) == (first.trials, 1)
    extended = fit(2, 3)
    assert (tmp_path / "ends").read_text() == "..."
    assert extended.trials[0].visits[:1] == first.trials[0].visits
    for trial in extended.trials:
        assert_same_weights(native(trial), fit_with_hooks(build, trial, prepared))
    for change, message in [
        ({"seed": 1}, r"seed \(was 0, now 1\)"),
        ({"high": 2}, r'the search space \("lr"\)'),
        ({"builder": linear}, "the builder's code"),
        ({"feature_columns": ["label"]}, "feature_columns"),
    ]:
        with pytest.raises(ConfigError, match=f"differs from it in {message}.*another name"):
            fit(2, 3, **change)
    with pytest.raises(ConfigError, match=r"num_epochs .* can only be raised"):
        fit(2, 2)
    numpy_backend.prepare_data(prepared, make_table(seed=1), 0.25)
    with pytest.raises(ConfigError, match="differs from it in the data"):
        fit(2, 3)
    assert load_result(prepared, "s").trials == extended.trials


@pytest.mark.slow
def test_an_extension_goes_on_from_the_weights_before_keras_averaged_them(
    backend, prepared, tmp_path
):
    def build(params):
        def note(logs):
            with (tmp_path / "ends").open("a") as file:
                file.write(".")

        optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)
        callbacks = [keras.callbacks.LambdaCallback(on_train_end=note)]
        return tiny(params, optimizer=optimizer, callbacks=callbacks)

    search(backend, prepared, build, epochs=1, name="s")
    trial = search(backend, prepared, build, epochs=3, name="s").best_trial
    assert (tmp_path / "ends").read_text() == ".."
    assert_same_weights(trial.keras(), fit_once(build, trial, prepared, 3)[0])


@pytest.mark.slow
def test_trials_that_a_later_run_cannot_take_up_are_kept_for_one_that_can(
    backend, prepared, tmp_path
):
    file = tmp_path / "width"

    def build(params):
        width = int(file.read_text()) if params["n"] == 2 else 1  # which is no witness
        layers = [keras.layers.Dense(width), keras.layers.Dense(1, "sigmoid")]
        return tiny(params, model=keras.Sequential([keras.Input((4,)), *layers]))

    def fit(epochs):
        return search(
            backend, prepared, build, {"n": hp_choice(range(3))}, epochs, name="s"
        ).trials[2]

    file.write_text("2")
    first = fit(1)
    for content, cause in [("3", "variables of shapes"), ("wide", "in build.*invalid literal")]:
        file.write_text(content)
        with pytest.raises(CerebroError, match=f"(?s)Trial 2 trained in an earlier run.*{cause}"):
            fit(2)
    file.write_text("2")
    assert fit(2).history["val_loss"][:1] == first.history["val_loss"]
    file.write_text("3")
    shutil.rmtree(f"{prepared.runs_path}/s/trials/2")
    assert fit(3).keras().layers[0].units == 3


def test_when_all_fail_the_first_cause_is_shown_and_the_name_is_free(
    numpy_backend, prepared, tmp_path
):
    def build(params):
        (tmp_path / f"built-{params['n']}").touch()
        return linear(params["missing"])

    with pytest.raises(
        SearchFailed, match=r"(?s)No trial succeeded.*in build.*KeyError: 'missing'"
    ):
        search(numpy_backend, prepared, build, {"n": hp_choice(range(100))}, name="s")
    assert 5 <= len(list(tmp_path.glob("built-*"))) <= 6
    with pytest.raises(ConfigError, match='evaluation_metric is "auc"'):
        search(numpy_backend, prepared, linear, name="s", evaluation_metric="auc")
    assert_sequential(search(numpy_backend, prepared, linear, name="s"), linear, prepared)


def test_a_bug_anywhere_in_the_users_code_fails_one_trial_once(backend, prepared, tmp_path):
    def build(params):
        def fail(*_):
            with (tmp_path / params["where"]).open("a") as file:
                file.write(".")
            raise SystemExit(f"bug in {params['where']}")

        return tiny(params, **({params["where"]: fail} if params["where"] else {}))

    places = ["loss", "on_epoch_end", "transformation_fn"]
    result = search(backend, prepared, build, {"where": hp_choice([*places, ""])})
    assert result.best_trial.id == 3
    for place, trial in zip(places, result.trials, strict=False):
        assert f"bug in {place}" in trial.error
        assert "in fail" in trial.error
        assert (tmp_path / place).read_text() == "."


def test_a_builder_can_start_from_a_stored_model(backend, prepared):
    first = search(backend, prepared, tiny, name="first")

    def build(params):
        return tiny({"lr": 0.0}, model=load_result(prepared, "first").keras())

    assert_same_weights(search(backend, prepared, build).keras(), first.keras())


def test_only_the_latest_checkpoint_and_the_model_are_kept(numpy_backend, prepared):
    search(numpy_backend, prepared, linear, epochs=5, name="s")
    files = prepared.files(f"{prepared.runs_path}/s/trials")
    kinds = itertools.groupby(sorted(file.rpartition(".")[2] for file in files))
    counts = {kind: len(list(group)) for kind, group in kinds}
    assert counts == {"json": 1, "npz": 1, "safetensors": 3, "sidecar": 2}  # with predictions


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backend": "spark"}, "backend must be"),
        ({"store": 3}, "store must be"),
        ({"estimator_gen_fn": lambda: None}, "takes a dict of parameters"),
        ({"num_epochs": 0}, "num_epochs must be an integer of at least 1; got 0"),
        ({"validation": 25}, "fraction above 0 and below 1"),
        ({"mode": "maximum"}, 'one of "min", "max"'),
        ({"feature_columns": []}, "at least one column"),
        ({"feature_columns": {"a", "b"}}, "list of column names"),
        ({"loggers": [print]}, "cerebro.tracking.Logger"),
        ({"time_budget_s": -1}, "above 0"),
        ({"name": "../up"}, "name is up to"),
    ],
)
def test_bad_arguments_are_refused_at_once(store, change, message):
    arguments = {"backend": LocalBackend(1), "store": store, "estimator_gen_fn": linear}
    with pytest.raises(ConfigError, match=message):
        GridSearch(**{**arguments, "search_space": {}, "num_epochs": 1, **change})


def test_a_misspelt_option_is_not_ignored(store):
    with pytest.raises(TypeError, match=r'no argument "sead". Did you mean "seed"'):
        GridSearch(LocalBackend(1), store, linear, {}, 1, sead=1)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ({"metric": "mae"}, 'Did you mean "evaluation_metric"'),
        ({"batch_size": 8}, "Give it to the Estimator"),
        ({"validation": make_table()}, r"got a DataFrame, which fit takes as validation_data"),
    ],
)
def test_a_habit_from_keras_is_pointed_to_its_place(store, slip, message):
    with pytest.raises((TypeError, ConfigError), match=message):
        GridSearch(LocalBackend(), store, linear, {}, 1, **slip)


def test_what_is_not_a_table_is_refused(numpy_backend, store):
    with pytest.raises(DataError, match="got list"):
        search(numpy_backend, store, linear, data=[1, 2])
    with pytest.raises(DataError, match=r"no rows of Parquet.*prepare_data"):
        search(numpy_backend, store, linear)
