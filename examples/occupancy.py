"""Is the room occupied? A search over which columns to use.

    python examples/occupancy.py FOLDER

FOLDER holds datatraining.txt, datatest.txt and datatest2.txt of UCI's Occupancy Detection data set,
by Candanedo and Feldheim (Energy and Buildings 112, 2016). It has a row for each minute.
https://archive.ics.uci.edu/dataset/357/occupancy+detection
"""

import argparse
from pathlib import Path

import pandas as pd

from cerebro.backend import LocalBackend
from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.tune import GridSearch, hp_choice

FEATURE_SETS = {
    "temperature": ["Temperature", "lag1", "lag2", "lag3"],
    "sensors": ["Temperature", "Humidity", "Light", "CO2"],
}


def read(file):
    rows = pd.read_csv(file)
    lags = {f"lag{minutes}": rows["Temperature"].shift(minutes) for minutes in (1, 2, 3)}
    return rows.assign(**lags).dropna()


def build(params, summary):
    import keras  # here, so that the search need not load it in this process

    columns = FEATURE_SETS[params["features"]]
    x = summary[columns]
    model = keras.Sequential(
        [
            keras.Input(x.shape),
            keras.layers.Normalization(mean=x.mean, variance=x.variance),
            keras.layers.Dense(1, "sigmoid", kernel_regularizer=keras.regularizers.L1(0.01)),
        ]
    )
    return Estimator(
        model=model,
        optimizer=keras.optimizers.Adam(params["lr"]),
        loss="binary_crossentropy",
        metrics=["accuracy"],
        feature_columns=columns,
    )


parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
files = [folder / f"{name}.txt" for name in ("datatraining", "datatest", "datatest2")]
if not all(file.is_file() for file in files):
    parser.error(f"{folder} is no folder with those three files")
train, *tests = map(read, files)
# Neighbouring minutes are nearly equal, so a random split would flatter every trial.
train["late"] = train["date"] >= "2015-02-09"

search = GridSearch(
    LocalBackend(2),
    LocalStore("experiments"),
    build,
    {"features": hp_choice(list(FEATURE_SETS)), "lr": hp_choice([0.03, 0.01])},
    num_epochs=10,
    evaluation_metric="accuracy",
    validation="late",
    label_columns=["Occupancy"],
    visit_order="fixed",  # so that every run gives the same figures
)
result = search.fit(train)

for name in FEATURE_SETS:
    trials = [trial for trial in result.trials if trial.params["features"] == name]
    best = max(trials, key=lambda trial: trial.score)
    hits = [best.transform(test)["Occupancy__class"] == test["Occupancy"] for test in tests]
    print(f"From {name}: {hits[0].mean():.1%} and {hits[1].mean():.1%} on the two test files")
