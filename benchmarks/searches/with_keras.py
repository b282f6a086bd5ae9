"""The contenders on searches from scratch, in Keras."""

import tempfile
from functools import cache, partial

from benchmarks.harness import grids, rounds
from benchmarks.workloads import WORKERS, WORKLOADS, arrays, build_model


def cerebro(workload, folder, spark=False, jit=None, **options):
    from cerebro.backend import SparkBackend
    from cerebro.keras import Estimator

    def build(params):
        return Estimator(
            model=build_model(workload, params), batch_size=params["batch"], jit_compile=jit
        )

    backend = None
    if spark:
        from pyspark.sql import SparkSession

        backend = SparkBackend(SparkSession.builder.master(f"local[{WORKERS}]").getOrCreate())
    return grids.with_cerebro(WORKLOADS[workload], folder, build, backend, **options)


@cache
def data(workload, folder):
    return arrays(workload, folder, "train"), arrays(workload, folder, "val")


def keras_fit(workload, folder, params, steps_per_execution=1, report=None):
    import keras

    train, val = data(workload, folder)
    model = build_model(workload, params)
    model.steps_per_execution = steps_per_execution
    tell = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: report and report(logs))
    options = {"batch_size": params["batch"], "epochs": WORKLOADS[workload].epochs, "verbose": 0}
    return model.fit(*train, validation_data=val, callbacks=[tell], **options).history["val_loss"][
        -1
    ]


def ray_trial(workload, folder, steps_per_execution, params):
    from ray import tune

    from benchmarks.searches.with_keras import keras_fit  # so that a reused actor keeps its data

    keras_fit(workload, folder, params, steps_per_execution, tune.report)


def ray_tune(workload, folder, tuned=False):
    trial = partial(ray_trial, workload, folder, 256 if tuned else 1)
    return grids.with_ray(WORKLOADS[workload], trial, reuse_actors=tuned)


def optuna_worker(workload, folder, steps_per_execution, storage):
    import optuna

    def objective(trial):
        space = WORKLOADS[workload].space
        params = {name: trial.suggest_categorical(name, each) for name, each in space.items()}
        return keras_fit(workload, folder, params, steps_per_execution)

    study = optuna.load_study(study_name="study", storage=storage)
    while study.get_trials(states=[optuna.trial.TrialState.WAITING]):
        study.optimize(objective, n_trials=1)


def optuna_study(workload, folder, tuned=False):
    import optuna

    with tempfile.TemporaryDirectory() as results:
        storage, grid = f"sqlite:///{results}/study", WORKLOADS[workload].grid
        study = optuna.create_study(study_name="study", storage=storage)
        order = grids.dearest_first(grid) if tuned else grid
        for params in order:
            study.enqueue_trial(params)
        worker = partial(optuna_worker, workload, folder, 256 if tuned else 1)
        grids.in_processes(worker, [storage] * WORKERS)
        return {"losses": [study.trials[order.index(params)].value for params in grid]}


def bare_trial(workload, folder, params):
    """The in-graph loop alone: all data in memory, and no hops, checkpoints or logs."""
    import tensorflow as tf

    model, size = build_model(workload, params), params["batch"]
    train, val = (tuple(map(tf.constant, split)) for split in data(workload, folder))
    model.optimizer.build(model.trainable_variables)

    def looped(method):
        specs = tuple(tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in train)
        step = tf.function(method).get_concrete_function(specs)

        @tf.function
        def loop(rows, order):
            for start in tf.range(0, tf.size(order), size):
                step(tuple(tf.gather(each, order[start : start + size]) for each in rows))

        return loop

    training, validating = looped(model.train_step), looped(model.test_step)
    for _ in range(WORKLOADS[workload].epochs):
        training(train, tf.random.shuffle(tf.range(len(train[1]))))
        model.reset_metrics()
        validating(val, tf.range(len(val[1])))
    return float(model.get_metrics_result()["loss"])


def bare_loop(workload, folder):
    return grids.with_processes(WORKLOADS[workload], partial(bare_trial, workload, folder))


CONTENDERS = {
    "cerebro": cerebro,
    "cerebro-unfused": partial(cerebro, fuse=False),
    "cerebro-jit": partial(cerebro, jit=True),
    "cerebro-no-xla": partial(cerebro, jit=False),
    "cerebro-spark": partial(cerebro, spark=True),
    "bare-loop": bare_loop,
    "ray-tuned": partial(ray_tune, tuned=True),
    "optuna-tuned": partial(optuna_study, tuned=True),
    "optuna": optuna_study,
    "ray": ray_tune,
}

if __name__ == "__main__":
    rounds.answer(CONTENDERS)
