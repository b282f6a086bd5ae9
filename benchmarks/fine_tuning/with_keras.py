"""The contenders on workload D in Keras."""

from functools import cache, partial

from benchmarks.fine_tuning import bases, by_hand
from benchmarks.harness import grids, rounds
from benchmarks.workloads import IMAGES, arrays, seed_of


def base_of(folder):
    import keras
    from safetensors.numpy import load_file

    convolutions = [
        keras.layers.Conv2D(channels, 3, stride, "same", activation="relu")
        for channels, stride in bases.CONVOLUTIONS
    ]
    pooling = keras.layers.GlobalAveragePooling2D()
    base = keras.Sequential([keras.Input(IMAGES.shape), *convolutions, pooling])
    weights = load_file(bases.file_in(folder))
    for number, layer in enumerate(convolutions):
        kernel = weights[f"{number}.weight"].transpose(2, 3, 1, 0)
        layer.set_weights([kernel, weights[f"{number}.bias"]])
    base.trainable = False
    return base


def build_model(params, base=None):
    """The head, on the base or else on the base's outputs."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(seed_of(params))
    width = bases.CONVOLUTIONS[-1][0]
    below = [keras.Input((width,))] if base is None else [keras.Input(IMAGES.shape), base]
    head = [
        layers.Dropout(params["dropout"]),
        layers.Dense(bases.HEAD_WIDTH, "relu"),
        layers.Dense(10, "softmax"),
    ]
    model = keras.Sequential([*below, *head])
    model.compile(
        keras.optimizers.Adam(params["lr"]), "sparse_categorical_crossentropy", jit_compile=False
    )
    return model


def cerebro(workload, folder, visit_order="dynamic", fuse="auto", **options):
    from cerebro.keras import Estimator

    def build(params):
        model = build_model(params, base_of(folder))
        return Estimator(model=model, batch_size=params["batch"], **options)

    return grids.with_cerebro(IMAGES, folder, build, visit_order=visit_order, fuse=fuse)


@cache
def data(folder):
    return arrays("D", folder, "train"), arrays("D", folder, "val")


def fit(model, splits, params, callbacks=None):
    model.steps_per_execution = 256
    options = {"validation_data": splits[1], "callbacks": callbacks, "verbose": 0}
    return model.fit(*splits[0], params["batch"], IMAGES.epochs, **options).history["val_loss"][-1]


def ray_trial(folder, params):
    import keras
    from ray import tune

    tell = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: tune.report(logs))
    fit(build_model(params, base_of(folder)), data(folder), params, [tell])


def ray_tune(workload, folder):
    def trial(params):
        from benchmarks.fine_tuning.with_keras import ray_trial  # so an actor keeps its data

        ray_trial(folder, params)

    return grids.with_ray(IMAGES, trial, reuse_actors=True)


def outputs_of(folder, images):
    return base_of(folder).predict(images, 64, verbose=0)


def head_trial(splits, params):
    return fit(build_model(params), splits, params)


CONTENDERS = {
    "cerebro": cerebro,
    "hand-made": partial(by_hand.search, outputs_of, head_trial),
    "ray-tuned": ray_tune,
    "cerebro-unfused": partial(cerebro, fuse=False),
    "cerebro-fixed": partial(cerebro, visit_order="fixed"),
    "cerebro-unshared": partial(cerebro, visit_order="fixed", cache_frozen=False),
}

if __name__ == "__main__":
    rounds.answer(CONTENDERS)
