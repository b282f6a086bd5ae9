import keras
import pandas as pd
import pyarrow.parquet as pq
import pytest

from cerebro.backend import LocalBackend
from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.storage.store import opened
from cerebro.tune import GridSearch, hp_choice
from tests.tables import open_layout, rows_of, view_of

SENSORS = ["Temperature", "Humidity", "Light", "CO2"]


def test_occupancy_is_predicted_above_97_percent_on_both_test_files(backend, store, real_data):
    train, *tests = (
        pd.read_csv(real_data / "occupancy" / f"{name}.txt")
        for name in ("datatraining", "datatest", "datatest2")
    )
    mean, variance = train[SENSORS].mean().tolist(), train[SENSORS].var().tolist()

    def build(params):
        scale = keras.layers.Normalization(mean=mean, variance=variance)
        output = keras.layers.Dense(1, "sigmoid", kernel_regularizer=keras.regularizers.L1(1e-3))
        model = keras.Sequential([keras.Input((4,), name="input_layer"), scale, output])
        optimizer = keras.optimizers.Adam(params["lr"])
        return Estimator(model=model, optimizer=optimizer, loss="binary_crossentropy")

    space = {"lr": hp_choice([0.1, 0.03, 0.01])}
    columns = {"feature_columns": SENSORS, "label_columns": ["Occupancy"]}
    result = GridSearch(backend, store, build, space, 10, visit_order="fixed", **columns).fit(train)
    scores = [(result.transform(t)["Occupancy__class"] == t["Occupancy"]).mean() for t in tests]
    print("accuracy on the test files:", scores)
    assert min(scores) > 0.97


def classifier(params, summary):
    x, classes = summary.features, summary.labels.classes
    scale = keras.layers.Normalization(
        mean=x.mean, variance=x.variance + 1e-3, axis=tuple(range(1, len(x.shape) + 1))
    )
    layers = [
        keras.Input(x.shape),
        scale,
        keras.layers.Flatten(),
        keras.layers.Dense(len(classes), "softmax"),
    ]
    optimizer = keras.optimizers.Adam(0.03)
    return Estimator(
        model=keras.Sequential(layers), optimizer=optimizer, loss="categorical_crossentropy"
    )


@pytest.mark.parametrize(
    ("path", "features", "label", "rows", "least"),
    [
        ("occupancy/datatraining.txt", SENSORS, "Occupancy", 8143, 0.97),
        ("wine_quality/winequality-red.csv", ["alcohol", "volatile acidity"], "quality", 1599, 0.5),
        ("penguins/penguins.csv", ["bill_length_mm", "bill_depth_mm"], "species", 342, 0.9),
        ("petastorm_digits/train", ["image"], "label", 480, 0.9),
    ],
)
def test_files_train_as_they_are(backend, store, real_data, path, features, label, rows, least):
    options = {"feature_columns": features, "label_columns": [label], "missing": "drop"}
    result = GridSearch(backend, store, classifier, {}, 10, visit_order="fixed", **options).fit(
        real_data / path
    )
    scored = (
        result.transform(real_data / path)
        .select([label, f"{label}__class"])
        .drop_null()
        .to_pandas()
    )
    assert len(scored) == rows
    assert (scored[label] == scored[f"{label}__class"]).mean() > least


def test_every_column_of_parquet_testing_is_read(real_data, tmp_path):
    read, refused = {}, {}
    for file in sorted((real_data / "parquet_testing").glob("*.parquet")):
        store = opened(LocalStore(tmp_path / file.name))
        LocalBackend(1).prepare_data(store, file, 0.25)
        layout = open_layout(store, missing=0)
        loader, table = DataLoader(store, layout, ReadOptions()), pq.read_table(file)
        assert {*layout.columns, *layout.unusable} == set(table.column_names)
        for name in layout.columns:
            view = view_of(layout, name)
            read[name] = rows_of(loader, view)[0] + rows_of(loader, view, split="val")[0]
            assert len(read[name]) == len(table)
        refused |= layout.unusable
    assert not refused
    assert "b_struct" in read
    assert sorted(read["value"]) == list(range(1, 25))
    assert sorted(read["int64_list"]) == [[0, 1, 0], [1, 2, 3], [4, 0, 0]]
