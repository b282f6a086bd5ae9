"""Pretrain on the digits 0 to 4, then search for when to unfreeze the base on 5 to 9.

    python examples/fine_tuning.py
    mlflow ui --backend-store-uri sqlite:///mlflow.db

The data ships with scikit-learn: UCI's Optical Recognition of Handwritten Digits, by Alpaydin and
Kaynak.
"""

import keras
import pandas as pd
from sklearn.datasets import load_digits

from cerebro.backend import LocalBackend
from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.tracking import MLflowLogger
from cerebro.tune import ASHASearch, hp_choice, hp_loguniform, load_result, train

store = LocalStore("experiments")


def classifier(base, lr, **options):
    return Estimator(
        model=keras.Sequential([keras.Input((8, 8, 1)), base, keras.layers.Dense(5, "softmax")]),
        optimizer=keras.optimizers.Adam(lr),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
        **options,
    )


def pretrain(params):
    convolutions = [keras.layers.Conv2D(filters, 3, activation="relu") for filters in (8, 16)]
    return classifier(keras.Sequential([*convolutions, keras.layers.Flatten()], name="base"), 1e-2)


def fine_tune(params):
    base = load_result(store, "pretrained").keras().get_layer("base")
    base.trainable = params["frozen_epochs"] == 0

    def unfreeze(model, epoch, logs):
        model.get_layer("base").trainable = epoch + 1 >= params["frozen_epochs"]

    return classifier(base, params["lr"], on_epoch_end=unfreeze)


x, y = load_digits(return_X_y=True)
digits = pd.DataFrame({"features": list(x / 16), "label": [f"digit {digit}" for digit in y]})
logger = MLflowLogger("sqlite:///mlflow.db", "fine-tuning")

with LocalBackend(2) as backend:
    train(backend, store, pretrain, digits[y < 5], num_epochs=5, name="pretrained")
    search = ASHASearch(
        backend,
        store,
        fine_tune,
        {"frozen_epochs": hp_choice([0, 1, 2, 9]), "lr": hp_loguniform(low=1e-3, high=3e-2)},
        num_models=9,
        num_epochs=9,
        min_epochs=3,  # a trial is first judged once its choice has had an effect
        evaluation_metric="accuracy",
        loggers=[logger],
    )
    result = search.fit(digits[y >= 5])

print(f"Winner: {result.best_params}, with validation accuracy {result.best_trial.score:.1%}")
print(f"Its model in MLflow: {logger.model_uri}")
