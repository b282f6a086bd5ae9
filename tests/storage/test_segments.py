"""The journal as a remote store holds it, in a folder that is told it cannot append."""

from pathlib import Path

import pytest

from cerebro import events
from cerebro.errors import StoreError
from cerebro.storage import segments
from cerebro.storage.journal import Bookmark
from cerebro.storage.open_store import OpenStore
from cerebro.storage.search_folder import SearchFolder

EVENTS = [events.TrialExtended(n, 1) for n in range(10)]


@pytest.fixture
def folder(store, monkeypatch):
    monkeypatch.setattr(OpenStore, "is_local", False)
    monkeypatch.setattr(segments, "BATCHES", 4)
    return SearchFolder(store, "s")


def spy(monkeypatch, store, method):
    paths, real = [], getattr(store, method)
    monkeypatch.setattr(store, method, lambda path, *rest: paths.append(path) or real(path, *rest))
    return paths


def write(folder, journalled=EVENTS):
    journal = folder.journal()
    for event in journalled:
        journal.append([event])
    return journal


def test_no_object_is_written_twice_and_a_whole_segment_takes_one_read(folder, monkeypatch):
    written = spy(monkeypatch, folder.store, "write")
    write(folder).close()
    assert len(set(written)) == len(written) == 10 + 3
    read = spy(monkeypatch, folder.store, "read")
    assert list(folder.journal().read()) == EVENTS
    assert len(read) == 3


def test_a_follower_hears_each_event_once_whenever_it_looks(folder):
    journal, followers = folder.journal(), [(Bookmark(), []) for _ in range(5)]
    for number, event in enumerate(EVENTS * 2):
        journal.append([event])
        if number == 6:
            journal.close()
        for every, (mark, heard) in enumerate(followers, 1):
            heard += folder.journal().read_on(mark) if number % every == 0 else []
    for mark, heard in followers:
        assert [*heard, *folder.journal().read_on(mark)] == EVENTS * 2
        assert folder.journal().holds(mark)


@pytest.mark.parametrize("harm", [lambda content: b"", lambda content: content[:-1] + b"x", None])
@pytest.mark.parametrize("file", ["jsonl", "batches/002.jsonl", "joined"])
def test_either_copy_of_a_segment_mends_the_other(folder, file, harm):
    write(folder)
    path = Path(folder.path(f"journal/00000001.{file}"))
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    assert list(folder.journal().read()) == EVENTS


def test_a_batch_that_was_never_accepted_may_be_empty_but_no_other(folder):
    write(folder, EVENTS[:3])
    folder.write("journal/00000000.batches/003.jsonl", b"")
    write(folder, EVENTS[3:])
    assert list(folder.journal().read()) == EVENTS
    folder.write("journal/00000000.batches/001.jsonl", b"")
    with pytest.raises(StoreError, match=r"batches/001\.jsonl is damaged"):
        list(folder.journal().read())
