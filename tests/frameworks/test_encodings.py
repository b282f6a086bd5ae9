"""`categorical`, `standardize` and `truncate`, from training to an export, in each framework."""

import os

import numpy as np
import pandas as pd
import pytest

from cerebro.backend import LocalBackend
from cerebro.errors import ConfigError, DataError
from cerebro.tune import GridSearch, KFold, load_result

IS_TORCH = os.environ.get("CEREBRO_TEST_FRAMEWORK") == "torch"
pytestmark = [] if IS_TORCH else [pytest.mark.slow]

FEATURES = ["town", "zip", "at", "size"]
ENCODED = {"categorical": ["town", "zip"], "standardize": ["at", "size"]}


def in_torch(width, units, **options):
    import torch

    from cerebro.torch import Estimator

    model = torch.nn.Linear(width, units)
    torch.nn.init.eye_(model.weight)
    torch.nn.init.zeros_(model.bias)
    loss, optimizer = torch.nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0)
    return Estimator(model=model, optimizer=optimizer, loss=loss, **options)


def in_keras(width, units, **options):
    import keras

    from cerebro.keras import Estimator

    layers = [keras.Input((width,)), keras.layers.Dense(units, kernel_initializer="identity")]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model, optimizer = keras.Sequential(layers), keras.optimizers.SGD(0.0)
    return Estimator(model=model, optimizer=optimizer, loss=loss, **options)


show_inputs = in_torch if IS_TORCH else in_keras
"""Makes an Estimator whose outputs are its inputs."""


def make_table(rows=40):
    numbers = np.arange(rows)
    return pd.DataFrame(
        {
            "town": np.where(numbers % 3, "Köln", "Oslo"),
            "zip": np.where(numbers % 5, 2**60 + 1, 2**60),
            "at": pd.Timestamp("2026-01-01") + pd.to_timedelta(numbers, "s"),
            "size": np.where(numbers == 7, np.nan, numbers**2),
            "label": np.array(["a", "bé", "c", "d"])[numbers % 4],
            "held": numbers >= 32,
        }
    ).assign(town=lambda table: table.town.mask(table.index == 39, "Lima"))


@pytest.fixture(scope="module")
def backend():
    with LocalBackend(1) as warm:
        yield warm


def fit(backend, store, build, table, **options):
    options = {"validation": "held", "feature_columns": FEATURES, "missing": "median"} | options
    return GridSearch(backend, store, build, {}, 1, verbose=0, name="s", **options).fit(table)


def predict(result, table):
    return np.stack(result.transform(table)["label__output"])


