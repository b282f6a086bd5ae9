"""Fills that are learnt from the training rows, beside scikit-learn's."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer

from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.data.profiling import imputing
from cerebro.errors import ConfigError, DataError
from tests.tables import open_layout, put, rows_of, view_of

STRATEGIES = ["mean", "median", "most_frequent"]


def gappy(rows, seed, shift=0):
    rng = np.random.default_rng(seed)
    values = rng.integers(9, size=(rows, 4)) ** 2.0 + shift
    return np.where(rng.random((rows, 4)) < 0.2, np.nan, values)


def store_both(store, train, val):
    for folder, x in ((store.train_path, train), (store.val_path, val)):
        whole = pa.array(x[:, 0], from_pandas=True).cast("int64")
        put(f"{folder}/0.parquet", {"age": whole, "vector": list(x[:, 1:])}, row_group_size=30)


@pytest.mark.parametrize("for_all", [True, False])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fills_are_scikit_learns_from_the_training_rows_alone(store, strategy, for_all):
    train, val = gappy(200, 0), gappy(50, 1, shift=1000)
    store_both(store, train, val)
    missing = strategy if for_all else dict.fromkeys(["age", "vector"], strategy)
    layout = open_layout(store, 2, missing=missing, summary=True)
    loader, view = DataLoader(store, layout, ReadOptions()), view_of(layout, "age", "vector")
    filled = np.vstack([np.column_stack(rows_of(loader, view, p, split="val")) for p in (0, 1)])
    imputer = SimpleImputer(strategy=strategy).fit(train)
    np.testing.assert_allclose(filled, imputer.transform(val), rtol=1e-6)
    means = imputer.transform(train).mean(axis=0)
    np.testing.assert_allclose(layout.statistics["vector"].mean, means[1:])


def test_a_median_of_too_many_values_is_that_of_a_sample(store, monkeypatch):
    monkeypatch.setattr(imputing, "SAMPLED_VALUES", 1000)
    for folder in (store.train_path, store.val_path):
        put(f"{folder}/0.parquet", {"x": [None, *range(20_000)]}, row_group_size=777)
    assert open_layout(store, 3, missing="median").columns["x"].fill == pytest.approx(
        10_000, abs=40
    )


def test_text_takes_only_its_commonest_value(store):
    put(
        f"{store.train_path}/0.parquet",
        {"town": ["b", "a", None, "b"], "gone": [None, None, None, None]},
    )
    put(f"{store.val_path}/0.parquet", {"town": ["a", "a", "a"], "gone": [1.0, 2, 3]})
    assert open_layout(store, missing={"town": "most_frequent"}).columns["town"].fill == "b"
    layout = open_layout(store, missing="mean")
    assert layout.columns["town"].fill is None
    assert "no value to learn that from" in layout.unusable["gone"]
    with pytest.raises(DataError, match='mean of "town", but that column holds text'):
        open_layout(store, missing={"town": "mean"})
    with pytest.raises(ConfigError, match='"most_frequent"'):
        open_layout(store, missing={"town": "Mode"})
