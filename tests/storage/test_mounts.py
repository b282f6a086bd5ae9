"""Folders that lack some of a file system's operations. A real mount is in tests/integration."""

import errno
import fcntl
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from cerebro import events
from cerebro.storage import retry
from cerebro.storage.checkpoint_files import LARGE_BYTES, join_pieces
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.store import opened
from cerebro.storage.volumes import mounts
from tests.storage import contract

WITHIN_ONE_PROCESS = [
    contract.test_files_are_written_listed_moved_and_deleted,
    contract.test_of_many_claimants_no_two_hold_a_name,
    contract.test_a_table_is_prepared_replaced_and_read,
]


def refusing(code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture
def mount(monkeypatch):
    """Has the system list these file systems, by their mount points."""

    def list_as(kinds):
        listed = [SimpleNamespace(mountpoint=str(at), fstype=kind) for at, kind in kinds.items()]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
        mounts.is_bucket.cache_clear()

    monkeypatch.setattr(mounts, "_cannot_rename", set())
    yield list_as
    mounts.is_bucket.cache_clear()


@pytest.fixture(params=["mountpoint", "sandbox"])
def limited(request, store, mount, monkeypatch):
    """A store with no append and no flock.

    Like Mountpoint for S3, the first cannot rename or truncate. The second does not show as FUSE.
    """
    usual = Path.open

    def open_once(path, mode="r", *arguments, **options):
        if set(mode) & set("a+"):
            refusing(errno.ENOTSUP)()
        return usual(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_once)
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))
    if request.param == "mountpoint":
        mount({"/": "ext4", store.prefix_path: "fuse"})
        monkeypatch.setattr(Path, "replace", refusing(errno.ENOSYS))
        monkeypatch.setattr(os, "ftruncate", refusing(errno.EPERM))
    return store


@pytest.mark.parametrize("check", WITHIN_ONE_PROCESS)
def test_the_contract_holds(limited, check):
    check(limited)


def test_a_journal_is_written_in_batches(limited, monkeypatch):
    contract.test_a_journal_grows_and_is_taken_up_by_another_writer(limited, monkeypatch)
    assert "00000000.batches/001.jsonl" in limited.files(SearchFolder(limited, "s").path("journal"))


def test_a_holder_is_seen(limited):
    folder = SearchFolder(limited, "s")
    with folder.lock() as first, folder.lock() as second:
        assert (first, folder.is_locked()) == (None, True)
        assert second.startswith(f"process {os.getpid()} on ")
    assert not folder.is_locked()


def test_a_large_checkpoint_is_written_from_start_to_end(limited):
    path, content = f"{limited.prefix_path}/state", os.urandom(LARGE_BYTES + 1)
    limited.write(path, join_pieces([memoryview(content)]))
    assert limited.read(path) == content


def test_a_store_can_be_copied_between_a_disk_and_a_bucket(tmp_path, mount):
    mount({"/": "ext4", tmp_path / "bucket": "fuse.gcsfuse"})
    for source, target in [("disk", "bucket"), ("bucket", "disk")]:
        written = [events.TrialExtended(n, 1) for n in range(4)]
        for place, half in ((source, written[:2]), (target, written[2:])):
            if place == target:
                shutil.copytree(tmp_path / source / source, tmp_path / target / source)
            folder = SearchFolder(opened(tmp_path / place / source), "s")
            with folder.lock() as holder:
                assert (holder, folder.is_locked()) == (None, True)
                journal = folder.journal()
                for event in half:
                    journal.append([event])
        assert list(folder.journal().read()) == written


def test_a_file_that_another_is_still_writing_is_waited_for(store, mount, monkeypatch):
    mount({store.prefix_path: "fuse"})
    store.write(path := f"{store.prefix_path}/file", b"whole")
    usual = Path.open
    monkeypatch.setattr(Path, "open", refusing(errno.EPERM))
    monkeypatch.setattr(retry.time, "sleep", lambda _: monkeypatch.setattr(Path, "open", usual))
    assert store.read(path) == b"whole"


def test_which_mounts_are_buckets(mount, monkeypatch):
    mount({"/": "fuse.fuse-overlayfs", "/s3": "fuse", "/s3/nfs": "nfs4", "/gcs": "fuse.gcsfuse"})
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "16.4")
    folders = ["/home", "/s3", "/s3x", "/s3/nfs/a", "/gcs/a", "/Volumes/main/a", "/dbfs"]
    expected = ["/s3", "/gcs/a", "/Volumes/main/a", "/dbfs"]
    assert list(filter(mounts.is_bucket, folders)) == expected
