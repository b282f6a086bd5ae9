"""One compute-bound trial on warm workers, by hopping and by each mode; and their accuracies."""

import statistics
import tempfile
import time
from collections import defaultdict
from functools import partial

from benchmarks.workloads import WORKERS, build_model, prepare
from cerebro.backend import LocalBackend
from cerebro.keras import DataParallel, Estimator
from cerebro.tune import train
from tests.parallel import tasks

EPOCHS, ROUNDS = 8, 3


def build(mode, params):
    model = build_model("B", {"lr": 1e-3, "width": 24, "batch": 64})
    return Estimator(model=model, batch_size=64, data_parallel=mode and DataParallel(mode, 10))


def seconds(backend, folder, mode, epochs):
    started = time.perf_counter()
    train(backend, folder, partial(build, mode), None, epochs, verbose=0)
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, LocalBackend(WORKERS) as backend:
        prepare("B", folder)
        seconds(backend, folder, None, 1)
        ratios = defaultdict(list)
        for _ in range(ROUNDS):
            hopping = seconds(backend, folder, None, EPOCHS)
            print(f"Hopping took {hopping:.1f} s", flush=True)
            for mode in tasks.MODES:
                ratios[mode].append(seconds(backend, folder, mode, EPOCHS) / hopping)
        scores = [
            tasks.accuracies(backend, folder, task()) for task in (tasks.digits, tasks.curved)
        ]
    for mode in (None, *tasks.MODES):
        each = ratios[mode] or [1]
        print(
            f"{mode or 'hopping':9} {statistics.median(each):.2f} of hopping's time "
            f"({min(each):.2f} to {max(each):.2f}); "
            f"digits {scores[0][mode]:.3f}, curved {scores[1][mode]:.3f}"
        )
