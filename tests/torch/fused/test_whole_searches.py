"""Fused searches that are steered, struck and resumed, judged by trials that train alone."""

from concurrent.futures import Future

import pytest
import torch
from torch import nn

from cerebro.backend import LocalBackend
from cerebro.events import HopFinished, HopLost
from cerebro.torch import Callback
from cerebro.tracking import Logger
from cerebro.tune import ASHASearch, KFold, PBTSearch, RandomSearch, hp_loguniform, hp_uniform
from tests import faults
from tests.linear import assert_same_weights, native_folds
from tests.models import make_table
from tests.torch.plain import Net, make_estimator

SPACE = {"lr": hp_loguniform(low=1e-3, high=3e-2), "dropout": hp_uniform(0.1, 0.4)}
TABLE = make_table(600)


def build(params, **overrides):
    layers = nn.Linear(4, 8), nn.ReLU(), nn.Dropout(params["dropout"]), nn.Linear(8, 1)
    model = Net(*layers, nn.Sigmoid())
    optimizer = torch.optim.AdamW(model.parameters(), params["lr"])
    return make_estimator(model, params, optimizer=optimizer, **overrides)


def assert_fused(store):
    hops = [hop for hop in faults.journalled(store, "s", HopFinished) if hop.kind == "train"]
    assert any(hop.others for hop in hops)
    assert not any(hop.outcome.alone for hop in hops)


def assert_as_alone(result, store):
    assert_fused(store)
    for trial in result.trials:
        if trial.score is not None:
            assert_same_weights(trial.torch(), result.replay(trial.id))


@pytest.mark.parametrize("searcher", [ASHASearch, PBTSearch])
def test_trials_that_pause_and_inherit_end_as_they_would_alone(backend, store, searcher):
    result = searcher(backend, store, build, SPACE, 8, 3, name="s", verbose=0).fit(TABLE)
    assert not any(trial.error for trial in result.trials)
    assert_as_alone(result, store)


def test_fused_folds_equal_those_of_a_search_that_does_not_fuse(backend, store):
    options = {"validation": KFold(3), "visit_order": "fixed", "verbose": 0}
    fused, plain = (
        RandomSearch(backend, store, build, SPACE, 3, 3, name=name, fuse=fuse, **options).fit(TABLE)
        for name, fuse in (("s", "auto"), ("plain", False))
    )
    assert_fused(store)
    for one, other in zip(fused.trials, plain.trials, strict=True):
        assert one.history == other.history
        for fold, alone in zip(native_folds(one), native_folds(other), strict=True):
            assert_same_weights(fold, alone)


def test_members_that_are_paused_stopped_or_cloned_harm_no_other(backend, store):
    handle = Future()

    class Steer(Logger):
        def on_epoch_end(self, trial, epoch, logs):
            if (trial.id, epoch) == (0, 0):
                handle.result().pause(1)
                handle.result().stop(2)
                handle.result().clone(0, {"lr": 0.002})

    options = {"name": "s", "verbose": 0, "loggers": [Steer()]}
    live = RandomSearch(backend, store, build, SPACE, 8, 4, **options).start(TABLE)
    handle.set_result(live)
    faults.wait_until(lambda: len(live.trials) == 9 and live.status == "paused")
    live.resume(1)
    result = live.result()
    assert [trial.id for trial in result.trials if trial.status != "completed"] == [2]
    assert result.trials[8].parent == 0
    assert_as_alone(result, store)


def test_a_killed_worker_and_an_interrupted_driver_change_no_member(store, tmp_path):
    mark = tmp_path / "struck"

    class Strike(Callback):
        def on_epoch_begin(self, epoch, logs):
            if epoch == 1 and not mark.exists():
                mark.touch()
                faults.kill()

    class Interrupt(Logger):
        def on_epoch_end(self, *_):
            if faults.journalled(store, "s", HopLost):
                raise KeyboardInterrupt

    def struck(params):
        return build(params, callbacks=[Strike()])

    with LocalBackend(1) as backend:
        arguments = backend, store, struck, SPACE, 6, 3
        with pytest.raises(KeyboardInterrupt):
            RandomSearch(*arguments, name="s", verbose=0, loggers=[Interrupt()]).fit(TABLE)
        result = RandomSearch(*arguments, name="s", verbose=0).fit(TABLE)
    assert len({lost.trial for lost in faults.journalled(store, "s", HopLost)}) == 6
    assert all(trial.status == "completed" for trial in result.trials)
    assert_as_alone(result, store)
