"""`epochs_per_pass`: an epoch covers a part of each partition."""

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pytest
from cerebro_numpy import Linear
from hypothesis import given
from hypothesis import strategies as st

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.errors import ConfigError, DataError
from cerebro.keras import DataParallel
from cerebro.layout import Piece, Slicing, Split
from cerebro.tune import ASHASearch, KFold, hp_choice
from cerebro.tune.result import get_journal
from tests.linear import assert_same_weights, decaying, fit_rows, linear, native, native_folds
from tests.models import make_table, search
from tests.tables import open_layout, partitions, put_both, rows_in, slice_of, view_of


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5), st.integers(1, 9), st.booleans())
def test_a_passs_slices_hold_each_row_once_and_are_about_equal(lengths, epochs, by_piece):
    def rows(pieces):
        return [(piece.file, row) for piece in pieces for row in range(piece.start, piece.stop)]

    partition = tuple(Piece(f"{n}", 3, 3 + length) for n, length in enumerate(lengths))
    slices = [rows(Slicing(epochs, by_piece).slice(partition, n)) for n in range(2 * epochs)]
    joined, sizes = [row for each in slices[:epochs] for row in each], list(map(len, slices))
    assert (sorted(joined) if by_piece else joined) == rows(partition)
    assert slices[epochs:] == slices[:epochs]
    assert max(sizes) - min(sizes) <= (len(lengths) if by_piece else 1)


LENGTHS = st.lists(st.integers(1, 40) | st.integers(1, 40_000), min_size=1, max_size=3)


@given(
    st.lists(LENGTHS, min_size=1, max_size=3), st.integers(2, 9), st.integers(1, 9), st.booleans()
)
def test_slices_add_no_batch_unless_an_epoch_would_have_none(lengths, epochs, size, by_piece):
    whole = [tuple(Piece(f"{n}", 3, 3 + rows) for n, rows in enumerate(own)) for own in lengths]
    split = Split("", "", tuple(whole), slicing=Slicing(epochs, by_piece))
    cut = split.in_batches(size)
    if cut is split:
        assert max(map(sum, lengths)) < size * epochs * len(lengths)
        return
    assert all(epoch.rows for epoch in cut.epochs)
    assert sum(epoch.rows for epoch in cut.epochs) == split.rows
    assert sum(epoch.batches(size) for epoch in cut.epochs) == split.batches(size)


def test_long_slices_are_even_and_the_same_for_batch_sizes_that_share_a_cache():
    split = Split("", "", ((Piece("a", 0, 1_500_001),),) * 2, slicing=Slicing(8, False))
    small, large = (split.in_batches(size).epochs for size in (32, 512))
    assert small == large
    assert [epoch.rows for epoch in small] == pytest.approx([375_000] * 8, 0.02)


@pytest.mark.parametrize("memory", [0, 1])
def test_shuffled_epochs_cover_each_row_once_across_row_groups(store, memory):
    put_both(store, {"id": np.arange(103)}, row_group_size=10)
    layout = open_layout(store).sliced(4)
    loader, view = (
        DataLoader(store, layout, ReadOptions(memory_cache_gb=memory)),
        view_of(layout, "id"),
    )

    def ids(split, epoch):
        windows = loader.windows(view, (split, 0), 8, epoch, epoch=epoch)
        return [row for window in windows for row in window.arrays[0][window.order].tolist()]

    first, second = ([row for n in range(k, k + 4) for row in ids("train", n)] for k in (0, 4))
    assert sorted(first) == sorted(second) == sorted(ids("val", 1)) == list(range(103))
    assert first != second


def test_halved_trials_equal_a_plain_loop_with_hooks_and_so_does_a_replay(numpy_backend, prepared):
    space = {"lr": hp_choice([0.3, 0.1, 0.03, 0.01])}
    options = {"epochs_per_pass": 4, "shuffle": False, "verbose": 0, "reduction_factor": 2}
    result = ASHASearch(numpy_backend, prepared, decaying, space, 4, 6, **options)
    result, tables = result.fit_on_prepared_data(), partitions(prepared.train_path)
    assert min(len(trial.visits) for trial in result.trials) < 4
    for trial in result.trials:
        plain = decaying(trial.params)
        for epoch, visited in enumerate(trial.visits):
            for partition in visited:
                fit_rows(plain, slice_of(tables, partition, epoch, 4, plain.batch_size))
            plain.on_epoch_end(plain.model, epoch, {})
        assert_same_weights(native(trial), plain.model)
    assert_same_weights(result.replay(result.best_trial.id), native(result.best_trial))


def test_an_extension_goes_on_in_mid_pass_and_the_setting_cannot_change(numpy_backend, prepared):
    options = {"epochs_per_pass": 3, "shuffle": True, "visit_order": "fixed"}
    search(numpy_backend, prepared, linear, epochs=2, name="s", **options)
    extended = search(numpy_backend, prepared, linear, epochs=5, name="s", **options)
    straight = search(numpy_backend, prepared, linear, epochs=5, name="t", **options)
    assert_same_weights(native(extended.best_trial), native(straight.best_trial))
    with pytest.raises(ConfigError, match=r"epochs_per_pass \(was 3, now 1\)"):
        search(
            numpy_backend, prepared, linear, epochs=5, name="s", **options | {"epochs_per_pass": 1}
        )


def test_each_fold_trains_on_slices_of_its_own_rows_and_validates_on_all(numpy_backend, store):
    options = {"data": make_table(240), "validation": KFold(3), "epochs_per_pass": 4}
    result = search(numpy_backend, store, linear, epochs=5, **options)
    state = get_journal(result)[1]
    for fold, ours in zip(state.trials[0].folds, native_folds(result.best_trial), strict=True):
        plain = linear({})
        train = state.layout.sliced(4).of_fold(fold.fold).train.in_batches(plain.batch_size)
        for number, epoch in enumerate(fold.epochs):
            assert epoch.val_rows == state.layout.of_fold(fold.fold).val.rows
            for partition in epoch.trained:
                fit_rows(plain, rows_in(store, train.in_epoch(number), partition))
        assert_same_weights(ours, plain.model)


@pytest.mark.parametrize("parallel", [None, DataParallel("average")])
def test_a_refit_and_a_data_parallel_trial_take_short_epochs(
    numpy_backend, store, tmp_path, parallel
):
    def note(model, epoch, batch):
        with (tmp_path / "batches").open("a") as file:
            file.write("b")

    def build(params):
        return linear(params, batch_size=1, on_batch_end=note, data_parallel=parallel)

    table = make_table(80)
    result = search(numpy_backend, store, build, epochs=1, data=table, epochs_per_pass=2)
    assert (tmp_path / "batches").stat().st_size == 30
    result.refit(table, verbose=0)
    assert (tmp_path / "batches").stat().st_size == 30 + 40


def test_an_epoch_with_no_rows_is_refused(numpy_backend, store):
    table = pd.DataFrame({"x": np.arange(40.0) % 16, "label": [0, 1] * 20})

    def run(name, epochs_per_pass, **options):
        def build(params):
            return linear(params, model=Linear(1), **options)

        settings = {"feature_columns": ["x"], "name": name, "epochs_per_pass": epochs_per_pass}
        search(numpy_backend, store, build, epochs=9, data=table, **settings)

    with pytest.raises(ConfigError, match="epochs_per_pass must be"):
        run("a", 0.5)
    with pytest.raises(DataError, match="epochs_per_pass is 20, which leaves an epoch with none"):
        run("b", 20)
    with pytest.raises(DataError, match=r"left an epoch no rows\. A lower epochs_per_pass"):
        run("c", 9, row_filter=pc.field("x") < 8)
