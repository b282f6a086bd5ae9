"""What every framework must do. Another joins by adding a `Subject` to `SUBJECTS`."""

import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from cerebro_numpy import Linear
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from cerebro.cli.main import main
from cerebro.errors import ConfigError, DataError
from cerebro.parallel.settings import DataParallel
from cerebro.storage import LocalStore
from cerebro.training import frameworks
from cerebro.training.evaluation.kept import read_predictions
from cerebro.training.evaluation.samples import Sampler
from cerebro.training.export.interface import describe_network
from cerebro.tune import KFold, PBTSearch, Scorer, hp_choice, hp_loguniform, load_result
from cerebro.tune.result import get_journal
from cerebro.tune.trained import get_artifact
from tests import linear, models, reference
from tests.linear import assert_same_weights, native, native_folds
from tests.models import features, make_table, search
from tests.tables import arrays, partitions, put, rows_in


class Subject(NamedTuple):
    name: str
    build: Callable  # with state in its optimizer and its random numbers
    unseeded: Callable  # that leaves its first weights to Cerebro's seed
    judge: Callable  # trains a trial's model with no hops
    predict: Callable
    needs_builder: bool = False  # to load a stored model


def unseeded_keras(params):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "sigmoid")])
    return models.tiny(params, model=model)


SUBJECTS = [
    Subject(
        "numpy",
        linear.linear,
        lambda params: linear.linear(params, model=Linear()),
        linear.fit_per_partition,
        lambda model, x: model.predict(x),
    ),
    Subject(
        "keras",
        models.stateful,
        unseeded_keras,
        reference.fit_per_partition,
        lambda model, x: np.asarray(model(x)),
    ),
]
if os.environ.get("CEREBRO_TEST_FRAMEWORK") == "torch":  # it has an environment of its own
    from tests.torch import plain

    SUBJECTS = [
        Subject("torch", plain.stateful, plain.unseeded, plain.fit, plain.predict, True),
    ]


@pytest.fixture(scope="module", params=SUBJECTS, ids=lambda subject: subject.name)
def subject(request):
    return request.param


@pytest.fixture(scope="module")
def searched(subject, backend, tmp_path_factory):
    """A finished search of two trials, and its store."""
    store, space = LocalStore(tmp_path_factory.mktemp("store")), {"lr": hp_choice([0.03, 0.001])}
    options = {"name": "two", "evaluation_metric": "accuracy"}
    backend.prepare_data(store, make_table(), 0.25)
    return search(backend, store, subject.build, space, **options), store


def test_hopping_gives_the_weights_of_one_plain_run(subject, searched):
    result, store = searched
    assert [sorted(epoch) for trial in result.trials for epoch in trial.visits] == [[0, 1]] * 4
    for trial in result.trials:
        assert_same_weights(native(trial), subject.judge(subject.build, trial, store))


def test_the_score_is_over_all_validation_rows_and_higher_accuracy_wins(subject, searched):
    result, store = searched
    x, y = arrays(pd.concat(partitions(store.val_path)))
    for trial in result.trials:
        hits = subject.predict(native(trial), x).round()[:, 0] == y
        assert (trial.score, trial.val_rows) == (pytest.approx(hits.mean()), 50)
    assert result.best_trial.score == max(trial.score for trial in result.trials)


def test_a_stored_model_predicts_a_table(subject, searched):
    (result, store), table = searched, make_table(20, seed=3)
    builder = subject.build if subject.needs_builder else None
    predicted = load_result(store, "two", builder).transform(table)
    expected = subject.predict(native(result.best_trial), features(table))[:, 0]
    np.testing.assert_allclose(predicted["label__output"], expected, rtol=1e-5)
    assert predicted["label__class"].tolist() == (expected > 0.5).astype(int).tolist()


def test_a_replay_equals_its_trial(subject, searched):
    result, store = searched
    replayed = load_result(store, "two", subject.build).replay(1)
    assert_same_weights(replayed, native(result.trials[1]))


