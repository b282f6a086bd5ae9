"""Each searcher, steering and the ways to train again, judged by a plain loop."""

import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from torch import nn

from cerebro.backend import DaskBackend
from cerebro.torch import DataParallel
from cerebro.tracking import Logger
from cerebro.tune import (
    GridSearch,
    PBTSearch,
    RandomSearch,
    TPESearch,
    hp_choice,
    hp_loguniform,
    load_result,
    train,
)
from tests import linear
from tests.backend.dask_clusters import dask_frame
from tests.faults import wait_until
from tests.linear import assert_same_weights, native
from tests.models import features, make_table, search
from tests.tables import partitions
from tests.torch import plain
from tests.torch.plain import Net, make_estimator, network, stateful

RATES = {"lr": hp_choice([0.03, 0.003])}
QUIET = {"shuffle": False, "verbose": 0}


def scheduled(params):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), params["lr"])
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    options = {"lr_scheduler": decay, "scheduler_interval": "step", "accumulate_grad_batches": 3}
    return make_estimator(model, params, optimizer=optimizer, **options)


def assert_sequential(result, store):
    assert result.trials
    for trial in result.trials:
        assert_same_weights(trial.torch(), plain.fit(scheduled, trial, store))


@pytest.mark.parametrize("searcher", [RandomSearch, TPESearch])
def test_drawn_trials_equal_a_plain_loop(backend, prepared, searcher):
    space = {"lr": hp_loguniform(low=1e-3, high=1e-1)}
    result = searcher(backend, prepared, scheduled, space, 5, 2, **QUIET).fit_on_prepared_data()
    assert len({trial.params["lr"] for trial in result.trials}) == 5
    assert_sequential(result, prepared)


def test_pbt_keeps_the_widths_that_its_copies_inherit(backend, prepared):
    def build(params):
        width = params["width"]
        return make_estimator(Net(nn.Linear(4, width), nn.Linear(width, 1), nn.Sigmoid()), params)

    space = {"lr": hp_loguniform(low=1e-4, high=1e-1), "width": hp_choice([2, 3, 4])}
    options = {"perturbation_interval": 1, "resample_probability": 1, "visit_order": "fixed"}
    result = PBTSearch(backend, prepared, build, space, 4, 4, **options, **QUIET)
    trials = result.fit_on_prepared_data().trials
    copies = [(trial, trials[trial.parent]) for trial in trials if trial.parent is not None]
    assert copies
    for copy, parent in copies:
        assert (copy.error, copy.params["width"]) == (None, parent.params["width"])
        assert copy.params["lr"] != parent.params["lr"]


