import resource
import shutil
from contextlib import contextmanager

import pytest

from cerebro import events
from cerebro.errors import ConfigError, StoreError
from cerebro.storage import LocalStore, retry
from cerebro.storage.search_folder import SearchFolder


@contextmanager
def files_limited_to(size):
    """As on a full disk, a write stops part of the way."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_the_earlier_state_whole(store, monkeypatch):
    monkeypatch.setattr(retry, "BACK_OFF_S", (0,))
    folder, first = SearchFolder(store, "s"), events.TrialExtended(0, 1)
    journal = folder.journal()
    journal.append([first])
    folder.write("file", b"old")
    with files_limited_to(100):
        with pytest.raises(StoreError, match="after 2 tries"):
            folder.write("file", bytes(1000))
        with pytest.raises(StoreError, match="stored before is whole"):
            journal.append([events.TrialFailed(0, "x" * 1000, "code")])
    assert folder.read("file") == b"old"
    assert list(folder.journal().read()) == [first]
    assert store.files(folder.path("").rstrip("/")) == ["file", "journal/00000000.jsonl"]


def test_a_name_is_held_by_one_at_a_time(store):
    folder = SearchFolder(store, "s")
    with folder.lock() as first, folder.lock() as second:
        assert first is None
        assert second.startswith("process ")
    with folder.lock() as third:
        assert third is None


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", ".hidden", "logs", "a\n", 3, "x" * 200])
def test_a_name_cannot_leave_its_folder(store, name):
    with pytest.raises(ConfigError, match="name is up to 128"):
        SearchFolder(store, name)


def test_a_sweep_spares_files_in_use_and_files_of_others(store):
    folder = SearchFolder(store, "s")
    kept = ["0/1-1.sidecar", "0/1-3.model/card.json", "0/notes.txt"]
    for file in [*kept, "0/1-2.sidecar", "0/.1-4.sidecar.partial", "0/1-5.model/card.json"]:
        folder.write(f"trials/{file}", b"")
    folder.sweep({"trials/0/1-1.sidecar", "trials/0/1-3.model"})
    assert store.files(folder.path("trials")) == kept


def test_paths_inside_a_store_survive_its_move(store, tmp_path):
    store.write(f"{store.train_path}/file", b"rows")
    name = store.relative(f"{store.train_path}/file")
    moved = LocalStore(shutil.move(store.prefix_path, tmp_path / "moved"))
    assert moved.read(moved.absolute(name)) == b"rows"


def test_bad_folders_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="is a file"):
        LocalStore(tmp_path / "file" / "store")
    with pytest.raises(ConfigError, match="local or mounted"):
        LocalStore("s3://bucket/store")
    with pytest.raises(ConfigError, match="overlap"):
        LocalStore(tmp_path, tmp_path / "data", tmp_path / "data" / "val")
