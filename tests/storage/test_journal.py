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
from cerebro.storage.checksums import sealed
from cerebro.storage.formats import dump_header
from cerebro.storage.records import Codec
from cerebro.storage.search_folder import SearchFolder
from tests.faults import flipped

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
    folder.write("journal/00000000.jsonl", b'{"format":4}\n')
    with pytest.raises(StoreError, match=r"format 4.*Upgrade"):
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


def test_no_flipped_bit_changes_what_is_read(folder):
    folder.journal().append(EVENTS[:2])
    whole, refusals = first_segment(folder).read_bytes(), 0
    for bit in range(8 * len(whole)):
        first_segment(folder).write_bytes(flipped(whole, bit))
        try:
            assert list(folder.journal().read()) == EVENTS[:2]
        except StoreError as error:
            refusals += str(first_segment(folder)) in str(error)
    assert refusals == 8 * (len(whole) - 1), "only the last newline is mended"


@pytest.mark.parametrize(
    ("lines", "where"), [([0, 1, 3], "Line 3"), ([0, 1, 2], "3 of its 4 lines")]
)
def test_a_record_that_is_lost_before_the_end_is_missed(folder, lines, where):
    for batch in (EVENTS, EVENTS[:1]):
        folder.journal().append(batch)
    whole = first_segment(folder).read_bytes().splitlines(keepends=True)
    first_segment(folder).write_bytes(b"".join(whole[number] for number in lines))
    with pytest.raises(StoreError, match=rf"00000000\.jsonl.*{where}|{where}.*00000000\.jsonl"):
        list(folder.journal().read())


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("record", "name"),
    [
        (b'{"$":"TrialPaused","trial":0,"until":9}', "TrialPaused.until"),
        (b'{"$":"TrialMoved","trial":0}', "TrialMoved"),
    ],
)
def test_what_a_newer_release_added_is_not_called_damage(folder, version, record, name):
    lines = [b'{"format":1}', record] if version == 1 else [dump_header({}), sealed(record, 1)]
    folder.write("journal/00000000.jsonl", b"\n".join([*lines, b""]))
    with pytest.raises(StoreError, match=f'Line 2 .* has "{name}".* newer .*Upgrade') as refusal:
        list(folder.journal().read())
    assert "damaged" not in str(refusal.value)


def test_a_clearing_that_is_cut_short_leaves_no_journal(folder, monkeypatch):
    for event in EVENTS:
        folder.journal().append([event])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(folder.store, "delete", lambda path: 1 / 0)
        folder.journal().clear()
    assert not folder.journal().exists()
    folder.journal().append(EVENTS[:1])
    assert list(folder.journal().read()) == EVENTS[:1]
