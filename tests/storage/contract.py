"""What every store must do. A test module imports these, and supplies the fixture `any_store`."""

import io
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pandas as pd
import pytest

from cerebro import events
from cerebro.backend import LocalBackend
from cerebro.data.loading.loader import DataLoader
from cerebro.data.loading.options import ReadOptions
from cerebro.driver import housekeeping
from cerebro.errors import StoreError
from cerebro.storage import lease, retry, segments
from cerebro.storage.search_folder import SearchFolder
from tests.scheduling.test_scheduler import FULL, SPACE
from tests.simulation import Simulation
from tests.tables import open_layout, rows_of, view_of

HOLDER = """
import pickle, sys
from cerebro.storage.search_folder import SearchFolder
with SearchFolder(pickle.load(sys.stdin.buffer), "s").lock() as holder:
    print(holder, flush=True)
    sys.stdin.read()
"""


def test_files_are_written_listed_moved_and_deleted(any_store):
    store, root = any_store, f"{any_store.prefix_path}/a b"
    assert (store.files(root), store.exists(root), store.read_if_present(f"{root}/x")) == (
        [],
        False,
        None,
    )
    for name, content in {"z.gz": b"old", "d/e=1%2F/é": b"", "d2": bytes(12 << 20)}.items():
        store.write(f"{root}/{name}", content)
        assert store.read(f"{root}/{name}") == content
    store.write(f"{root}/z.gz", io.BytesIO(b"newer"))
    assert (store.files(root), store.folders(root)) == (["d/e=1%2F/é", "d2", "z.gz"], ["d"])
    file = store.open(f"{root}/z.gz")
    assert (file.size, file.read(1, 3), file.read(3, 99)) == (5, b"ewe", b"er")
    store.move(f"{root}/z.gz", f"{root}/d2")
    for _ in range(2):
        store.delete(f"{root}/d")
    assert (store.files(root), store.read(f"{root}/d2")) == (["d2"], b"newer")
    assert (
        pickle.loads(pickle.dumps(store)).read(store.absolute(store.relative(f"{root}/d2")))
        == b"newer"
    )


def test_a_journal_grows_and_is_taken_up_by_another_writer(any_store, monkeypatch):
    monkeypatch.setattr(segments, "BATCHES", 4)
    folder, written = SearchFolder(any_store, "s"), [events.TrialExtended(n, 1) for n in range(12)]
    for half in (written[:6], written[6:]):
        journal = folder.journal()
        for event in half:
            journal.append([event])
    assert list(folder.journal().read()) == written


def test_of_many_claimants_no_two_hold_a_name(any_store):
    folder, holding, most = SearchFolder(any_store, "s"), [], []

    def claim(number):
        with folder.lock() as holder:
            if holder is None:
                holding.append(number)
                folder.write("proof", b"")
                most.append(len(holding))
                holding.remove(number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(claim, range(8)))
    assert set(most) == {1}


