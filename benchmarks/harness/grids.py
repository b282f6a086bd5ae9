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
    from cerebro.tune import ASHASearch, GridSearch, hp_choice

    backend = backend or LocalBackend(WORKERS)
    if isinstance(work.space, list):
        space = hp_choice(work.space)
    else:
        space = {name: hp_choice(values) for name, values in work.space.items()}
    if work.folds:
        return _cross_validate(work, store, build, backend, space, options)
    if work.asha:
        search = ASHASearch(backend, store, build, space, len(work.grid), work.epochs, **options)
        result = search.fit_on_prepared_data()
        return {"losses": [min(list_losses(result))], "name": result.name}
    result = GridSearch(backend, store, build, space, work.epochs, **options).fit_on_prepared_data()
    return {"losses": list_losses(result), "name": result.name}


def _cross_validate(work, store, build, backend, space, options):
    """Search on all the rows, in a store of its own, so that each contender prepares the folds."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from cerebro.tune import GridSearch, KFold

    table = pa.concat_tables(pq.read_table(f"{store}/{split}_data") for split in ("train", "val"))
    with tempfile.TemporaryDirectory() as own:
        options = options | {"validation": KFold(work.folds)}
        result = GridSearch(backend, own, build, space, work.epochs, **options).fit(table)
        return {"losses": list_losses(result)}


def list_losses(result):
    for trial in result.trials:
        if trial.error:
            raise RuntimeError(f"Trial {trial.id} failed: {trial.error}")
    return [trial.score for trial in result.trials]


def with_ray(work, trial, reuse_actors, order=None):
    """`trial(params)` reports "val_loss". Ray takes the points in `order`, or else the grid's."""
    os.environ.update(ONE_THREAD | LOOPBACK_ONLY)
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # or trials yield to all else
    paths = [str(Path.cwd()), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    import ray
    from ray import tune

    def run_trial(config):
        trial(config["params"])

    with tempfile.TemporaryDirectory() as results:
        # Without this file Ray asks three clouds' metadata services where it runs, whatever
        # RAY_USAGE_STATS_ENABLED says.
        Path(results, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = results
        ray.init(num_cpus=WORKERS, num_gpus=0, include_dashboard=False)
        trials = tune.Tuner(
            run_trial,
            param_space={"params": tune.grid_search(order or work.grid)},
            tune_config=tune.TuneConfig(reuse_actors=reuse_actors),
            run_config=tune.RunConfig(storage_path=results, verbose=0),
        ).fit()
        ray.shutdown()
    for error in trials.errors:
        raise error
    assert len(trials) == len(work.grid)
    found = sorted(trials, key=lambda each: work.grid.index(each.config["params"]))
    return {"losses": [each.metrics["val_loss"] for each in found]}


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
