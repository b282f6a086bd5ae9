import keras
import pandas as pd

from cerebro.keras import Estimator
from cerebro.tune import GridSearch, hp_choice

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
