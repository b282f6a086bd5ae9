import logging
import os
import signal
import socket
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Worker

from cerebro.backend import DaskBackend
from cerebro.backend.base import get_engine
from cerebro.backend.dask import task
from cerebro.backend.dask.cluster import Host
from cerebro.backend.pool import Joined, Lost
from cerebro.comm.messages import Ticket
from cerebro.data.prepare.prepared import PreparedData
from cerebro.data.sources.source import ColumnRequest, PrepareOptions
from cerebro.errors import ConfigError, DataError, SearchFailed
from cerebro.jobs import assembly, schema
from cerebro.tune import hp_choice
from tests import faults
from tests.backend.dask_clusters import dask_frame, is_idle, local_cluster, task_keys
from tests.faults import numpy_striker, still_alive, victims, wait_until
from tests.linear import assert_sequential, linear
from tests.models import make_table, search, tiny
from tests.tables import partitions


def children_of(client):
    """The workers that run under the cluster's Dask workers."""
    parents = map(psutil.Process, set(client.run(os.getpid).values()))
    children = [child for parent in parents for child in parent.children()]
    return {child.pid for child in children if "cerebro-worker" in child.cmdline()}


@contextmanager
def news_of(backend):
    with get_engine(backend).workers(get_engine(backend).plan(), {}) as pool:
        news = pool.subscribe()

        def next_of(kind):
            found = news.get(timeout=200)
            assert isinstance(found, kind), found
            return found

        yield next_of


def job_with(**backend):
    search = {"method": "grid", "epochs": 1}
    return schema.parse(
        {"estimator": "", "store": "s", "data": {}, "search": search, "backend": backend}
    )


def test_the_client_is_the_current_one_or_the_error_says_how_to_make_one(dask_client):
    with pytest.raises(ConfigError, match="got none, and none is current"):
        DaskBackend()
    with pytest.raises(ConfigError, match=r"got 'tcp://127.0.0.1:1'. Start one with Client"):
        DaskBackend("tcp://127.0.0.1:1")
    with pytest.raises(ConfigError, match="no such interface"):
        DaskBackend(dask_client, nics="absent0")
    with dask_client.as_current():
        plan = get_engine(DaskBackend()).plan()
    assert (plan.workers, plan.listen_on, plan.dial) == (2, "127.0.0.1", "127.0.0.1")


def test_without_dask_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "cerebro.backend.dask.cluster")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ConfigError, match=r'pip install "cerebro-hopper\[dask\]"'):
        DaskBackend()


def test_workers_share_the_threads_that_dask_has():
    with local_cluster(n_workers=6, threads_per_worker=4, processes=False) as client:
        plans = [get_engine(DaskBackend(client, asked)).plan() for asked in (None, 1, 7, 24)]
        assert [(p.workers, p.grant.cores) for p in plans] == [(6, 4), (1, 4), (7, 2), (24, 1)]
        with pytest.warns(UserWarning, match="num_workers is 25, but Dask has 24 thread"):
            assert get_engine(DaskBackend(client, 25, start_timeout=0.1)).plan().workers == 24


@pytest.mark.slow
def test_a_cluster_that_is_empty_or_closed_is_reported(store):
    with local_cluster(n_workers=0, processes=False) as client:
        backend = DaskBackend(client, start_timeout=0.2)
        for count in (None, 2):
            with pytest.raises(SearchFailed, match=r"no worker for 0.2 s. Scale"):
                backend.prepare_data(store, dask_frame(make_table(9)), 0.25, count)
    with pytest.raises(ConfigError, match="Client has been closed"):
        get_engine(backend).plan()


def test_a_worker_takes_a_seat_that_another_has_left():
    seats, hosts = task.Seats(1), [Host(name, "machine", 1) for name in "ab"]
    assert [seats.take(key, hosts) for key in "xyz"] == [*hosts, None]
    seats.leave("y")
    assert seats.take("z", hosts) == hosts[1]


@pytest.mark.slow
def test_a_task_that_dask_runs_on_a_successor_starts_nothing(dask_client):
    order = task._Order("key", "Worker-gone", Ticket("127.0.0.1", 1, "c0ffee", 1, 30))
    assert dask_client.submit(order.carry_out, pure=False).result() == "lost its Dask worker."
    assert "c0ffee" not in repr(order.carry_out)


