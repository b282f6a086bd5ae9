from itertools import chain

import pytest

from cerebro.data.loading.indexed import COLUMNS, WIRES, IndexLoader, ItemSource, measure_items
from cerebro.data.splitting.indices import lay_out_indices
from cerebro.data.tensors.view import View
from cerebro.events import Settings
from cerebro.layout import Indexing


def open_loader(store, datasets, folds=None, fold=None, **options):
    settings, indexing = Settings(**options), Indexing(3, 0.2, folds, False, False)
    layout = lay_out_indices(indexing, list(map(len, datasets)), settings, ((), ()))
    return IndexLoader(store, layout.of_fold(fold), list(map(ItemSource, datasets)), settings)


def read(loader, split):
    """The items of each partition."""
    view = View(WIRES, COLUMNS)
    windows = (loader.windows(view, (split, n), 4, None) for n in range(3))
    return [
        [source.dataset[n] for w in own for n, source in zip(*w.arrays, strict=True)]
        for own in windows
    ]


def test_a_fraction_is_drawn_from_all_over_unless_the_order_is_kept(store):
    loader = open_loader(store, [range(50)])
    train, val = read(loader, "train"), read(loader, "val")
    assert [len(each) for each in train + val] == [14, 13, 13, 4, 3, 3]
    assert sorted(chain(*train, *val)) == list(range(50))
    assert min(chain(*val)) < 25
    loader = open_loader(store, [range(50)], shuffle=False)
    assert list(chain(*read(loader, "train"), *read(loader, "val"))) == list(range(50))


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "in_order": True}])
def test_each_row_validates_one_fold_and_trains_the_others(store, options):
    validated = []
    for fold in range(4):
        loader = open_loader(store, [range(22)], 4, fold, **options)
        train, val = (list(chain(*read(loader, split))) for split in ("train", "val"))
        assert sorted(train + val) == list(range(22))
        assert (train == sorted(train)) == bool(options)
        validated += val
    assert sorted(validated) == list(range(22))


def test_a_refit_trains_on_both_data_sets(store):
    loader = open_loader(store, ["abcde", "z"], held_out=False)
    assert sorted(chain(*read(loader, "train"))) == list("abcdez")
    assert read(loader, "val") == [["z"], [], []]


def test_rows_are_measured_by_their_tokens(store):
    items = [{"chosen_ids": [0] * n, "rejected_ids": [0]} for n in range(10)]
    rows = open_loader(store, [items]).list_rows("train")
    assert measure_items(rows).tolist() == (rows[0] + 1).tolist()