def test_the_exported_file_is_the_frameworks_own(subject, searched, tmp_path):
    (result, store), suffix = searched, frameworks.named(subject.name).serving.file_suffix
    main(["export", store.prefix_path, "two", "--output", str(tmp_path / f"best{suffix}")])
    stored = Path(store.runs_path).glob(f"two/trials/{result.best_trial.id}/*.model/model{suffix}")
    description = describe_network(get_artifact(result.get_best_model()).signatures)
    release = frameworks.named(subject.name).serving.release_file
    released = [release(file.read_bytes(), description) for file in stored]
    assert [(tmp_path / f"best{suffix}").read_bytes()] == released


def test_a_refit_trains_on_all_rows(subject, searched):
    result, _ = searched
    model, x = result.refit(make_table(), verbose=0), features(make_table(5))
    assert (model.params, len(model.getHistory()["train_loss"])) == (result.best_params, 2)
    assert not np.allclose(*(subject.predict(native(m), x) for m in (model, result.best_trial)))


def test_an_extension_goes_on_from_the_checkpoint(subject, backend, prepared):
    search(backend, prepared, subject.build, epochs=1, name="longer")
    [trial] = search(backend, prepared, subject.build, epochs=2, name="longer").trials
    assert len(trial.visits) == 2
    assert_same_weights(native(trial), subject.judge(subject.build, trial, prepared))


def test_first_weights_follow_the_seed_and_the_trial(subject, backend, prepared):
    def starts(name):
        space = {"lr": 0.0, "n": hp_choice([0, 1])}
        result = search(backend, prepared, subject.unseeded, space, 1, name=name)
        return [native(trial).get_weights()[0].tolist() for trial in result.trials]

    first = starts("once")
    assert first == starts("again")
    assert first[0] != first[1]


def test_a_child_goes_on_from_its_parents_state(subject, backend, prepared):
    space = {"lr": hp_loguniform(-9, -2)}
    options = {"perturbation_interval": 1, "visit_order": "fixed", "verbose": 0}  # so one is copied
    result = PBTSearch(
        backend, prepared, subject.build, space, 3, 3, **options
    ).fit_on_prepared_data()
    child = next(trial for trial in result.trials if trial.parent is not None)
    assert child.history["val_loss"][0] == result.trials[child.parent].history["val_loss"][0]
    assert_same_weights(result.replay(child.id), native(child))


def test_a_data_parallel_trial_learns_from_all_rows(subject, backend, prepared):
    builder = subject.build

    def build(params):
        return builder({"lr": 0.05}, data_parallel=DataParallel("average", sync_every=2))

    trial = search(backend, prepared, build, epochs=3).best_trial
    assert trial.visits == [[0, 1]] * 3
    assert trial.history["val_loss"][-1] < trial.history["val_loss"][0]
    assert len(trial.history["train_accuracy"]) == 3


def test_a_row_filter_leaves_rows_out(subject, backend, prepared):
    builder = subject.build
    result = search(
        backend, prepared, lambda p: builder(p, row_filter=pc.field("label") == 1), epochs=1
    )
    assert result.best_trial.val_rows == pd.concat(partitions(prepared.val_path))["label"].sum()


def test_mistakes_are_named_before_training(subject, backend, store):
    narrow = make_table().assign(features=lambda table: [row[:3] for row in table["features"]])
    with pytest.raises(DataError, match=r'"features" (as float32 )?\(3,\)'):
        search(backend, store, subject.build, data=narrow)
    with pytest.raises(ConfigError, match='is "auc", but the model reports "loss", "accuracy"'):
        search(backend, store, subject.build, data=make_table(), evaluation_metric="auc")


