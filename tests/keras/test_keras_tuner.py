"""Models that were written for KerasTuner, and builders that return a compiled model."""

import keras
import keras_tuner
import pytest
from keras import layers

from cerebro.errors import ConfigError
from cerebro.keras import DataParallel, from_keras_tuner
from cerebro.space.tree import Space
from cerebro.training.estimator import unused_params
from cerebro.tune import GridSearch, RandomSearch, load_result
from cerebro.usercode.digest import Digest
from tests.models import make_table, search
from tests.reference import assert_sequential


def network(*widths, lr=0.1):
    keras.utils.set_random_seed(1)
    hidden = [layers.Dense(width, "relu") for width in widths]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(lr), "binary_crossentropy")
    return model


def grid_of(ask):
    """The parameters of each point, for a function that only asks for them."""
    model = network()
    space = Space(from_keras_tuner(lambda hp: (ask(hp), model)[1])[1])
    return [space.params(point) for point in space.grid()]


def deep(hp):
    widths = [hp.Choice(f"units_{n}", [2, 3]) for n in range(hp.Int("layers", 0, 2))]
    return network(*widths, lr=hp.Float("lr", 1e-3, 1e-1, sampling="log"))


@pytest.mark.parametrize(
    ("ask", "values"),
    [
        (lambda hp: hp.Int("x", 32, 128, step=32), [32, 64, 96, 128]),
        (lambda hp: hp.Int("x", 1, 8, step=3), [1, 4, 7]),
        (lambda hp: hp.Int("x", 2, 20, step=3, sampling="log"), [2, 6, 18]),
        (lambda hp: hp.Int("x", 2, 4, sampling="log"), [2, 3, 4]),
        (lambda hp: hp.Int("x", 2, 4, sampling="reverse_log"), [2, 3, 4]),
        (lambda hp: hp.Float("x", 0, 0.3, step=0.1), [0.0, 0.1, 0.2, 0.3]),
        (lambda hp: hp.Float("x", 0, 2, step=1), [0.0, 1.0, 2.0]),
        (lambda hp: hp.Float("x", 0.5, 0.5), [0.5]),
        (lambda hp: hp.Boolean("x"), [True, False]),
        (lambda hp: hp.Choice("x", ["a", "b"]), ["a", "b"]),
        (lambda hp: hp.Fixed("x", "a"), ["a"]),
    ],
)
def test_each_kind_of_hyperparameter_keeps_its_values_and_their_type(ask, values):
    assert repr([params["x"] for params in grid_of(ask)]) == repr(values)


@pytest.mark.parametrize("sampling", ["linear", "log", "reverse_log"])
def test_a_range_keeps_its_scale(sampling):
    model, theirs = network(), keras_tuner.HyperParameters()
    theirs.Float("x", 0.01, 1, sampling=sampling)
    ours = from_keras_tuner(lambda hp: (hp.Float("x", 0.01, 1, sampling=sampling), model)[1])[1]
    for unit in (0.1, 0.5, 0.9):
        assert ours["x"].at(unit) == pytest.approx(theirs.space[0].prob_to_value(unit), rel=1e-5)


def test_a_parameter_in_a_loop_or_an_if_exists_only_where_it_is_used():
    def ask(hp):
        for n in range(hp.Int("layers", 1, 2)):
            if hp.Boolean(f"drop_{n}"):
                hp.Choice(f"rate_{n}", [0.1, 0.2])

    grid = grid_of(ask)
    assert len(grid) == 3 + 3 * 3
    for params in grid:
        hp = keras_tuner.HyperParameters()
        hp.values.update(params)
        ask(hp)
        assert hp.values == params
        assert {each.name for each in hp.space} == params.keys()


def test_conditional_scopes_may_nest_and_give_one_name_two_ranges():
    def ask(hp):
        kind = hp.Choice("kind", ["mlp", "cnn"])
        with hp.conditional_scope("kind", ["mlp"]):
            hp.Choice("size", [8, 16])
            hp.Fixed("bias", 1, parent_name="size", parent_values=[16])
        with hp.conditional_scope("kind", "cnn"), hp.name_scope("conv"):
            if kind == "cnn":
                hp.Choice("kernel", [3, 5])
        hp.Fixed("size", 1, parent_name="kind", parent_values="cnn")

    assert grid_of(ask) == [
        {"kind": "mlp", "size": 8},
        {"kind": "mlp", "size": 16, "bias": 1},
        {"kind": "cnn", "size": 1, "conv/kernel": 3},
        {"kind": "cnn", "size": 1, "conv/kernel": 5},
    ]


def test_a_loop_within_a_scope_and_an_if_on_a_stepped_float_are_followed():
    def ask(hp):
        hp.Boolean("deep")
        with hp.conditional_scope("deep", [True]):
            for n in range(hp.Int("layers", 1, 2) or 0):
                hp.Int(f"units_{n}", 1, 2)
        if hp.Float("dropout", 0, 0.5, step=0.1) > 0:
            hp.Choice("kind", ["a", "b"])

    assert len(grid_of(ask)) == (1 + 2 + 4) * (1 + 5 * 2)


def test_a_parameter_that_needs_two_others_is_found_and_always_drawn():
    def ask(hp):
        a, b = hp.Boolean("a"), hp.Boolean("b")
        if a and b:
            hp.Choice("c", [1, 2])

    assert [list(params) for params in grid_of(ask)] == [["a", "b", "c"]] * 8


def test_builds_that_raise_are_passed_over_unless_all_do():
    def ask(hp):
        if hp.Choice("x", [1, 2]) == 1:
            raise keras_tuner.errors.FailedTrialError("too small")

    assert grid_of(ask) == [{"x": 1}, {"x": 2}]
    with pytest.raises(ZeroDivisionError):
        grid_of(lambda hp: 1 / 0)


