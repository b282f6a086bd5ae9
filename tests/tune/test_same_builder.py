"""A stored search is taken up only by a builder that still builds the same."""

import os

import pytest

from cerebro.errors import ConfigError, StoreError
from cerebro.tracking import Logger
from cerebro.tune import GridSearch, hp_choice, load_result
from cerebro.tune.rehearsal.dry_run import dry_run
from cerebro.tune.search import get_definition
from tests.linear import assert_same_weights, linear, native
from tests.models import make_table, search

pytestmark = pytest.mark.slow

CHANGED = r"what the builder builds \(for trial \d: lr\)"


class Interrupt(Logger):
    def on_epoch_end(self, trial, epoch, logs):
        raise KeyboardInterrupt


@pytest.fixture
def rate(tmp_path):
    (file := tmp_path / "rate").write_text("0.1")
    return file


@pytest.fixture
def build(rate):
    return lambda params: linear({"lr": float(rate.read_text())})


@pytest.mark.parametrize("epochs", [2, 3], ids=["returned", "extended"])
def test_a_named_search_is_refused_until_the_file_is_as_it_was(
    numpy_backend, prepared, build, rate, epochs
):
    first = search(numpy_backend, prepared, build, name="s")
    rate.write_text("0.2")
    with pytest.raises(ConfigError, match=CHANGED):
        search(numpy_backend, prepared, build, epochs=epochs, name="s")
    rate.unlink()
    with pytest.raises(StoreError, match=r"(?s)cannot be built here.*FileNotFoundError"):
        search(numpy_backend, prepared, build, epochs=epochs, name="s")
    assert load_result(prepared, "s").best_score == first.best_score
    rate.write_text("0.1")
    again = search(numpy_backend, prepared, build, epochs=epochs, name="s").best_trial
    assert again.history["val_loss"][:2] == first.best_trial.history["val_loss"]


def test_a_dry_run_refuses_what_the_run_would(numpy_backend, prepared, build, rate):
    grid = GridSearch(numpy_backend, prepared, build, {}, 1, name="s", verbose=0)
    grid.fit_on_prepared_data()
    assert dry_run(get_definition(grid), None).stored == "finished"
    rate.write_text("0.2")
    with pytest.raises(ConfigError, match=CHANGED):
        dry_run(get_definition(grid), None)


def test_a_search_with_no_name_takes_up_only_one_that_was_built_alike(
    numpy_backend, prepared, build, rate
):
    with pytest.raises(KeyboardInterrupt):
        search(numpy_backend, prepared, build, loggers=[Interrupt()])
    rate.write_text("0.2")
    assert search(numpy_backend, prepared, build)._state.runs == 1
    rate.write_text("0.1")
    assert search(numpy_backend, prepared, build)._state.runs == 2


def test_a_file_that_only_a_losing_option_reads_counts(numpy_backend, prepared, rate):
    def build(params):
        return linear({"lr": float(rate.read_text()) / 1e6 if params["kind"] == "read" else 0.1})

    space = {"kind": hp_choice(["fixed", "read"]), "n": hp_choice(range(3))}
    result = search(numpy_backend, prepared, build, space, 1, name="s")
    assert (result.best_params["kind"], len(result._state.builds.witnesses)) == ("fixed", 2)
    rate.write_text("0.2")
    with pytest.raises(ConfigError, match=CHANGED):
        search(numpy_backend, prepared, build, space, 1, name="s")


def test_warm_workers_see_an_environment_variable_change(numpy_backend, prepared, monkeypatch):
    def build(params):
        return linear({"lr": float(os.environ.get("RATE", 0.1))})

    first = search(numpy_backend, prepared, build, name="s")
    monkeypatch.setenv("RATE", "0")
    with pytest.raises(ConfigError, match=CHANGED):
        search(numpy_backend, prepared, build, name="s")
    assert search(numpy_backend, prepared, build).best_score > first.best_score
    monkeypatch.delenv("RATE")
    assert search(numpy_backend, prepared, build, name="s").best_score == first.best_score


def test_replay_and_refit_take_no_other_builder(numpy_backend, store, build, rate):
    table = make_table()
    first = search(numpy_backend, store, build, data=table, name="s")

    def uses(builder):
        result = load_result(store, "s", builder)
        return lambda: result.replay(0), lambda: result.refit(table, backend=numpy_backend)

    for use in uses(lambda params: linear({"lr": 0.1}, batch_size=8)):
        with pytest.raises(ConfigError, match="differs from it in the builder's code"):
            use()
    rate.write_text("0.2")
    for use in uses(build):
        with pytest.raises(ConfigError, match=CHANGED):
            use()
    rate.write_text("0.1")
    assert_same_weights(uses(build)[0](), native(first.best_trial))
