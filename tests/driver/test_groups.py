"""Groups of several members, on real workers."""

from collections import Counter

import pytest

from cerebro.backend import LocalBackend
from cerebro.errors import ConfigError
from cerebro.events import HopFinished, HopLost
from cerebro.tune import hp_choice
from tests import faults
from tests.linear import assert_same_weights, fit_per_partition, linear, native
from tests.models import search

RATES = {"lr": hp_choice([0.01, 0.02, 0.03, 0.04, 0.05, 0.06])}


def largest_group(store, since=0):
    hops = faults.journalled(store, "s", HopFinished)[since:]
    return max(Counter((hop.place.worker, hop.sent) for hop in hops).values())


def assert_others_are_exact(result, failed, store):
    assert [trial.id for trial in result.trials if trial.error] == failed
    for trial in result.trials:
        if not trial.error:
            assert_same_weights(native(trial), fit_per_partition(linear, trial, store))


@pytest.mark.parametrize("every", ["hop", "epoch"])
def test_each_member_trains_as_it_would_alone_though_one_raises(numpy_backend, prepared, every):
    def build(params):
        def strike(model, epoch, batch):
            if params["lr"] == 0.03 and epoch == 1:
                raise ValueError("no more")

        return linear(params, group="all", on_batch_end=strike)

    result = search(numpy_backend, prepared, build, RATES, 3, name="s", checkpoint_every=every)
    assert_others_are_exact(result, [2], prepared)
    assert "ValueError: no more" in result.trials[2].error
    assert largest_group(prepared) > 1


def test_a_search_may_go_on_with_another_fuse(numpy_backend, prepared):
    def build(params):
        return linear(params, group="all")

    search(numpy_backend, prepared, build, RATES, 1, name="s", fuse=False)
    assert not any(hop.outcome.group_key for hop in faults.journalled(prepared, "s", HopFinished))
    search(numpy_backend, prepared, build, RATES, 2, name="s")
    assert largest_group(prepared) > 1
    before = len(faults.journalled(prepared, "s", HopFinished))
    result = search(numpy_backend, prepared, build, RATES, 3, name="s", fuse=False)
    assert largest_group(prepared, before) == 1
    assert_others_are_exact(result, [], prepared)
    with pytest.raises(ConfigError, match="fuse must be one of"):
        search(numpy_backend, prepared, build, fuse=True)


def test_each_reason_to_be_alone_is_given_once(numpy_backend, prepared, capsys):
    def build(params):
        return linear(params, group="all", alone="it is shy" if params["lr"] > 0.02 else None)

    for epochs in (1, 2):
        search(numpy_backend, prepared, build, RATES, epochs, name="s", verbose=1)
    assert capsys.readouterr().out.count("trains alone, as do any others like it: it is shy.") == 1


@pytest.mark.slow
def test_a_member_that_kills_its_worker_takes_no_other_with_it(prepared):
    def build(params):
        def strike(model, epoch, batch):
            if params["lr"] == 0.03 and epoch == 1:
                faults.kill()

        return linear(params, group="all", on_batch_end=strike)

    result = search(LocalBackend(1), prepared, build, RATES, 3, name="s", max_retries=0)
    assert_others_are_exact(result, [2], prepared)
    assert len({lost.trial for lost in faults.journalled(prepared, "s", HopLost)}) > 1