def test_a_job_gets_a_cluster_on_loopback_or_joins_the_one_named(dask_client):
    def listening():
        found = psutil.Process().net_connections("tcp")
        return {each.laddr for each in found if each.status == psutil.CONN_LISTEN}

    before = listening()
    with assembly.open_backend(job_with(kind="dask", workers=3, prefetch=1), 0) as backend:
        assert (
            get_engine(backend).plan().workers,
            get_engine(backend).options.reading.prefetch,
        ) == (
            3,
            1,
        )
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
    assert wait_until(lambda: listening() <= before, 30)

    address = dask_client.scheduler.address
    with assembly.open_backend(job_with(kind="dask", address=address), 0) as backend:
        assert get_engine(backend).plan().workers == 2
    assert len(dask_client.nthreads()) == 2


@pytest.mark.slow
def test_a_with_block_keeps_the_tasks_until_it_ends(dask_client):
    with DaskBackend(dask_client) as backend:
        with get_engine(backend).workers(get_engine(backend).plan(), {}):
            assert wait_until(lambda: len(children_of(dask_client)) == 2)
        assert len(children_of(dask_client)) == 2
    assert not children_of(dask_client)


def test_a_jobs_bad_address_is_explained():
    def open_(address):
        with assembly.open_backend(job_with(kind="dask", address=address), 0):
            pass

    with pytest.raises(ConfigError, match=r'"backend.address" must be like "tcp://'):
        open_("http://127.0.0.1:1")
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": 0.2}):
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(SearchFailed, match=r"No Dask scheduler answers at tcp://127.0.0.1"):
            open_(f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.slow
def test_a_killed_dask_worker_costs_only_its_hop(dask_client, store, tmp_path, caplog, monkeypatch):
    secrets, start = set(), task.DaskTask.__init__

    def noting(self, cluster, seats, ticket):
        secrets.add(ticket.secret)
        start(self, cluster, seats, ticket)

    def build(params):
        return linear(params, on_batch_end=numpy_striker(tmp_path, {1: faults.kill_task}))

    monkeypatch.setattr(task.DaskTask, "__init__", noting)
    backend, before = DaskBackend(dask_client), set(dask_client.nthreads())
    backend.prepare_data(store, dask_frame(make_table()), 0.25)
    with caplog.at_level(logging.WARNING, "cerebro"):
        result = search(backend, store, build, {"lr": hp_choice([0.1, 0.01])}, epochs=3)

    assert [trial.status for trial in result.trials] == ["completed"] * 2
    assert [sorted(epoch) for t in result.trials for epoch in t.visits] == [[0, 1]] * 6
    assert_sequential(result, linear, store)
    assert "is being replaced: it lost its Dask worker" in caplog.text
    assert victims(tmp_path)
    assert not still_alive(victims(tmp_path), 0)
    dask_client.wait_for_workers(2)
    assert set(dask_client.nthreads()) != before
    assert not children_of(dask_client)
    assert wait_until(lambda: is_idle(dask_client), 30)
    told = repr([caplog.text, dask_client.get_worker_logs(), dask_client.get_events()])
    told += repr([dask_client.get_scheduler_logs(), dask_client.cluster.scheduler.transition_log])
    assert "cerebro-worker" in told
    assert [secret in told for secret in secrets] == [False]


@pytest.mark.slow
def test_workers_follow_dasks_gpus_through_a_restart(dask_client):
    def show(gpus, address):
        dask_client.run(lambda: os.environ.update(CUDA_VISIBLE_DEVICES=gpus), workers=[address])

    first, second = sorted(dask_client.nthreads())
    show("7,6,5", first)
    show("6,5,7", second)
    pids = dask_client.run(os.getpid)
    try:
        with news_of(DaskBackend(dask_client)) as next_of:
            places = [next_of(Joined).link.place for _ in range(2)]
            parents = {psutil.Process(place.pid).ppid(): place.device for place in places}
            assert parents == {pids[first]: "gpu:7", pids[second]: "gpu:6"}
            assert dask_client.submit(abs, -1).result(60) == 1, "Dask keeps its threads"

            dask_client.restart()
            assert ["lost its Dask" in next_of(Lost).reason for _ in range(2)] == [True] * 2
            again = {next_of(Joined).link.place.pid for _ in range(2)}
            assert not still_alive([place.pid for place in places])
            assert children_of(dask_client) == again
        assert not children_of(dask_client)
    finally:
        dask_client.run(lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""))


@pytest.mark.slow
def test_on_a_threaded_cluster_a_retired_dask_worker_is_replaced_when_another_comes():
    with local_cluster(processes=False) as client, news_of(DaskBackend(client)) as next_of:
        places = {(p := next_of(Joined).link.place).worker: p for _ in range(2)}
        client.retire_workers([min(client.nthreads())], close_workers=True)
        lost = next_of(Lost)
        assert (lost.reason, lost.final) == ("lost its Dask worker.", False)
        assert not still_alive([places[lost.worker].pid])
        assert wait_until(lambda: len(task_keys(client)) == 1, 30)

        async def another():
            options = {"host": "127.0.0.1", "nthreads": 1, "memory_limit": 0}
            return await Worker(client.scheduler.address, **options)

        extra = client.sync(another)
        assert next_of(Joined).link.place.worker == lost.worker
        assert len(task_keys(client)) == 2
        client.sync(extra.close)


