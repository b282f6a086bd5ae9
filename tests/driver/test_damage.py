"""Stored files are harmed between runs, and under a running search."""

import os
from pathlib import Path

import pytest

from cerebro.errors import DataError, StoreError
from cerebro.events import HopFinished, TrialRewound
from cerebro.tracking import Logger
from cerebro.tune import load_result
from tests import faults
from tests.linear import assert_same_weights, assert_sequential, linear, native
from tests.models import make_table, search, tiny


class AfterEpoch(Logger):
    def __init__(self, action):
        self.action = action

    def on_epoch_end(self, trial, epoch, logs):
        if epoch == 0:
            self.action()


def interrupt():
    raise KeyboardInterrupt


def files_in(store, pattern):
    return sorted(Path(store.prefix_path).glob(pattern))


@pytest.fixture
def halfway(numpy_backend, prepared, monkeypatch):
    """The checkpoints of a search that was cut short within its second epoch, and at its first."""
    hops = []

    def hear(self, event, state):
        if isinstance(event, HopFinished):
            hops.append(event)
            if event.kind == "train" and state.trials[0].epochs:
                interrupt()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("cerebro.tracking.logger.Loggers.hear", hear)
        search(numpy_backend, prepared, linear, name="s")
    return hops[-1].outcome.checkpoint, hops[-2].outcome.checkpoint


@pytest.mark.parametrize(("harmed", "back_to"), [(1, "epoch"), (2, "start")])
def test_a_trial_goes_back_past_damaged_checkpoints(
    numpy_backend, prepared, halfway, caplog, harmed, back_to
):
    for checkpoint, file in list(zip(halfway, ("variables", "sidecar"), strict=True))[:harmed]:
        path = f"{prepared.runs_path}/s/{getattr(checkpoint, file)}"
        faults.flip(path)
    result = search(numpy_backend, prepared, linear, name="s")
    assert [event.to for event in faults.journalled(prepared, "s", TrialRewound)] == [back_to]
    assert f"{path} is damaged" in caplog.text
    assert_sequential(result, linear, prepared)


@pytest.mark.parametrize(
    ("warm", "build", "file"),
    [
        pytest.param("numpy_backend", linear, "model.npz", id="numpy"),
        pytest.param("backend", tiny, "model.keras", id="keras", marks=pytest.mark.slow),
    ],
)
def test_a_damaged_model_is_named_or_made_from_its_whole_copy(
    request, prepared, caplog, warm, build, file
):
    def load(builder=None):
        return native(load_result(prepared, "s", builder).best_trial)

    trained = native(search(request.getfixturevalue(warm), prepared, build, name="s").best_trial)
    (model,) = files_in(prepared, "runs/s/trials/0/*.model")
    (variables,) = files_in(prepared, "runs/s/trials/0/*.safetensors")
    for path, mended_with in [
        (model / "card.json", []),
        (model / "probe.safetensors", []),
        (model / file, [build]),
        (variables, [build, None]),
    ]:
        whole = faults.flip(path)
        for builder in (build, None):
            caplog.clear()
            if builder in mended_with:
                assert_same_weights(load(builder), trained)
                assert f"{path} is damaged" in caplog.text
            else:
                with pytest.raises(StoreError, match=f"{path} is damaged"):
                    load(builder)
        path.write_bytes(whole)
    (model / "probe.safetensors").unlink()
    with pytest.raises(StoreError, match=r"probe\.safetensors does not exist"):
        load()


def test_rows_that_are_replaced_under_a_search_stop_it_and_cost_it_nothing(prepared, numpy_backend):
    def fit(*loggers):
        return search(uncached, prepared, linear, epochs=4, name="s", loggers=loggers)

    def prepare(seed):
        numpy_backend.prepare_data(prepared, make_table(seed=seed), 0.25)

    with faults.without_memory_cache(numpy_backend) as uncached:
        with pytest.raises(DataError, match=r"part-0000.\.parquet is no longer the file"):
            fit(AfterEpoch(lambda: prepare(1)))
        prepare(0)
        result = fit()
    assert_sequential(result, linear, prepared)


def test_a_cache_that_decays_under_a_search_is_prepared_again_by_the_next_run(store, numpy_backend):
    def fit(name, *loggers):
        options = {"name": name, "loggers": loggers, "visit_order": "fixed"}
        return search(uncached, store, linear, epochs=4, data=make_table(), **options)

    with faults.without_memory_cache(numpy_backend) as uncached:
        unbroken = fit("unbroken")
        (path, _) = files_in(store, "data/*/train_data/*.parquet")
        with pytest.raises(StoreError, match=str(path)):
            fit("s", AfterEpoch(lambda: faults.flip(path, 500)))
        assert_same_weights(native(fit("s").best_trial), native(unbroken.best_trial))


def test_a_finished_search_is_not_returned_for_rows_that_differ_between_their_ends(
    numpy_backend, prepared
):
    table = make_table(6000)
    Path(prepared.train_path, "_cerebro.json").unlink()
    path = Path(prepared.train_path, "part-00000.parquet")
    table.to_parquet(path, compression=None, use_dictionary=False)
    first = search(numpy_backend, prepared, lambda params: linear(params, batch_size=999), name="s")
    os.utime(path)
    again = search(numpy_backend, prepared, lambda params: linear(params, batch_size=999), name="s")
    assert again.trials == first.trials
    table.at[2500, "features"] = table.at[2501, "features"]
    table.to_parquet(path, compression=None, use_dictionary=False)
    with pytest.raises(DataError, match=f"{path} is damaged, or has been replaced"):
        search(numpy_backend, prepared, lambda params: linear(params, batch_size=999), name="s")
