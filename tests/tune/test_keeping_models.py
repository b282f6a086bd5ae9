import pytest

from cerebro.errors import ConfigError
from cerebro.storage.search_folder import SearchFolder
from cerebro.tune import ASHASearch, GridSearch, PBTSearch, hp_choice, hp_loguniform
from tests.linear import assert_same_weights, fit_per_partition, linear, native
from tests.models import search

SPACE = {"lr": hp_choice([0.001, 0.1, 0.003, 0.03])}


def trials_with_files(store, name="s"):
    files = store.files(SearchFolder(store, name).path("trials"))
    return {int(file.partition("/")[0]) for file in files}


def best_ids(result, count):
    return set(result.to_pandas()["id"][:count])


def test_only_the_best_keep_their_files_and_all_keep_their_results(numpy_backend, prepared):
    result = search(numpy_backend, prepared, linear, SPACE, name="s", keep_models=2)
    assert trials_with_files(prepared) == best_ids(result, 2) == {1, 3}
    assert all(t.score and t.status == "completed" for t in result.trials)
    assert len(result.get_all_models()) == 2
    with pytest.raises(ConfigError, match=r"keep_models.*result\.replay\(0\)"):
        native(result.trials[0])
    assert_same_weights(result.replay(0), fit_per_partition(linear, result.trials[0], prepared))
    fewer = search(numpy_backend, prepared, linear, SPACE, name="s", keep_models=1)
    assert (trials_with_files(prepared), fewer.trials) == ({1}, result.trials)
    longer = search(numpy_backend, prepared, linear, SPACE, 3, name="s")
    for trial in longer.trials:
        assert len(trial.visits) == 3
        assert_same_weights(native(trial), fit_per_partition(linear, trial, prepared))


@pytest.mark.parametrize("kind", [ASHASearch, PBTSearch])
def test_a_searcher_keeps_what_it_may_still_need(numpy_backend, prepared, kind):
    space, options = {"lr": hp_loguniform(low=1e-3, high=0.1)}, {"keep": "best", "verbose": 0}
    for epochs in (3, 4):
        searcher = kind(
            numpy_backend, prepared, linear, space, 5, epochs, name="s", keep_models=1, **options
        )
        result = searcher.fit_on_prepared_data()
        assert not any(trial.error for trial in result.trials)
        assert trials_with_files(prepared) == {result.best_trial.id} == best_ids(result, 1)


def test_a_discarded_trial_that_comes_to_lead_is_trained_again(numpy_backend, prepared):
    def spoil(model, epoch, logs):
        model.weights = [weight * (-1) ** epoch for weight in model.weights]

    def build(params):
        return linear(params, on_epoch_end=spoil)

    options = {"keep_models": 1, "verbose": 0}
    live = GridSearch(numpy_backend, prepared, build, SPACE, 1, name="s", **options).start()
    winner, runner_up = live.result().to_pandas()["id"][:2]
    live.extend(int(winner), 1)
    assert {live.result().best_trial.id} == trials_with_files(prepared) == {runner_up}


def test_a_users_file_in_a_discarded_models_folder_stays(numpy_backend, prepared):
    search(numpy_backend, prepared, linear, SPACE, name="s")
    folder = SearchFolder(prepared, "s")
    [model] = prepared.folders(folder.path("trials/0"))
    folder.write(f"trials/0/{model}/notes.md", b"mine")
    search(numpy_backend, prepared, linear, SPACE, name="s", keep_models=1)
    assert prepared.files(folder.path("trials/0")) == [f"{model}/notes.md"]