def test_a_parameter_that_one_value_brings_is_found_or_else_gets_no_default():
    model = network()

    def ask(hp):
        x = hp.Int("x", 0, 10**6)
        if x == 10**6:
            hp.Int("rare", 1, 9)
        if x == 4999:
            hp.Int("hidden", 1, 9)
        return model

    build, space = from_keras_tuner(ask)
    assert list(space) == ["x", "rare"]
    assert [unused_params(build({"x": x, "rare": 2, "own": 1})) for x in (10**6, 0)] == [
        set(),
        {"rare"},
    ]
    with pytest.raises(ConfigError, match='asks for "hidden", which the space lacks'):
        build({"x": 4999, "rare": 2})


class Tuned(keras_tuner.HyperModel):
    def build(self, hp):
        return network(hp.Choice("units", [2, 3]))

    def fit(self, hp, model, *args, **kwargs):
        return model.fit(*args, batch_size=hp.Choice("batch", [8, 64]), **kwargs)


def test_a_hypermodels_fit_gives_the_batch_size_and_keeps_the_callbacks():
    stopping = keras.callbacks.EarlyStopping()
    build, space = from_keras_tuner(Tuned(), callbacks=[stopping])
    estimator = build({"units": 3, "batch": 64})
    assert list(space) == ["units", "batch"]
    assert (estimator.batch_size, estimator.callbacks) == (64, [stopping])
    assert "fit" not in vars(estimator.model)


def test_finding_the_space_leaves_the_hypermodel_and_the_options_as_they_were():
    class Keeping(Tuned):
        def fit(self, hp, model, images, labels, validation_data, callbacks):
            self.model = model
            callbacks.append(keras.callbacks.EarlyStopping(patience=hp.Int("patience", 1, 2)))
            return model.fit(images, labels, validation_data=validation_data, callbacks=callbacks)

    source, callbacks = Keeping(), [keras.callbacks.TerminateOnNaN()]
    build, _ = from_keras_tuner(source, callbacks=callbacks)
    assert not hasattr(source, "model")
    assert len(build({"units": 2, "patience": 2}).callbacks) == len(callbacks) + 1 == 2


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda _, hp, model, x, y: model.fit(x / 255, y), "cannot be followed"),
        (lambda _, hp, model, x, y: model.fit(x, y, shuffle=hp.Boolean("s")), 'sets "shuffle"'),
        (lambda _, hp, model, x, y: model.fit(x, x), 'sets "y"'),
        (lambda _, hp, model, x, y, w: model.fit(x, y, sample_weight=w), 'sets "sample_weight"'),
        (
            lambda _, hp, model: (model.fit(), model.weights[-1].assign([1]))[0],
            "changes the weights",
        ),
        (lambda _, hp, model, **kwargs: 0.5, "does not return one call"),
    ],
)
def test_a_fit_that_does_more_is_refused(fit, message):
    with pytest.raises(ConfigError, match=f"Own.fit {message}"):
        from_keras_tuner(type("Own", (Tuned,), {"fit": fit})())


def test_mistaken_arguments_are_refused():
    with pytest.raises(ConfigError, match="an instance of a HyperModel"):
        from_keras_tuner(Tuned)
    with pytest.raises(TypeError, match=r'no option "batchsize".*"batch_size"'):
        from_keras_tuner(deep, batchsize=3)
    with pytest.raises(ConfigError, match="not compiled"):
        from_keras_tuner(lambda hp: keras.Sequential([layers.Dense(1)]))


def test_the_fingerprint_follows_the_model_and_the_options():
    def digest(source, **options):
        return Digest(from_keras_tuner(source, **options)).text

    assert digest(Tuned()) == digest(Tuned()) != digest(Tuned(), class_weight={0: 1, 1: 2})
    assert digest(lambda hp: network(2)) != digest(lambda hp: network(3))


@pytest.mark.slow
def test_a_search_trains_each_trial_as_plain_keras_would(backend, prepared):
    build, space = from_keras_tuner(deep, batch_size=16)
    options = {"shuffle": False, "verbose": 0, "name": "s"}
    result = RandomSearch(backend, prepared, build, space, 3, 1, **options).fit_on_prepared_data()
    for trial in result.trials:
        assert len(trial.keras().layers) - 1 == trial.params["layers"] == len(trial.params) - 2
    assert_sequential(result, build, prepared)
    assert load_result(prepared, "s").best_params == result.best_params


@pytest.mark.slow
def test_a_trial_reports_only_the_parameters_that_its_model_asked_for(backend, prepared):
    def wide_if_both(hp):
        a, b = hp.Boolean("a"), hp.Boolean("b")
        return network(hp.Choice("width", [3, 4])) if a and b else network()

    build, space = from_keras_tuner(wide_if_both)
    space |= {"a": True, "width": 4}
    result = GridSearch(
        backend, prepared, build, space, 1, verbose=0, name="s"
    ).fit_on_prepared_data()
    used = [{"a": True, "b": True, "width": 4}, {"a": True, "b": False}]
    for each in (result, load_result(prepared, "s", build)):
        assert [trial.params for trial in each.trials] == used
        assert each.best_params in used


@pytest.mark.slow
def test_a_builder_may_return_a_compiled_model(backend, store):
    table = make_table()
    result = search(backend, store, lambda params: network(2), data=table)
    model = result.refit(table, data_parallel=DataParallel("average"), verbose=0)
    assert result.keras().count_params() == model.keras().count_params() == 13
    with pytest.raises(ConfigError, match="returned Sequential uncompiled"):
        search(backend, store, lambda params: keras.Sequential([layers.Dense(1)]), data=table)
