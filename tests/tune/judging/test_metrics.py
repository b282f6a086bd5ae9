"""What ranks trials: a `Scorer`, a value that a hook logs, and the best epoch."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from cerebro.errors import ConfigError, SearchFailed
from cerebro.tune import Scorer, hp_choice, load_result
from tests.linear import assert_same_weights, linear, native, validation_loss
from tests.models import make_table, search


def logging(name, values, **overrides):
    def log(model, epoch, logs):
        logs[name] = values[epoch]
        model.notes.setdefault("first", model.get_weights())

    return lambda params: linear(params, on_epoch_end=log, **overrides)


def test_a_scorer_ranks_trials_and_hooks_see_it(numpy_backend, prepared):
    def build(params):
        return linear(params, on_epoch_end=lambda _, __, logs: logs.update(seen=logs["val_auc"]))

    space, auc = {"lr": hp_choice([-0.1, 0.1])}, Scorer(roc_auc_score, "max", "auc")
    result = search(numpy_backend, prepared, build, space, evaluation_metric=auc, name="s")
    assert result.best_params == {"lr": 0.1}
    assert result.get_history()["seen"] == result.get_history()["val_auc"]
    other = Scorer(lambda y, p: 1.0, "max", "auc")
    with pytest.raises(ConfigError, match="the Scorer's function"):
        search(numpy_backend, prepared, build, space, evaluation_metric=other, name="s")
    with pytest.raises(ConfigError, match="needs the search's Scorer"):
        load_result(prepared, "s", build).replay(0)
    assert len(result.refit(make_table(), verbose=0).getHistory()["seen"]) == 2


@pytest.mark.parametrize(
    ("scorer", "error", "message"),
    [
        (lambda: Scorer(f1_score, "max"), SearchFailed, r"y_pred > 0 of logits"),
        (lambda: Scorer(lambda y, p: p, "max"), ConfigError, "must return a number"),
        (lambda: Scorer(roc_auc_score, "max", "accuracy"), ConfigError, "another name"),
        (lambda: Scorer(lambda model, x, y: 0, "max"), ConfigError, r"function of \(y_true"),
        (lambda: Scorer(roc_auc_score, "higher"), ConfigError, '"min", "max"'),
        (lambda: roc_auc_score, ConfigError, "or a Scorer"),
    ],
)
def test_a_scorers_mistakes_are_named(numpy_backend, prepared, scorer, error, message):
    with pytest.raises(error, match=message):
        search(numpy_backend, prepared, linear, evaluation_metric=scorer())


@pytest.mark.parametrize(
    ("logged", "metric"),
    [("val_accuracy", "accuracy"), ("f1", "f1"), ("val_f1", "f1"), ("f1", "val_f1")],
)
def test_the_score_is_what_a_hook_has_logged(numpy_backend, prepared, logged, metric):
    build = logging(logged, [0.2, 0.613])
    result = search(numpy_backend, prepared, build, evaluation_metric=metric, mode="max")
    assert result.best_score == result.get_history()[logged][-1] == 0.613
    with pytest.raises(ConfigError, match="A callback logs"):
        result.compare(0, 0)


def test_a_metric_that_no_hook_logs_is_named(numpy_backend, prepared):
    build = logging("f1_macro", [0])
    with pytest.raises(ConfigError, match='Did you mean "f1_macro"'):
        search(numpy_backend, prepared, build, evaluation_metric="f1macro", mode="max")


def test_restored_weights_get_the_score_that_was_logged_for_them(numpy_backend, prepared):
    def restore(model):
        model.weights = model.notes["first"]

    build = logging("f1", [0.9, 0.1], on_train_end=restore)
    assert (
        search(numpy_backend, prepared, build, evaluation_metric="f1", mode="max").best_score == 0.9
    )


def test_weights_of_no_epoch_get_a_score_of_their_own_or_none(numpy_backend, prepared):
    def build(params):
        def log(model, epoch, logs):
            logs["size"] = {"bias": float(model.weights[1][0]) / model.notes.get("divisor", 1)}

        def replace(model):
            model.weights[1], model.notes["divisor"] = np.float32([7]), params["divisor"]

        return linear(params, on_epoch_end=log, on_train_end=replace)

    space, options = {"divisor": hp_choice([1, 0])}, {"evaluation_metric": "size_bias"}
    result = search(numpy_backend, prepared, build, space, mode="max", **options)
    scored, unscored = result.trials
    assert (result.best_trial.id, scored.score, len(scored.history["size_bias"])) == (0, 7, 2)
    assert (np.isnan(unscored.score), native(unscored).weights[1]) == (True, [7])


def test_no_hook_cuts_a_refit_short_or_takes_it_back(numpy_backend, prepared, tmp_path):
    def build(params):
        def stop(model, epoch, logs):
            model.notes.setdefault("first", model.get_weights())
            if (tmp_path / "refitting").exists():
                model.stop_training = True
                restore(model)

        def restore(model):
            if (tmp_path / "refitting").exists():
                model.weights = list(model.notes["first"])

        return linear(params, on_epoch_end=stop, on_train_end=restore)

    result = search(numpy_backend, prepared, build, epochs=3, visit_order="fixed")
    left_alone = result.refit(make_table(), verbose=0, name="alone")
    (tmp_path / "refitting").touch()
    assert_same_weights(native(result.refit(make_table(), verbose=0)), native(left_alone))


@pytest.mark.parametrize("checkpoint_every", ["hop", "epoch"])
def test_the_best_epochs_model_is_kept_through_an_extension_and_refitted(
    numpy_backend, prepared, tmp_path, checkpoint_every
):
    def end(model):
        (tmp_path / "ended").write_text(str(validation_loss(model, prepared)))
        model.weights = [0 * weight for weight in model.weights]

    build = logging("f1", [0.1, 0.807, 0.74, 0.5], on_train_end=end)
    options = {"evaluation_metric": "f1", "mode": "max", "keep": "best", "name": "s"}
    options |= {"visit_order": "fixed", "checkpoint_every": checkpoint_every}
    short = search(numpy_backend, prepared, linear, visit_order="fixed")
    for epochs in (3, 4):
        result = search(numpy_backend, prepared, build, epochs=epochs, **options)
        assert (result.best_score, result.to_pandas()["best_epoch"][0]) == (0.807, 2)
        assert_same_weights(native(result.best_trial), native(short.best_trial))
        last = result.get_history()["val_loss"][epochs - 1]
        assert float((tmp_path / "ended").read_text()) == pytest.approx(last, rel=1e-5)
    assert len(result.refit(make_table(), verbose=0).getHistory()["train_loss"]) == 2
