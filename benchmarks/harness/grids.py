"""Running a workload's grid with Cerebro, with Ray Tune, or in plain processes."""

import os
import tempfile
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness.rounds import LOOPBACK_ONLY
from benchmarks.workloads import WORKERS

ONE_THREAD = dict.fromkeys(
    ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


def with_cerebro(work, store, build, backend=None, **options):
    """The report of a search on the store's prepared data."""
    from cerebro.backend import LocalBackend
    from cerebro.tune import GridSearch, hp_choice

    space = {name: hp_choice(values) for name, values in work.space.items()}
    search = GridSearch(
        backend or LocalBackend(WORKERS), store, build, space, work.epochs, **options
    )
    result = search.fit_on_prepared_data()
    for trial in result.trials:
        if trial.error:
            raise RuntimeError(f"Trial {trial.id} failed: {trial.error}")
    return {"losses": [trial.score for trial in result.trials], "name": result.name}


def with_ray(work, trial, reuse_actors, order=None):
    """`trial(params)` reports "val_loss". Ray takes the points in `order`, or else its own."""
    os.environ.update(ONE_THREAD | LOOPBACK_ONLY)
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # or trials yield to all else
    paths = [str(Path.cwd()), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    import ray
    from ray import tune
    from ray.tune.search import BasicVariantGenerator

    with tempfile.TemporaryDirectory() as results:
        # Without this file Ray asks three clouds' metadata services where it runs, whatever
        # RAY_USAGE_STATS_ENABLED says.
        Path(results, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = results
        ray.init(num_cpus=WORKERS, num_gpus=0, include_dashboard=False)
        trials = tune.Tuner(
            trial,
            param_space={name: tune.grid_search(values) for name, values in work.space.items()},
            tune_config=tune.TuneConfig(
                reuse_actors=reuse_actors,
                num_samples=0 if order else 1,
                search_alg=order and BasicVariantGenerator(points_to_evaluate=order),
            ),
            run_config=tune.RunConfig(storage_path=results, verbose=0),
        ).fit()
        ray.shutdown()
    for error in trials.errors:
        raise error
    assert len(trials) == len(work.grid)
    return {
        "losses": [next(t.metrics["val_loss"] for t in trials if t.config == p) for p in work.grid]
    }


def with_processes(work, trial):
    """`trial(params)` returns its loss."""
    order = dearest_first(work.grid)
    losses = in_processes(trial, order)
    return {"losses": [losses[order.index(params)] for params in work.grid]}


def dearest_first(grid):
    """So that the two processes end together."""
    return sorted(grid, key=lambda params: (-params["width"], params["batch"]))


@contextmanager
def processes():
    """A pool with a process for each worker, and one thread in each."""
    os.environ.update(ONE_THREAD)
    with get_context("spawn").Pool(WORKERS) as pool:
        yield pool


def in_processes(function, items):
    with processes() as pool:
        return pool.map(function, items, chunksize=1)


def bytes_under(*folders):
    return sum(f.stat().st_size for each in folders for f in Path(each).rglob("*") if f.is_file())
