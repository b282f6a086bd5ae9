"""The search that both Keras scripts here run. They differ in how they number a message's words.

The data is the file SMSSpamCollection of UCI's SMS Spam Collection, by Almeida and Gómez Hidalgo.
Each line is "ham" or "spam", a tab and a message.
https://archive.ics.uci.edu/dataset/228/sms+spam+collection
"""

from cerebro.keras import Estimator
from cerebro.storage import LocalStore
from cerebro.tune import GridSearch, hp_choice


def classifier(params, inputs, lookup):
    """`lookup` is the layer that numbers the words."""
    import keras

    embedding = keras.layers.Embedding(lookup.vocabulary_size(), params["width"])
    layers = [embedding, keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1, "sigmoid")]
    return Estimator(
        model=keras.Sequential([inputs, lookup, *layers]),
        optimizer=keras.optimizers.Adam(params["lr"]),
        loss="binary_crossentropy",
        metrics=["accuracy"],
    )


def search(backend, build, column):
    return GridSearch(
        backend,
        LocalStore("experiments"),
        build,
        {"width": hp_choice([16, 64]), "lr": hp_choice([3e-3, 1e-2])},
        num_epochs=4,
        evaluation_metric="accuracy",
        validation=0.15,
        feature_columns=[column],
        label_columns=["label"],
        visit_order="fixed",  # so that every run gives the same figures
    )