@pytest.mark.slow
def test_each_fold_is_a_plain_run_and_the_model_is_their_average(subject, backend, store, tmp_path):
    table, folds = make_table(180), KFold(3, stratify="label")
    result = search(backend, store, subject.build, data=table, validation=folds)
    [trial], state, x = result.trials, get_journal(result)[1], features(table)
    for number, model in enumerate(native_folds(trial)):
        layout, own = (
            state.layout.of_fold(number),
            SimpleNamespace(train_path=tmp_path / f"{number}"),
        )
        for partition in (0, 1):
            put(own.train_path / f"{partition}.parquet", rows_in(store, layout.train, partition))
        visits = [epoch.trained for epoch in state.trials[0].folds[number].epochs]
        plain = subject.judge(subject.build, SimpleNamespace(params={}, visits=visits), own)
        assert_same_weights(model, plain)
        val_x, val_y = arrays(rows_in(store, layout.val))
        loss = log_loss(val_y, subject.predict(model, val_x))
        assert trial.fold_scores[number] == pytest.approx(loss, rel=1e-4)
    assert (trial.score, trial.val_rows) == (pytest.approx(np.mean(trial.fold_scores)), 180)
    mean = np.mean([subject.predict(model, x) for model in native_folds(trial)], axis=0)
    np.testing.assert_allclose(result.transform(table)["label__output"], mean[:, 0], rtol=1e-5)
    for model in (native(trial), result.replay(0)):
        np.testing.assert_allclose(subject.predict(model, x), mean, rtol=1e-5)

    weighted = linear.reweigh(load_result(store, result.name, subject.build), 5.0, 1.0, 2.0)
    outputs = [subject.predict(model, x) for model in native_folds(trial)]
    mean = np.average(outputs, axis=0, weights=[5, 1, 2])
    np.testing.assert_allclose(weighted.transform(table)["label__output"], mean[:, 0], rtol=1e-5)
    np.testing.assert_allclose(subject.predict(native(weighted), x), mean, rtol=1e-5)
    sample = Sampler(get_artifact(weighted), lambda view: iter([pa.table(table)])).predict(True)
    np.testing.assert_allclose(sample.predicted.outputs, mean, rtol=1e-5)


def test_a_scorer_gets_all_validation_rows_and_the_best_epoch_is_kept(subject, backend, prepared):
    def near(y_true, y_pred):
        assert (y_true.shape, y_pred.shape, y_true.dtype) == ((50,), (50,), "int64")
        return log_loss(y_true, y_pred)

    options = {"evaluation_metric": Scorer(near, "max"), "keep": "best"}  # so an early epoch wins
    result = search(backend, prepared, subject.build, epochs=3, **options)
    [trial], (x, y) = result.trials, arrays(pd.concat(partitions(prepared.val_path)))
    assert trial.history["val_near"] == pytest.approx(trial.history["val_loss"], rel=1e-4)
    assert result.best_score == max(trial.history["val_near"]) > trial.history["val_near"][-1]
    assert near(y, subject.predict(native(trial), x)[:, 0]) == pytest.approx(trial.score, rel=1e-5)
    assert_same_weights(result.replay(0), native(trial))
    scored = result.evaluate(make_table(50, seed=4)).set_index("metric")["value"]
    assert scored["near"] == pytest.approx(scored["loss"], rel=1e-4)


def test_evaluate_and_compare_give_scikit_learns_values(subject, searched):
    (result, store), table = searched, make_table(300, seed=5)
    loaded = load_result(store, "two", subject.build if subject.needs_builder else None)
    found = loaded.evaluate(table).set_index("metric")
    outputs = [subject.predict(native(trial), features(table))[:, 0] for trial in result.trials]
    best, y = outputs[result.best_trial.id], table["label"]
    expected = {"loss": log_loss(y, best), "accuracy": accuracy_score(y, best > 0.5)}
    assert found["value"].to_dict() == pytest.approx(expected, rel=1e-4)
    assert ((found["low"] < found["value"]) & (found["value"] < found["high"])).all()
    assert roc_auc_score(y, best) > 0.5
    (folder, state), (x, _) = get_journal(result), arrays(pd.concat(partitions(store.val_path)))
    kept = read_predictions(folder, state.trials[0].models[0]).predicted.outputs
    np.testing.assert_allclose(kept, subject.predict(native(result.trials[0]), x), rtol=1e-5)
    gap = loaded.compare(0, 1)
    assert gap.difference == pytest.approx(
        result.trials[0].score - result.trials[1].score, abs=1e-6
    )


def test_a_winner_that_has_learnt_nothing_is_said_to_be_no_better_than_a_constant(
    subject, backend, store, caplog
):
    table = make_table().assign(label=([1] + [0] * 9) * 20)
    result = search(backend, store, subject.build, {"lr": 0.0}, 1, data=table)
    train, val = (rows_in(store, get_journal(result)[1].layout.split(s)) for s in ("train", "val"))
    loss = log_loss(val["label"], [train["label"].mean()] * len(val))
    assert f"every row gives {loss:#.4g}" in caplog.text
