"""Is the room occupied? From a table to a tested model that runs without Cerebro.

    python examples/occupancy.py FOLDER

FOLDER holds datatraining.txt and datatest2.txt of UCI's Occupancy Detection data set, by Candanedo
and Feldheim (Energy and Buildings 112, 2016). It has a row for each minute.
https://archive.ics.uci.edu/dataset/357/occupancy+detection
"""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd
from sklearn.metrics import f1_score

from cerebro.backend import LocalBackend
from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.tune import GridSearch, Holdout, Scorer, hp_choice

FEATURE_SETS = {
    "air": ["Temperature", "Humidity", "CO2"],
    "light": ["Temperature", "Light"],
    "all": ["Temperature", "Humidity", "Light", "CO2"],
}
SERVE = """
import sys
import pandas as pd
import tensorflow as tf

model = tf.saved_model.load("occupancy_model").signatures["serving_default"]
rows = pd.read_csv(sys.argv[1])
found = model(**{name: tf.constant(rows[name]) for name in model.structured_input_signature[1]})
hits = found["Occupancy__class"].numpy() == rows["Occupancy"]
print(f"Without Cerebro, accuracy: {hits.mean():.1%}")
"""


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
train, test = folder / "datatraining.txt", folder / "datatest2.txt"
if not (train.is_file() and test.is_file()):
    parser.error(f"{folder} is no folder with {train.name} and {test.name}")

search = GridSearch(
    LocalBackend(2),
    LocalStore("experiments"),
    build,
    {"features": hp_choice(list(FEATURE_SETS)), "lr": 0.03},
    num_epochs=10,
    # The room is mostly empty, so accuracy would flatter a model that always says so.
    evaluation_metric=Scorer(lambda y, p: f1_score(y, p > 0.5), "max", "f1"),
    # Neighbouring minutes are nearly equal, so a random split would flatter every trial.
    validation=Holdout(0.25, time="date"),
    label_columns=["Occupancy"],
    visit_order="fixed",  # so that every run gives the same figures
)
result = search.fit(pd.read_csv(train))

# For the same reason these intervals resample blocks of time, and not single rows.
scores = result.evaluate(pd.read_csv(test)).set_index("metric")
for name, row in scores.loc[["f1", "accuracy"]].iterrows():
    print(f"On later days, {name}: {row['value']:.1%}, from {row['low']:.1%} to {row['high']:.1%}")

result.export("occupancy_model")
subprocess.run([sys.executable, "-c", SERVE, test], check=True)
