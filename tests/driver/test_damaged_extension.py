"""A finished trial whose checkpoint is harmed keeps its model, whatever is asked of it next."""

import time
from pathlib import Path

import pytest

from cerebro.tune import RandomSearch, hp_uniform
from tests import faults
from tests.linear import assert_same_weights, linear, native
from tests.models import search


def name_checkpoint(store):
    [file] = Path(store.runs_path, "s/trials/0").glob("*.safetensors")
    return file


def troubled(mark, trouble):
    """Once `mark` exists, the second epoch meets the trouble."""

    def end_epoch(model, epoch, logs):
        if epoch == 1 and mark.exists():
            trouble()

    return lambda params: linear(params, on_epoch_end=end_epoch)


@pytest.mark.parametrize("harm", [Path.unlink, faults.flip])
@pytest.mark.parametrize(
    ("trouble", "options"), [(lambda: 1 / 0, {}), (lambda: time.sleep(60), {"time_budget_s": 3})]
)
def test_a_new_start_that_does_not_get_as_far(
    numpy_backend, prepared, tmp_path, harm, trouble, options
):
    search(numpy_backend, prepared, linear, epochs=1)  # so that the budget is not spent on starting
    build = troubled(tmp_path / "mark", trouble)
    first = search(numpy_backend, prepared, build, epochs=3, name="s").best_trial
    model = native(first)
    harm(name_checkpoint(prepared))
    (tmp_path / "mark").touch()
    kept = search(numpy_backend, prepared, build, epochs=4, name="s", **options).best_trial
    assert (kept.score, kept.history) == (first.score, first.history)
    assert "so it keeps the model" in kept.error
    assert_same_weights(native(kept), model)


def test_more_trials_leave_it_alone(numpy_backend, prepared):
    def fit(num_models):
        space = {"lr": hp_uniform(0, 1)}
        random = RandomSearch(
            numpy_backend, prepared, linear, space, num_models, 2, name="s", verbose=0
        )
        return random.fit_on_prepared_data().trials

    [first] = fit(1)
    [model] = Path(prepared.runs_path, "s/trials/0").glob("*.model")
    name_checkpoint(prepared).unlink()
    assert (fit(2)[0], model.exists()) == (first, True)
