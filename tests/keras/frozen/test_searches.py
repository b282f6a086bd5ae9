"""Whole searches on a frozen base: what they store, and what they give back."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from cerebro.backend import LocalBackend
from cerebro.errors import StoreError
from cerebro.jobs.reports import summarize_search
from cerebro.keras import DataParallel
from cerebro.tune import GridSearch, hp_choice, load_result
from cerebro.tune.result import get_journal
from cerebro.tune.trained import get_artifact
from tests import faults
from tests.keras.frozen.hopping import WIDE, base, dense, headed
from tests.models import features, make_table, search
from tests.reference import assert_same_weights, assert_sequential, fit_per_partition

BASE_BYTES = 2 * 4 * WIDE**2
SPACE = {"lr": hp_choice([0.1, 0.01, 0.001])}


def build(params, **options):
    keras.utils.set_random_seed(1)
    optimizer = keras.optimizers.SGD(params["lr"], momentum=0.5)
    return headed(base(), optimizer=optimizer, **options)


def thaw(model, epoch, logs):
    model.get_layer("base").get_layer("base2").trainable = True


def stored_bytes(store, name):
    return sum(f.stat().st_size for f in Path(store.runs_path, name).rglob("*") if f.is_file())


def test_the_base_is_stored_once_and_every_model_comes_back_whole(
    backend, prepared, tmp_path, capsys
):
    result = search(backend, prepared, build, SPACE, name="kept", verbose=1)
    size, best = stored_bytes(prepared, "kept"), result.best_trial

    assert capsys.readouterr().out.count('those up to "base2" run once for each row') == 1
    assert BASE_BYTES < size < 1.5 * BASE_BYTES
    plain = fit_per_partition(build, best, prepared)
    for ours, theirs in zip(best.keras().get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert_same_weights(result.replay(best.id), best.keras())
    assert_same_weights(load_result(prepared, "kept").keras(), best.keras())
    path = shutil.copy(summarize_search(*get_journal(result))["model_path"], tmp_path)
    artifact = get_artifact(result.get_best_model())
    shutil.rmtree(prepared.runs_path)
    assert_same_weights(keras.saving.load_model(path), best.keras())
    assert sum(weight.nbytes for weight in artifact.members[0].read_weights()) > BASE_BYTES


@pytest.mark.slow
def test_without_kept_outputs_a_trial_has_the_bits_of_fit(backend, prepared):
    result = search(backend, prepared, lambda p: build(p, cache_frozen=False), SPACE, name="s")

    assert_sequential(result, build, prepared)
    assert stored_bytes(prepared, "s") < 1.5 * BASE_BYTES


@pytest.mark.slow
def test_a_thaw_a_kill_and_an_extension_leave_the_weights_of_an_unbroken_run(prepared, tmp_path):
    def thawing(params):
        def after(model, epoch, logs):
            if epoch == 1 and not (tmp_path / "struck").exists():
                (tmp_path / "struck").touch()
                faults.kill()
            thaw(model, epoch, logs)

        return build(params, on_epoch_end=after)

    with LocalBackend(2) as backend:
        for epochs in (2, 3):
            result = search(backend, prepared, thawing, {"lr": 0.1}, epochs, name="s", shuffle=True)

    assert (tmp_path / "struck").exists()
    assert_same_weights(result.replay(0), result.keras())
    first, trained = (m.get_weights() for m in (build({"lr": 0.1}).model, result.keras()))
    assert [np.array_equal(*pair) for pair in zip(first, trained, strict=True)][:6:2] == [
        True,
        True,
        False,
    ]


@pytest.mark.slow
def test_a_clone_takes_its_parents_base_though_its_builder_draws_another(backend, prepared):
    def unseeded(params):
        drawn = [dense(None) for _ in range(3)]
        return headed(*drawn, optimizer=keras.optimizers.SGD(params["lr"]))

    live = GridSearch(backend, prepared, unseeded, {"lr": hp_choice([0.1, 0.01])}, 1, verbose=0)
    handle = live.start()
    handle.result()
    handle.clone(0, {"lr": 0.05}, epochs=2)
    result = handle.result()

    parent, other, clone = (trial.keras().get_weights()[2] for trial in result.trials)
    np.testing.assert_array_equal(clone, parent)
    assert not np.array_equal(other, parent)
    assert_same_weights(result.replay(2), result.trials[2].keras())


@pytest.mark.slow
def test_a_data_parallel_trial_leaves_the_base_as_it_is(backend, prepared):
    def parallel(params):
        return build(params, data_parallel=DataParallel("average", sync_every=2))

    result = search(backend, prepared, parallel, {"lr": 0.1}, name="s")

    np.testing.assert_array_equal(result.keras().get_weights()[2], base().get_weights()[2])
    assert stored_bytes(prepared, "s") < 1.5 * BASE_BYTES


@pytest.mark.slow
def test_a_damaged_frozen_weight_is_named_or_taken_from_the_builder(backend, prepared):
    rows, result = features(make_table(5)), search(backend, prepared, build, {"lr": 0.1}, name="s")
    expected = result.keras()(rows)
    largest = max(Path(prepared.runs_path, "s", "frozen").iterdir(), key=lambda f: f.stat().st_size)
    faults.flip(largest)

    with pytest.raises(StoreError, match=largest.name):
        load_result(prepared, "s").keras()
    np.testing.assert_array_equal(load_result(prepared, "s", build).keras()(rows), expected)


@pytest.mark.slow
def test_short_epochs_train_on_the_kept_outputs_of_their_own_rows(backend, prepared):
    result = search(backend, prepared, build, {"lr": 0.1}, 4, epochs_per_pass=3)
    plain = fit_per_partition(build, result.best_trial, prepared, epochs_per_pass=3)
    for ours, theirs in zip(result.keras().get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert_same_weights(result.replay(0), result.keras())
