"""What a Keras trial's score is, and which trials' scores compare."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from cerebro.keras import DataParallel, Estimator
from cerebro.tune import hp_choice
from tests.models import features, make_table, search, tiny
from tests.reference import evaluate, needs_tensorflow

AVERAGE = DataParallel("average")


def penalized(kind=keras.Sequential, **options):
    keras.utils.set_random_seed(1)
    layer = keras.layers.Dense(1, kernel_regularizer="l2", activity_regularizer="l1")
    return tiny({}, model=kind([keras.Input((4,)), layer]), loss="mse", metrics=["mse"], **options)


def test_the_score_has_no_penalty_but_callbacks_see_the_loss_of_fit(backend, prepared):
    def note(model, epoch, logs):
        logs["seen"] = logs["val_loss"]

    result = search(backend, prepared, lambda params: penalized(on_epoch_end=note), epochs=1)
    theirs, history = evaluate(result.keras(), prepared), result.get_history()
    assert history["seen"] == pytest.approx([theirs["loss"]])
    assert history["val_loss"] == [result.best_score] == pytest.approx([theirs["mse"]])
    assert theirs["mse"] < 0.99 * theirs["loss"]


@pytest.mark.slow
def test_a_models_own_loss_has_no_penalty_either(backend, prepared):
    class Own(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return keras.ops.mean((y_pred - y) ** 2) + 5 * sum(self.losses)

    result = search(backend, prepared, lambda params: penalized(Own), epochs=1)
    assert result.best_score == pytest.approx(result.get_history()["val_mse"][-1])


@pytest.mark.slow
def test_a_model_with_only_added_losses_is_scored_by_them(backend, store):
    class Rebuilding(keras.layers.Dense):
        def call(self, inputs):
            outputs = super().call(inputs)
            self.add_loss(keras.ops.mean((outputs - inputs) ** 2))
            return outputs

    def build(params):
        model = keras.Sequential([keras.Input((4,)), Rebuilding(4, kernel_regularizer="l1")])
        return Estimator(model=model, optimizer="sgd", label_columns=[])

    table = make_table().assign(held=[0, 1] * 100)
    result = search(backend, store, build, epochs=1, data=table, validation="held")
    held = table[table["held"] == 1]
    error = np.mean((np.asarray(result.keras()(features(held))) - features(held)) ** 2)
    assert [result.best_score, result.evaluate(held)["value"][0]] == pytest.approx(
        [error] * 2, 1e-5
    )


def tagged_rows():
    """The first four labels of each row are ignored, and so are all of half of the rows."""
    words = np.random.default_rng(0).integers(0, 5, (48, 8))
    labels = np.where((np.arange(8) < 4) | (np.arange(48) < 24)[:, None], -100, words)
    return pd.DataFrame({"features": list(words), "label": list(labels)})


def tagger(**options):
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), keras.layers.Embedding(5, 5)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100)
    return Estimator(model=model, optimizer=keras.optimizers.SGD(0.0), **{"loss": loss} | options)


def own_masked_loss(labels, logits):
    counted = keras.ops.cast(labels != -100, "float32")
    losses = keras.losses.sparse_categorical_crossentropy(labels * counted, logits, True)
    return keras.ops.divide_no_nan(keras.ops.sum(losses * counted), keras.ops.sum(counted))


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"loss": own_masked_loss}, marks=pytest.mark.slow)]
)
def test_batches_with_no_counted_label_change_no_score(backend, store, options):
    table = tagged_rows().assign(held=[0, 1] * 24)
    space = {"batch_size": hp_choice([1, 24])}
    result = search(
        backend, store, lambda p: tagger(**p, **options), space, 1, table, validation="held"
    )
    one, other = result.trials
    assert [one.score, other.score] == pytest.approx([np.log(5)] * 2, 0.02)
    assert (one.score, one.row_set) == (pytest.approx(other.score), other.row_set)


@pytest.mark.slow
@needs_tensorflow
def test_trials_that_count_other_labels_do_not_compare_and_one_with_none_fails(backend, store):
    def build(params):
        if not params["steps"]:
            return tagger()
        start, stop = params["steps"]
        return tagger(
            transformation_fn=lambda rows: rows.map(lambda x, y: (x[start:stop], y[start:stop]))
        )

    space = {"steps": hp_choice([None, (2, 8), (4, 6), (6, 8), (0, 4)])}
    *scored, none = search(backend, store, build, space, 1, tagged_rows()).trials
    sets = [trial.row_set for trial in scored]
    assert (sets[0], len(set(sets))) == (sets[1], 3)
    assert (none.score, none.error[:26]) == (None, "No validation label counts")


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "sets"), [("loss", 2), ("accuracy", 1)])
def test_weights_set_trials_apart_only_if_the_score_has_them(backend, store, metric, sets):
    def build(params):
        units, loss = params["head"]
        layer = keras.layers.Dense(units, "sigmoid" if units == 1 else "softmax")
        options = {"loss": loss, "metrics": ["accuracy"], "sample_weight_column": params["weight"]}
        return tiny({}, model=keras.Sequential([keras.Input((4,)), layer]), **options)

    binary, one_hot = (1, "binary_crossentropy"), (2, "categorical_crossentropy")
    choices = [(binary, None), (binary, "some"), (binary, "zero")]
    choices += [(one_hot, None)] * (metric == "accuracy")
    space = hp_choice([{"head": head, "weight": weight} for head, weight in choices])
    table = make_table().assign(some=np.linspace(0, 2, 200), zero=0.0)
    trials = search(backend, store, build, space, 1, table, evaluation_metric=metric).trials
    assert trials.pop(2).status == "failed"
    assert len({trial.row_set for trial in trials}) == sets


@pytest.mark.slow
def test_a_binary_metric_judges_the_second_of_two_logits(backend, store):
    def build(params):
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        metrics = [keras.metrics.AUC(2000), keras.metrics.Recall(), "accuracy"]
        return tiny({}, model=model, loss=loss, metrics=metrics)

    table = make_table().assign(held=[0, 1] * 100)
    result = search(backend, store, build, epochs=1, data=table, validation="held")
    held = table[table["held"] == 1]
    margins = np.diff(result.keras()(features(held)))[:, 0]
    expected = [roc_auc_score(held["label"], margins), recall_score(held["label"], margins > 0)]
    history, found = result.get_history(), result.evaluate(held).set_index("metric")["value"]
    assert history["val_auc"] + history["val_recall"] == pytest.approx(expected, 1e-3)
    assert [found["auc"], found["recall"]] == pytest.approx(expected, 1e-3)


@pytest.mark.slow
@needs_tensorflow
def test_a_function_that_leaves_the_labels_alone_sets_no_trial_apart(backend, store):
    def build(params):
        function = (
            (lambda rows: rows.map(lambda x, y, w: (2 * x, y, w))) if params["scale"] else None
        )
        return tiny({}, loss="mse", transformation_fn=function, sample_weight_column="weight")

    table = make_table().assign(label=np.linspace(-9, 9, 200), weight=np.linspace(0, 2, 200))
    one, other = search(backend, store, build, {"scale": hp_choice([0, 1])}, 1, table).trials
    assert one.row_set == other.row_set is not None


class Errors(keras.metrics.Metric):
    """The mean label, and the sum of all, in a dict."""

    def __init__(self):
        super().__init__(name="errors")
        self.rows, self.total = self.add_variable((), "zeros"), self.add_variable((), "zeros")

    def update_state(self, labels, outputs, sample_weight=None):
        self.rows.assign(self.rows + keras.ops.sum(keras.ops.ones_like(labels)))
        self.total.assign(self.total + keras.ops.sum(labels))

    def result(self):
        return {"mean": self.total / self.rows, "total": self.total.value}


class Largest(Errors):
    def update_state(self, labels, outputs, sample_weight=None):
        self.total.assign(keras.ops.maximum(self.total, keras.ops.max(labels)))


@pytest.mark.slow
def test_copies_combine_a_dict_of_sums_but_no_maximum_and_hear_their_batches(backend, store):
    class WarmUp(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.optimizer.learning_rate = 0.1

    def build(params):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        options = {"metrics": [{"sums": Errors, "largest": Largest}[params["metric"]]()]}
        options |= {"callbacks": [WarmUp()], "data_parallel": AVERAGE, "batch_size": 2}
        return tiny({"lr": 0.0}, model=model, loss="mse", **options)

    table = pd.DataFrame({"features": np.zeros(200), "label": 5.0})
    space = {"metric": hp_choice(["sums", "largest"])}
    result = search(backend, store, build, space, 1, table, evaluation_metric="mean", mode="min")
    right, refused = result.trials
    assert (right.history["train_mean"], right.history["train_total"]) == ([5], [750])
    assert (right.score, right.history["val_loss"]) == (5, [pytest.approx(0, abs=1e-6)])
    assert 'cannot combine the metric "errors"' in refused.error
    assert result.evaluate(table).set_index("metric")["value"]["total"] == 1000


@pytest.mark.slow
def test_a_logged_score_is_that_of_the_averaged_weights(backend, prepared):
    def build(params):
        def log(model, epoch, logs):
            logs["size"] = float(np.abs(model.get_weights()[0]).sum())

        return tiny({}, optimizer=keras.optimizers.SGD(0.5, use_ema=True), on_epoch_end=log)

    result = search(backend, prepared, build, evaluation_metric="size", mode="max")
    assert result.best_score == np.abs(result.keras().get_weights()[0]).sum()
    assert result.best_score not in result.get_history()["size"]
