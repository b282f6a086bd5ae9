"""One contender's whole search: `python -m benchmarks.contenders NAME WORKLOAD FOLDER`.

Its last line of output is JSON, with each trial's last validation loss in the grid's order.
"""

import json
import os
import sys
import tempfile
from functools import cache, partial
from multiprocessing import get_context

from benchmarks.workloads import WORKERS, WORKLOADS, arrays, model_of

ONE_THREAD = dict.fromkeys(
    ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"), "1"
)


def cerebro(workload, folder, spark=False, jit=False):
    from cerebro.backend import LocalBackend, SparkBackend
    from cerebro.events import HopFinished
    from cerebro.keras import Estimator
    from cerebro.storage import LocalStore
    from cerebro.tune import GridSearch, hp_choice
    from tests.faults import journalled

    def build(params):
        return Estimator(
            model=model_of(workload, params), batch_size=params["batch"], jit_compile=jit
        )

    backend = LocalBackend(WORKERS)
    if spark:
        from pyspark.sql import SparkSession

        backend = SparkBackend(SparkSession.builder.master(f"local[{WORKERS}]").getOrCreate())
    store, work = LocalStore(folder), WORKLOADS[workload]
    space = {name: hp_choice(options) for name, options in work.space.items()}
    result = GridSearch(backend, store, build, space, work.epochs).fit_on_prepared_data()
    hops = journalled(store, result.name, HopFinished)
    computing = sum(
        hop.seconds - (hop.outcome.waited or 0) for hop in hops if hop.kind in ("train", "validate")
    )
    busy = computing / WORKERS / (hops[-1].at - hops[0].sent)
    return {
        "losses": [trial.score for trial in result.trials],
        "computing": busy,
        "name": result.name,
    }


@cache
def data(workload, folder):
    return arrays(workload, folder, "train"), arrays(workload, folder, "val")


def keras_fit(workload, folder, params, steps_per_execution=1, report=None):
    import keras

    train, val = data(workload, folder)
    model = model_of(workload, params)
    model.steps_per_execution = steps_per_execution
    tell = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: report and report(logs))
    options = {"batch_size": params["batch"], "epochs": WORKLOADS[workload].epochs, "verbose": 0}
    return model.fit(*train, validation_data=val, callbacks=[tell], **options).history["val_loss"][
        -1
    ]


def ray_trial(workload, folder, steps_per_execution, params):
    from ray import tune

    from benchmarks.contenders import keras_fit  # so that a reused actor keeps its data

    keras_fit(workload, folder, params, steps_per_execution, tune.report)


def ray_tune(workload, folder, tuned=False):
    os.environ.update(
        ONE_THREAD, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
    )
    os.environ["PYTHONPATH"] = os.getcwd()  # noqa: PTH109
    import ray
    from ray import tune

    ray.init(num_cpus=WORKERS, num_gpus=0, include_dashboard=False)
    work = WORKLOADS[workload]
    with tempfile.TemporaryDirectory() as results:
        trials = tune.Tuner(
            partial(ray_trial, workload, folder, 256 if tuned else 1),
            param_space={name: tune.grid_search(options) for name, options in work.space.items()},
            tune_config=tune.TuneConfig(reuse_actors=tuned),
            run_config=tune.RunConfig(storage_path=results, verbose=0),
        ).fit()
    ray.shutdown()
    return {
        "losses": [next(t.metrics["val_loss"] for t in trials if t.config == p) for p in work.grid]
    }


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
        order = dearest_first(grid) if tuned else grid
        for params in order:
            study.enqueue_trial(params)
        worker = partial(optuna_worker, workload, folder, 256 if tuned else 1)
        in_processes(worker, [storage] * WORKERS)
        return {"losses": [study.trials[order.index(params)].value for params in grid]}


def bare_trial(workload, folder, params):
    """The in-graph loop alone: all data in memory, and no hops, checkpoints or logs."""
    import tensorflow as tf

    model, size = model_of(workload, params), params["batch"]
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
    grid = WORKLOADS[workload].grid
    order = dearest_first(grid)
    losses = in_processes(partial(bare_trial, workload, folder), order)
    return {"losses": [losses[order.index(params)] for params in grid]}


def dearest_first(grid):
    """So that the two processes end together."""
    return sorted(grid, key=lambda params: (-params["width"], params["batch"]))


def in_processes(function, items):
    os.environ.update(ONE_THREAD)
    with get_context("spawn").Pool(WORKERS) as pool:
        return pool.map(function, items, chunksize=1)


CONTENDERS = {
    "cerebro": cerebro,
    "cerebro-jit": partial(cerebro, jit=True),
    "cerebro-spark": partial(cerebro, spark=True),
    "bare-loop": bare_loop,
    "ray-tuned": partial(ray_tune, tuned=True),
    "optuna-tuned": partial(optuna_study, tuned=True),
    "optuna": optuna_study,
    "ray": ray_tune,
}

if __name__ == "__main__":
    print("\n" + json.dumps(CONTENDERS[sys.argv[1]](*sys.argv[2:])))
