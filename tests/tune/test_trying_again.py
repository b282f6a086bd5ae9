"""Running a named search again after a change: a grid that grows, and `overwrite`."""

import errno

import pytest

from cerebro.errors import ConfigError, DataError, StoreError
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.volumes.local import LocalVolume
from cerebro.tracking import Logger
from cerebro.tune import GridSearch, hp_choice, hp_quniform, load_result
from tests.linear import assert_sequential, linear, native
from tests.models import make_table, search


class Begun(Logger):
    def __init__(self):
        self.params = []

    def on_trial_begin(self, trial):
        self.params.append(trial.params)


def scaled(params):
    return linear({"lr": params["scale"](params["lr"])})


def test_a_grid_that_gains_values_trains_only_its_new_points(numpy_backend, prepared):
    def run(**space):
        begun = Begun()
        result = search(numpy_backend, prepared, linear, space, 1, name="s", loggers=[begun])
        return result, [tuple(params.values()) for params in begun.params]

    first, _ = run(lr=hp_choice([0.1, 0.3]), width=2)
    second, new = run(lr=hp_choice([0.05, 0.3, 0.1]), width=hp_quniform(1, 2, 1))
    assert sorted(new) == [(0.05, 1), (0.05, 2), (0.1, 1), (0.3, 1)]
    assert second.trials[:2] == first.trials
    assert_sequential(second, linear, prepared)
    assert [t.params for t in load_result(prepared, "s").trials] == [
        t.params for t in second.trials
    ]
    assert run(lr=hp_choice([0.05, 0.3, 0.1]), width=hp_quniform(1, 2, 1))[1] == []
    assert run(width=hp_quniform(1, 2, 1), lr=hp_choice([0.05, 0.3, 0.1]))[1] == []
    with pytest.raises(ConfigError, match="the search space"):
        run(lr=hp_choice([0.05, 0.3, 0.2, 0.4]), width=hp_quniform(1, 2, 1))


def test_a_grid_knows_its_objects_by_their_code_and_not_their_places(numpy_backend, prepared):
    def run(*functions):
        space = {"lr": 0.1, "scale": hp_choice(list(functions))}
        return search(numpy_backend, prepared, scaled, space, 1, name="s")

    half = lambda rate: rate / 2  # noqa: E731
    twice = lambda rate: rate * 2  # noqa: E731
    run(half)
    with pytest.raises(ConfigError, match="the search space"):
        run(twice, abs)
    grown = run(twice, half)
    assert [trial.params["scale"] for trial in grown.trials] == [half, twice]
    assert_sequential(grown, scaled, prepared)


def test_an_added_trial_moves_along_and_an_old_handle_cannot_steer(numpy_backend, prepared):
    options = {"name": "s", "shuffle": False, "verbose": 0}
    live = GridSearch(
        numpy_backend, prepared, linear, {"lr": hp_choice([0.1])}, 1, **options
    ).start()
    live.result()
    live.add({"lr": 0.7})
    live.result()
    grown = search(numpy_backend, prepared, linear, {"lr": hp_choice([0.2, 0.1])}, 1, name="s")
    assert [trial.params["lr"] for trial in grown.trials] == [0.1, 0.7, 0.2]
    for use in (live.result, lambda: live.trials, lambda: live.add({"lr": 0.1})):
        with pytest.raises(ConfigError, match="the search space"):
            use()


def test_overwrite_replaces_only_a_search_that_differs_and_only_with_sound_data(
    numpy_backend, store
):
    def run(rates, **options):
        space, options = {"lr": hp_choice(rates)}, {"name": "s", "overwrite": True} | options
        return search(numpy_backend, store, linear, space, 1, make_table(), **options)

    first, begun, folder = run([0.1, 0.2]), Begun(), SearchFolder(store, "s")
    folder.write("notes.txt", b"mine")
    assert (run([0.1, 0.2], loggers=[begun]).trials, begun.params) == (first.trials, [])
    with pytest.raises(DataError, match="absent"):
        run([0.3], label_columns=["absent"])
    assert load_result(store, "s").trials == first.trials
    assert [trial.params for trial in run([0.3]).trials] == [{"lr": 0.3}]
    assert (store.files(folder.path("trials/1")), folder.read("notes.txt")) == ([], b"mine")
    with pytest.raises(ConfigError, match="has been run again"):
        native(first.trials[0])


def test_overwrite_covers_a_column_that_only_trials_read(numpy_backend, store):
    def build(params):
        return linear(params, feature_columns=["other"])

    tables = [make_table().assign(other=make_table(seed=n)["features"]) for n in (1, 2)]
    options = {"name": "s", "overwrite": True}
    first, second = (search(numpy_backend, store, build, None, 1, t, **options) for t in tables)
    assert first.best_score != second.best_score


def test_a_store_that_is_mounted_read_only_is_not_waited_for(numpy_backend, store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(LocalVolume, "make_folder", refuse)
    with pytest.raises(StoreError, match=r"Read-only file system\. Check the store's path"):
        search(numpy_backend, store, linear, data=make_table())