def test_pausing_the_search_and_a_trial_changes_no_bit(backend, prepared):
    started, pauses = threading.Event(), []

    class Pause(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            started.wait()
            if not pauses:
                pauses.append(live.pause())

    options = {"name": "paused", **QUIET}
    live = GridSearch(backend, prepared, scheduled, RATES, 4, loggers=[Pause()], **options).start()
    started.set()
    assert wait_until(lambda: pauses and live.status == "paused", 120)
    assert all(len(trial.visits) < 4 for trial in live.trials)
    live.pause(1)
    live.resume()
    assert wait_until(lambda: live.trials[0].status == "completed", 120)
    assert live.trials[1].status == "paused"
    live.resume(1)
    live.extend(0, 1)
    result = live.result(120)
    assert [len(trial.visits) for trial in result.trials] == [5, 4]
    assert_sequential(result, prepared)


def test_a_replay_of_shuffled_rows_and_a_data_parallel_refit(backend, store):
    table = make_table()
    search(backend, store, scheduled, RATES, data=table, name="s", shuffle=True)
    result = load_result(store, "s", scheduled)
    assert_same_weights(result.replay(0), result.trials[0].torch())
    model = result.refit(table, backend=backend, data_parallel=DataParallel("average"), verbose=0)
    assert (model.transform(table)["label__class"] == table["label"]).mean() > 0.7
    assert model.state_dict().keys() == result.state_dict().keys()


def test_a_builder_starts_from_an_earlier_searchs_weights(backend, store):
    first = train(backend, store, stateful, make_table(), num_epochs=1, name="first", verbose=0)

    def build(params):
        model = network()
        model.load_state_dict(load_result(store, "first").state_dict())
        return make_estimator(model, {"lr": 0.0})

    second = search(backend, store, build, epochs=1, data=make_table())
    assert torch.equal(second.torch()[0].weight, first.torch()[0].weight)


def test_missing_values_are_filled_or_dropped_and_the_summary_counts_the_fills(backend, store):
    a, b = np.random.default_rng(0).normal(size=(2, 200))
    table = pd.DataFrame({"a": a, "b": b, "site": ["n", "s"] * 100, "y": np.where(a > 0, "u", "d")})
    table.loc[::7, "a"] = table.loc[::11, "b"] = np.nan

    def build(params, summary):
        model = Net(nn.Linear(*summary.features.shape, len(summary.labels.counts)))
        model.register_buffer("mean", torch.tensor(summary["b"].mean))
        rows = pc.field("site") == "n"
        return make_estimator(model, {"lr": 0.1}, loss=nn.CrossEntropyLoss(), row_filter=rows)

    columns = {"feature_columns": ["a", "b"], "label_columns": ["y"]}
    backend.prepare_data(store, table, 0.25)
    result = search(backend, store, build, missing={"a": "drop", "b": 0.5}, **columns)
    train_rows, val = (pd.concat(partitions(path)) for path in (store.train_path, store.val_path))
    assert result.torch().mean.item() == pytest.approx(train_rows["b"].fillna(0.5).mean())
    assert result.best_trial.val_rows == (val["a"].notna() & (val["site"] == "n")).sum()
    scored, whole = result.transform(table), table["a"].notna()
    assert scored["y__class"].notna().equals(whole)
    expected = plain.predict(result.torch(), table[whole][["a", "b"]].fillna(0.5).astype("f4"))
    np.testing.assert_allclose(np.stack(scored[whole]["y__output"]), expected, atol=1e-6)


def test_a_search_on_dask_and_its_predictions_on_dask_and_arrow(dask_client, store):
    table = make_table()
    frame, backend = dask_frame(table), DaskBackend(dask_client, num_workers=2)
    with backend:
        backend.prepare_data(store, frame, 0.25)
        result = search(backend, store, scheduled, RATES)
    assert_sequential(result, store)
    expected = plain.predict(result.torch(), features(table))[:, 0]
    on_dask = result.transform(frame).compute(scheduler=dask_client)
    np.testing.assert_allclose(on_dask["label__output"], expected, rtol=1e-5)
    on_arrow = result.transform(pa.Table.from_pandas(table))
    np.testing.assert_allclose(on_arrow["label__output"], expected, rtol=1e-5)


def test_one_search_holds_trials_of_two_frameworks(numpy_backend, prepared):
    def build(params):
        return {"torch": stateful, "numpy": linear.linear}[params["in"]](params)

    space = {"in": hp_choice(["torch", "numpy"])}
    result = search(numpy_backend, prepared, build, space, evaluation_metric="accuracy")
    table = make_table(5)
    for trial, judge in zip(result.trials, (plain.fit, linear.fit_per_partition), strict=True):
        assert_same_weights(native(trial), judge(build, trial, prepared))
        assert_same_weights(result.replay(trial.id), native(trial))
        assert trial.transform(table)["label__output"].between(0, 1).all()


def test_models_that_are_built_on_one_global_base_are_loaded_apart(backend, prepared):
    torch.manual_seed(0)
    base = nn.Linear(4, 4)
    initial = base.weight.detach().clone()

    def build(params):
        return make_estimator(Net(base, nn.Linear(4, 1), nn.Sigmoid()), params)

    result = search(backend, prepared, build, RATES)
    models = [trial.torch() for trial in result.trials]
    for trial, model in zip(result.trials, models, strict=True):
        assert type(model) is Net
        assert torch.equal(model[0].weight, trial.state_dict()["0.weight"])
    assert torch.equal(base.weight, initial)