@pytest.mark.slow
def test_an_interrupted_search_leaves_no_task_and_no_process(dask_client, store, tmp_path):
    def build(params):
        return linear(params, on_batch_end=numpy_striker(tmp_path, {0: faults.freeze}))

    def interrupt():
        if wait_until(lambda: any(mark.read_text() for mark in tmp_path.glob("struck-*"))):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    backend = DaskBackend(dask_client, heartbeat_timeout=300)
    with pytest.raises(KeyboardInterrupt):
        search(backend, store, build, data=dask_frame(make_table()))
    assert not children_of(dask_client)
    assert wait_until(lambda: is_idle(dask_client), 30)


@pytest.fixture
def own_client():
    """For a test that kills a worker, which Dask does not always start again."""
    with local_cluster() as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("same_rows", [True, False])
def test_a_dask_worker_may_die_while_the_table_is_prepared(own_client, store, same_rows):
    def part(rows):
        rng = np.random.default_rng()
        rows = rows.iloc[rng.permutation(len(rows))]
        return rows if same_rows else rows.assign(n=rng.integers(2**60, size=len(rows)))

    table = pd.DataFrame({"n": range(80), "flag": np.arange(80) % 4 == 0})
    frame = dask_frame(table, 8).map_partitions(part, meta=table[:0])
    prepared = PreparedData(store, store.train_path, store.val_path)
    with closing(
        get_engine(DaskBackend(own_client)).source(store, frame, ColumnRequest((), True))
    ) as source:
        assert source.digests
        keys = own_client.has_what()
        os.kill(own_client.run(os.getpid)[max(keys, key=lambda a: len(keys[a]))], signal.SIGKILL)
        if same_rows:
            prepared.write(source, PrepareOptions("flag", 0, 2))
            assert sorted(pd.concat(partitions(store.val_path))["n"]) == list(range(0, 80, 4))
            assert sorted(pd.concat(partitions(store.train_path))["n"]) == [
                n for n in range(80) if n % 4
            ]
        else:
            with pytest.raises(DataError, match="changed while it was being prepared"):
                prepared.write(source, PrepareOptions("flag", 0, 2))


@pytest.mark.slow
def test_transform_is_lazy_and_loads_the_model_once_a_process(
    backend, dask_client, store, tmp_path
):
    def build(params):
        import keras

        with Path(tmp_path, f"built-{os.getpid()}").open("a") as mark:
            mark.write(".")
        inputs = keras.Input((4,))
        doubled = keras.layers.Lambda(lambda x: 2 * x)(inputs)  # so loading it calls the builder
        return tiny(params, model=keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(doubled)))

    def builds():
        marks = [tmp_path / f"built-{pid}" for pid in dask_client.run(os.getpid).values()]
        return [len(mark.read_text()) for mark in marks if mark.exists()]

    result = search(backend, store, build, data=dask_frame(make_table()), missing="drop")
    table = make_table(60, seed=1).assign(n=range(60)).set_axis(np.arange(60) // 2 * 7)
    table["features"] = [None if n == 40 else row for n, row in enumerate(table["features"])]
    frame = dask_frame(table.rename_axis("id"), 6)
    frame = frame[frame["n"] >= 10]

    predicted = result.transform(frame)
    assert (builds(), predicted.divisions) == ([], frame.divisions)
    parts = dask_client.gather(dask_client.compute(predicted.to_delayed()))
    assert len(parts[0]) == 0
    for part in parts:
        pd.testing.assert_frame_equal(part[:0], predicted._meta, check_index_type=False)
    expected = result.transform(table.rename_axis("id")[10:]).astype({"label__class": "Int64"})
    assert expected["label__class"].isna().sum() == 1
    pd.testing.assert_frame_equal(pd.concat(parts), expected, rtol=1e-5)
    again = result.set_output_columns(["p"]).transform(frame)["p"]
    np.testing.assert_allclose(dask_client.compute(again).result(), expected["label__output"], 1e-5)
    assert set(builds()) == {1}
    np.testing.assert_allclose(again.compute(scheduler="threads"), expected["label__output"], 1e-5)
    with pytest.raises(DataError, match='no column "features"'):
        result.transform(frame[["n"]])