def test_a_holder_that_is_killed_frees_the_name_at_once(any_store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as process:
        process.stdin.write(pickle.dumps(any_store))
        process.stdin.flush()
        assert process.stdout.readline() == b"None\n"
        with SearchFolder(any_store, "s").lock() as holder:
            assert holder.startswith(f"process {process.pid} on ")
        assert SearchFolder(any_store, "s").is_locked()
        process.kill()
    assert not SearchFolder(any_store, "s").is_locked()
    with SearchFolder(any_store, "s").lock() as holder:
        assert holder is None


def test_a_table_is_prepared_replaced_and_read(any_store):
    path = f"{any_store.prefix_path}/rows.csv"
    any_store.write(path, b"n\n" + b"".join(b"%d\n" % n for n in range(40)))
    LocalBackend(3).prepare_data(any_store, pd.DataFrame({"n": range(100, 200)}), 0.5)
    assert LocalBackend(2).prepare_data(any_store, path, 0.25) == (30, 10)
    layout = open_layout(any_store)
    loader, view = DataLoader(any_store, layout, ReadOptions()), view_of(layout, "n")
    assert sorted(rows_of(loader, view)[0] + rows_of(loader, view, split="val")[0]) == list(
        range(40)
    )


def check_a_lease_from_another_machine_expires_and_its_holder_then_cannot_write(store, monkeypatch):
    folder = SearchFolder(store, "s")
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda self: None)  # as if it were suspended
    with folder.lock():
        (name,) = store.files(folder.path("lock"))
        claim = json.loads(folder.read(f"lock/{name}")) | {"machine": "another"}
        folder.write(f"lock/{name}", json.dumps(claim).encode())
        successor = SearchFolder(pickle.loads(pickle.dumps(store)), "s")
        with successor.lock() as holder:
            assert "if that has died, its hold ends in" in holder
        theirs, publish = [events.TrialExtended(1, 1)], store.volume.publish

        def publish_after_a_stall(staged, target):
            monkeypatch.setattr(lease, "LIFE_S", 0)
            with successor.lock() as holder:
                assert holder is None
                successor.journal().append(theirs)
            publish(staged, target)

        monkeypatch.setattr(store.volume, "publish", publish_after_a_stall)
        with pytest.raises(StoreError, match="Another process took over"):
            folder.journal().append([events.TrialExtended(0, 1)])
        with pytest.raises(StoreError, match="Another process took over"):
            folder.write("file", b"")
    assert list(folder.journal().read()) == theirs


def test_a_search_is_removed_and_then_its_table_is_freed(any_store):
    store, table = any_store, "data/0123456789abcdef"
    LocalBackend(1).prepare_data(store.nest(table), pd.DataFrame({"x": range(9)}), 0.3)
    store.delete(store.absolute(f"{table}/data"))  # the notes of that nested store
    simulation, folder = Simulation(FULL, SPACE, (1, 1)), SearchFolder(store, "s")
    created = simulation.journal[0]
    val = replace(created.layout.val, folder=f"{table}/val_data")
    history = [replace(created, layout=replace(created.layout, val=val)), events.SearchPaused()]
    with closing(folder.journal()) as journal:
        for event in history:
            journal.append([event])
    folder.write("notes.txt", b"mine")
    assert housekeeping.free(store, housekeeping.find_garbage(store)).tables == {}
    assert (list(folder.journal().read()), housekeeping.find_garbage(store).size) == (history, 0)
    housekeeping.remove_search(folder)
    assert housekeeping.free(store, housekeeping.find_garbage(store)).size > 0
    assert store.files(store.prefix_path) == ["runs/s/notes.txt"]


def test_a_file_that_does_not_exist_is_not_waited_for(any_store, monkeypatch):
    monkeypatch.setattr(retry.time, "sleep", lambda seconds: pytest.fail("it was tried again"))
    path = f"{any_store.prefix_path}/absent"
    for read in (any_store.read, lambda path: any_store.open(path).read(0, 1)):
        with pytest.raises(StoreError, match="absent does not exist"):
            read(path)


def test_a_lease_that_could_not_be_released_keeps_nobody_out_for_long(any_store, monkeypatch):
    def refuse(path):
        raise StoreError("refused")

    path = f"{any_store.prefix_path}/lease"
    first, second = lease.Lease(any_store, path), lease.Lease(any_store, path)
    assert first.acquire(wait=False) is None
    with monkeypatch.context() as patch:
        patch.setattr(any_store, "delete", refuse)
        first.release()
    assert not second.is_locked()
    with monkeypatch.context() as patch:  # as another process on this machine sees it
        patch.setattr(lease, "_is_alive", lambda claim, name: True)
        assert second.is_locked()
        patch.setattr(lease, "LIFE_S", -5)
        assert not second.is_locked()
    assert second.acquire(wait=False) is None
    second.release()
    assert any_store.files(path) == []


def test_a_torn_lease_holds_until_it_expires(any_store, monkeypatch):
    path = f"{any_store.prefix_path}/lease"
    any_store.write(f"{path}/torn.json", b"")
    claim = lease.Lease(any_store, path)
    assert "its hold ends in" in claim.acquire(wait=False)
    monkeypatch.setattr(lease, "LIFE_S", -5)
    assert not claim.is_locked()
