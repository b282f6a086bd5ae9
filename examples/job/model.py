"""The builder that job.toml names."""

from cerebro.keras import Estimator


def build(params, summary):
    import keras  # here, so that only the workers load it

    x = summary.features
    model = keras.Sequential(
        [
            keras.Input(x.shape),
            keras.layers.Normalization(mean=x.mean, variance=x.variance),
            keras.layers.Dense(params["width"], "relu"),
            keras.layers.Dense(len(summary.labels.classes), "softmax"),
        ]
    )
    return Estimator(
        model=model,
        optimizer=keras.optimizers.Adam(params["lr"]),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
