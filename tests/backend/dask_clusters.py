"""Real Dask clusters on loopback, and frames for them."""

from contextlib import contextmanager


@contextmanager
def local_cluster(**options):
    from distributed import Client, LocalCluster

    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "memory_limit": 0,
    }
    with (
        LocalCluster(**settings | options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def dask_frame(frame, partitions=3):
    import dask
    import dask.dataframe as dd

    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(frame, npartitions=partitions, sort=False)


def task_keys(client):
    """Those that the scheduler or any Dask worker still has."""
    known = client.run(lambda dask_worker: list(dask_worker.state.tasks))
    return {*client.cluster.scheduler.tasks, *(key for keys in known.values() for key in keys)}


def is_idle(client):
    return not task_keys(client)
