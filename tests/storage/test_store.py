import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from cerebro import events
from cerebro.errors import ConfigError, StoreError
from cerebro.jobs.assembly import resolve_path
from cerebro.storage import HDFSStore, LocalStore, Store, retry
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.store import opened
from tests.storage.contract import *  # noqa: F403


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


@pytest.fixture
def any_store(store):
    return store


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", ".hidden", "logs", "a\n", 3, "x" * 200])
def test_a_name_cannot_leave_its_folder(store, name):
    with pytest.raises(ConfigError, match="name is up to 128"):
        SearchFolder(store, name)


def test_a_sweep_spares_files_in_use_and_files_of_others(store):
    folder = SearchFolder(store, "s")
    kept = ["0/1-1.sidecar", "0/1-3.model/card.json", "0/1-5.model/notes.md", "0/notes.txt"]
    lost = ["0/1-2.sidecar", "0/.1-4.sidecar.partial", "0/1-5.model/card.json"]
    for file in [*kept, *lost, "0/1-6.model/.card.json.partial"]:
        folder.write(f"trials/{file}", b"")
    folder.sweep({"trials/0/1-1.sidecar", "trials/0/1-3.model"})
    assert store.files(folder.path("trials")) == kept
    assert not folder.exists("trials/0/1-6.model")


def test_paths_inside_a_store_survive_its_move(store, tmp_path):
    store.write(f"{store.train_path}/file", b"rows")
    name = store.relative(f"{store.train_path}/file")
    moved = opened(LocalStore(shutil.move(store.prefix_path, tmp_path / "moved")))
    assert moved.read(moved.absolute(name)) == b"rows"


def test_bad_folders_are_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="is a file"):
        LocalStore(tmp_path / "file" / "store")
    with pytest.raises(ConfigError, match="local or mounted"):
        LocalStore("s3://bucket/store")
    with pytest.raises(ConfigError, match="overlap"):
        LocalStore(tmp_path, tmp_path / "data", tmp_path / "data" / "val")


@pytest.mark.parametrize(
    ("make", "runs"),
    [
        (lambda: HDFSStore("hdfs://master:9000/data/"), "hdfs://master:9000/data/runs"),
        (lambda: HDFSStore("/data", host="master", port=9000), "hdfs://master:9000/data/runs"),
        (lambda: HDFSStore("hdfs://master/a", runs_path="/r"), "hdfs://master/r"),
        (lambda: HDFSStore("hdfs:///data"), "hdfs:///data/runs"),
        (lambda: Store("s3a://bucket"), "s3://bucket/runs"),
        (lambda: Store("s3://key:se/cret@bucket/a?region=x"), "s3://bucket/a/runs"),
        (lambda: Store("gs://bucket/a", runs_path="gs://other/r"), "gs://other/r"),
        (lambda: Store("abfss://box@me.dfs.example/a"), "abfs://box@me.dfs.example/a/runs"),
        (lambda: Store("file:///tmp/../a"), "/a/runs"),
        (lambda: Store("file:/a"), "/a/runs"),
        (lambda: LocalStore("FILE://localhost/a"), "/a/runs"),
        (lambda: Store("hdfs:/data"), "hdfs:///data/runs"),
        (lambda: HDFSStore("hdfs:/data", host="master"), "hdfs://master/data/runs"),
        (lambda: Store("/a/dbfs:/b"), "/a/dbfs:/b/runs"),
    ],
)
def test_uris_are_understood_without_a_connection(make, runs):
    assert make().runs_path == runs


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HDFSStore("hdfs:///master:9000/data"), 'extra slash.*"hdfs://master:9000/data"'),
        (lambda: Store("hdfs:///master:9000/data"), "extra slash"),
        (lambda: Store(Path("hdfs://master:9000/data")), "extra slash"),
        (lambda: Store(Path("s3://me:secret@bucket/a")), "two slashes.*as a string"),
        (lambda: Store("wasbs:/a"), 'put "./" first'),
        (lambda: Store("hdfs://master/at 12:30"), "HDFS does not allow"),
        (lambda: HDFSStore("data"), "must be like"),
        (lambda: HDFSStore("hdfs://a/data", host="b"), "has a, but host or port has b"),
        (lambda: Store("ftp://me:secret@host/a"), "reaches only"),
        (lambda: Store("s3://me:secret@bucket/a", runs_path="/r"), "same file system"),
        (lambda: LocalStore("s3://me:secret@bucket/a"), "local or mounted"),
        (lambda: Store("/a", secret_key="secret"), "has no option"),
        (
            lambda: opened(Store("s3://b", region="x", secret_kee="secret")).exists("s3://b/a"),
            "secret_kee",
        ),
    ],
)
def test_a_bad_uri_is_refused_without_showing_its_secret(make, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        make()
    assert "secret" not in str(refusal.value).replace("secret_ke", "")


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("dbfs:/a/b", "/dbfs/a/b"),
        ("dbfs:///a", "/dbfs/a"),
        ("dbfs:/Volumes/main/default/v", "/Volumes/main/default/v"),
        ("dbfs:/Volumes2", "/dbfs/Volumes2"),
    ],
)
def test_dbfs_is_reached_through_databricks_mounts(store, monkeypatch, uri, path):
    monkeypatch.setattr(Path, "is_dir", lambda self: str(self) in ("/dbfs", "/Volumes"))
    assert Store(uri).prefix_path == store.reach(uri)[1] == path
    monkeypatch.setattr(Path, "is_dir", lambda self: False)
    with pytest.raises(ConfigError, match="this machine has none"):
        store.reach(uri)


@pytest.mark.parametrize("uri", ["file:/data/a", "hdfs:/data/a", "dbfs:/data/a"])
def test_a_job_does_not_take_a_uri_for_a_relative_path(tmp_path, uri):
    assert resolve_path(uri, tmp_path) == uri
    assert resolve_path(f"./{uri}", tmp_path).startswith(str(tmp_path))


def test_a_name_keeps_its_colon_except_on_hdfs(store):
    assert SearchFolder(store, "a:b").root == f"{store.runs_path}/a:b"
    assert SearchFolder(opened("hdfs://master/s"), "a:b").root == "hdfs://master/s/runs/a%3Ab"


def test_the_old_driver_argument_is_accepted_with_a_warning():
    with pytest.warns(UserWarning, match="has no effect"):
        HDFSStore("hdfs://master:9000/data", driver="libhdfs")