def call_export(result, path, table):
    """Exports the model, and gives its outputs and its classes' names."""
    columns = {name: table[name].to_numpy() for name in ("zip", "size")}
    columns["at"] = ((table["at"] - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
    result.export(path := path / ("m.pt2" if IS_TORCH else "m"))
    if IS_TORCH:
        import torch

        texts = np.array([town.encode() for town in table.town])
        columns["town"] = texts.view("uint8").reshape(len(texts), -1)
        found = torch.export.load(path).module()(**{k: torch.tensor(v) for k, v in columns.items()})
        names = list(found["label__classes"])
        return found["label__output"], [names[number] for number in found["label__class"]]
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    found = loaded.signatures["serving_default"](town=tf.constant(list(table.town)), **columns)
    return found["label__output"], [name.decode() for name in found["label__class"].numpy()]


@pytest.mark.parametrize(
    "build",
    [lambda params: show_inputs(4, 4, **ENCODED), lambda p, summary: show_inputs(4, 4, **ENCODED)],
    ids=["alone", "with a summary"],
)
def test_codes_and_scores_are_the_training_rows_everywhere(backend, tmp_path, build):
    table = make_table()
    fit(backend, tmp_path, build, table)
    result = load_result(tmp_path, "s", build)
    size = table["size"].fillna(table["size"][:32].median())
    scores = [(each - each[:32].mean()) / np.std(each[:32]) for each in (np.arange(40), size)]
    towns = table.town.map({"Köln": 1, "Oslo": 2, "Lima": 0})
    expected = np.c_[towns, np.where(table.zip == 2**60, 2, 1), *scores]
    np.testing.assert_allclose(predict(result, table), expected, atol=1e-5)
    outputs, names = call_export(result, tmp_path, table)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    assert names == result.transform(table)["label__class"].tolist()
    assert result.evaluate(table[32:]).value[0] == pytest.approx(result.best_score, rel=1e-5)
    table.to_csv(tmp_path / "t.csv", index=False, sep=";", date_format="%d.%m.%Y %H:%M:%S")
    scored = result.transform(tmp_path / "t.csv")["label__output"].to_pylist()
    np.testing.assert_allclose(scored, expected, atol=1e-5)

    assert predict(result, table[39:])[0, 0] == 0
    with pytest.warns(UserWarning, match="has 'Oslo ' where training had 'Oslo'"):
        result.transform(table.replace("Oslo", "Oslo "))
    for unknown in (table.assign(town="Bonn"), table[:2].assign(town=" oslo")):
        with pytest.raises(DataError, match=r'"town".* none that the model was trained on'):
            result.transform(unknown)


def test_each_fold_has_its_own_and_their_mean_is_exported(backend, tmp_path):
    table, build = make_table(), lambda params: show_inputs(4, 4, **ENCODED)
    result = fit(backend, tmp_path, build, table, validation=KFold(2), shuffle=False)
    seconds = np.arange(40)
    by_fold = [(seconds - half.mean()) / half.std() for half in np.split(seconds, 2)]
    found = predict(result, table)
    np.testing.assert_allclose(found[:, 2], np.mean(by_fold, axis=0), atol=1e-5)
    assert found[39, 0] == 1.5  # "Lima" is third in the one fold that trained on it
    np.testing.assert_allclose(call_export(result, tmp_path, table)[0], found, atol=1e-5)
    with pytest.raises(ConfigError, match="Each fold or trial prepares its inputs by categorical"):
        result.torch() if IS_TORCH else result.keras()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"categorical": "twon"}, ConfigError, 'no feature. Did you mean "town"'),
        ({"categorical": ["town", "at"]}, DataError, "categorical takes one text, integer"),
        ({"standardize": FEATURES}, DataError, 'standardize takes numbers or times, but "town"'),
        ({"categorical": "zip", "standardize": "zip"}, ConfigError, "in both"),
        ({"categorical": ["town", "zip"]}, DataError, r'standardize=\["at"\]'),
    ],
)
def test_what_cannot_be_encoded_is_refused_by_name(backend, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        fit(backend, tmp_path, lambda params: show_inputs(4, 4, **options), make_table())


@pytest.mark.parametrize("truncate", [False, True])
def test_a_row_longer_than_the_input_is_cut_only_on_request(backend, tmp_path, truncate):
    table = pd.DataFrame({"a": [[1.0], [2.0, 3.0]] * 8, "b": 4.0, "label": [0, 1, 2, 0] * 4})
    options = {"validation": 0.25, "feature_columns": ["a", "b"], "missing": "error"}
    result = fit(
        backend, tmp_path, lambda _: show_inputs(3, 3, truncate=truncate), table, **options
    )
    longer = table[:1].assign(a=[[5.0, 6.0, 7.0]])
    if truncate:
        assert predict(result, longer).tolist() == [[5, 6, 4]]
        return
    for use in (result.transform, result.evaluate):
        with pytest.raises(DataError, match=r"up to 3 items, and the model takes 2.*truncate=True"):
            use(longer)


def test_months_that_a_csv_made_dates_are_not_unknown_in_silence(backend, tmp_path):
    table = make_table().assign(town=["Jan 2020", "Feb 2020"] * 20)
    table.to_csv(path := tmp_path / "t.csv", index=False)
    result = fit(backend, tmp_path / "s", lambda params: show_inputs(4, 4, **ENCODED), path)
    assert result.transform(path)["label__output"][1].as_py()[0] == 2
    with pytest.raises(DataError, match='has "Jan 2020", where training had "2020-0'):
        result.transform(table[:1])


def test_a_large_class_keeps_its_digits_beside_a_dropped_row(backend, tmp_path):
    table = make_table().assign(label=[2**60 + 1, 2**60 + 2] * 20)
    options = {"feature_columns": ["size", "held"], "missing": "drop", "validation": 0.25}
    result = fit(backend, tmp_path, lambda params: show_inputs(2, 2), table, **options)
    assert result.transform(table[6:8])["label__class"].tolist() == [2**60 + 1, pd.NA]


def test_unknown_values_are_counted_over_a_whole_file(backend, tmp_path):
    table = make_table()
    result = fit(backend, tmp_path / "s", lambda params: show_inputs(4, 4, **ENCODED), table)
    (folder := tmp_path / "towns").mkdir()
    wide = pd.concat([table] * 50).assign(note=lambda rows: ["x" * 10_000] * len(rows))
    for name, town in enumerate(["Bonn", "Oslo", "Oslo"]):
        wide.assign(town=town).to_parquet(folder / f"{name}.parquet", index=False)
    codes = [row[0] for row in result.transform(folder)["label__output"].to_pylist()]
    assert codes == [0] * 2000 + [2] * 4000
    assert result.evaluate(folder).value[0] == pytest.approx(
        result.evaluate(pd.read_parquet(folder)).value[0]
    )
    wide.assign(town="Bonn").to_parquet(folder / "1.parquet", index=False)
    for call in (result.transform, result.evaluate):
        with pytest.raises(DataError, match="4,000 of 6,000 values are none"):
            call(folder)
