"""Workloads A and B on one GPU: a loop of `model.fit`, and searches whose workers share the card.

Each contender is a whole process. Run it with KERAS_BACKEND=jax, or with TensorFlow's CUDA build.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.workloads import WORKLOADS, arrays, build_model, prepare


def build(workload, params):
    from cerebro.keras import Estimator

    return Estimator(model=build_model(workload, params), batch_size=params["batch"])


def search(workload, folder, workers):
    from cerebro.backend import LocalBackend
    from cerebro.tune import GridSearch, hp_choice

    work = WORKLOADS[workload]
    space = {name: hp_choice(values) for name, values in work.space.items()}
    grid = GridSearch(
        LocalBackend(workers), folder, partial(build, workload), space, work.epochs, verbose=0
    )
    return grid.fit_on_prepared_data().best_trial.score


def fit_loop(workload, folder):
    work, losses = WORKLOADS[workload], []
    rows, held_out = arrays(workload, folder, "train"), arrays(workload, folder, "val")
    for params in work.grid:
        model = build_model(workload, params)
        model.compile(model.optimizer, model.loss, jit_compile=True)
        history = model.fit(*rows, params["batch"], work.epochs, 0, validation_data=held_out)
        losses.append(history.history["val_loss"][-1])
    return min(losses)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        workload, folder, workers = *sys.argv[1:3], int(sys.argv[3])
        print(search(workload, folder, workers) if workers else fit_loop(workload, folder))
        sys.exit()
    for workload in sys.argv[1:] or ("A", "B"):
        with tempfile.TemporaryDirectory() as folder:
            prepare(workload, folder)
            for workers in (1, 2, 0):
                started = time.perf_counter()
                command = [
                    sys.executable,
                    "-m",
                    "benchmarks.gpu.with_keras",
                    workload,
                    folder,
                    str(workers),
                ]
                loss = float(subprocess.check_output(command, text=True).split()[-1])
                who = f"{workers} worker(s)" if workers else "model.fit"
                seconds = time.perf_counter() - started
                print(f"{workload}, {who}: {seconds:.1f} s, best loss {loss:.4f}", flush=True)
