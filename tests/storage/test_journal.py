import errno
import math
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro import events
from cerebro.errors import StoreError
from cerebro.storage import retry
from cerebro.storage.records import Codec
from cerebro.storage.search_folder import SearchFolder

EVENTS = [events.TrialExtended(n, n + 1, at=float(n)) for n in range(3)]

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("$")
values = st.recursive(
    scalars | st.builds(events.Opaque, st.text()),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(scalars, inner),
    max_leaves=8,
)


@pytest.fixture
def folder(store):
    return SearchFolder(store, "search")


def first_segment(folder):
    return Path(folder.path("journal/00000000.jsonl"))


@given(values)
def test_values_come_back_with_their_types(value):
    codec = Codec(events)
    assert repr(codec.loads(codec.dumps(value))) == repr(value)


def test_nan_is_stored_as_strict_json():
    text = Codec(events).dumps([math.nan])
    assert text == b'[{"$":"float","text":"nan"}]'


def test_a_journal_cut_at_any_byte_reads_as_a_prefix_and_can_be_continued(folder):
    folder.journal().append(EVENTS)
    whole = first_segment(folder).read_bytes()
    for size in range(len(whole)):
        first_segment(folder).write_bytes(whole[:size])
        assert list(folder.journal().read()) == EVENTS[: max(0, whole[:size].count(b"\n") - 1)]
    folder.journal().append(EVENTS[2:])
    assert list(folder.journal().read()) == EVENTS


def test_damage_before_the_end_is_reported_with_its_line(folder):
    folder.journal().append(EVENTS)
    segment = first_segment(folder)
    segment.write_bytes(segment.read_bytes().replace(b'"trial":1', b'"tri'))
    with pytest.raises(StoreError, match=r"Line 3 of .* is damaged"):
        list(folder.journal().read())


def test_a_newer_format_is_refused(folder):
    folder.write("journal/00000000.jsonl", b'{"format":2}\n')
    with pytest.raises(StoreError, match=r"format 2.*Upgrade"):
        list(folder.journal().read())


def test_a_missing_segment_is_reported(folder):
    for event in EVENTS:
        folder.journal().append([event])
    folder.delete("journal/00000001.jsonl")
    with pytest.raises(StoreError, match="lacks its segment 00000001"):
        list(folder.journal().read())


def test_a_retried_append_is_stored_once(folder, monkeypatch):
    journal, real, faults = folder.journal(), os.fsync, [OSError(errno.EIO, "hiccup")] * 2

    def flaky(descriptor):
        if faults:
            raise faults.pop()
        real(descriptor)

    journal.append(EVENTS[:1])
    monkeypatch.setattr(retry, "BACK_OFF_S", (0, 0))
    monkeypatch.setattr(os, "fsync", flaky)
    journal.append(EVENTS[1:])
    assert not faults
    assert list(folder.journal().read()) == EVENTS
