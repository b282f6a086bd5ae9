"""Large states on their way to the store and back."""

import errno
import fcntl
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from cerebro.events import Checkpoint, Hop
from cerebro.models import arrays
from cerebro.storage import checkpoint_files
from cerebro.storage.checkpoint_files import DamagedCheckpoint, join_pieces, write_checkpoint_file
from cerebro.storage.checksums import checksum, checksum_pieces
from cerebro.storage.search_folder import SearchFolder
from cerebro.storage.volumes.pieces import Pieces
from cerebro.worker.messages import Prefetch, RunGroup
from cerebro.worker.transfers import Transfers
from tests import faults

TYPES = ["u8", "i8", "f8", "c8", "f4", ">f4", "u4", "i4", "f2", "u2", "i2", "i1", "u1", "?"]
ARRAYS = npst.arrays(st.sampled_from(TYPES), npst.array_shapes(min_dims=0, min_side=0, max_side=3))


@given(st.dictionaries(st.sampled_from(["weights", "ø"]), st.lists(ARRAYS, max_size=12)))
def test_pieces_are_the_bytes_that_safetensors_writes_and_views_are_what_it_reads(values):
    values = {group: [array.T for array in found] for group, found in values.items()}
    content, pieces = arrays.dumps(values), arrays.pieces(values)
    assert (b"".join(pieces), checksum_pieces(pieces)) == (content, checksum(content))
    assert arrays.dumps(arrays.loads(memoryview(bytearray(content)))) == content


@given(st.lists(st.binary(max_size=9)), st.integers(1, 12))
def test_pieces_read_as_one_file_again_and_again(parts, size):
    file = Pieces(list(map(memoryview, parts)))
    for _ in range(2):
        file.seek(0)
        assert b"".join(iter(lambda: file.read(size), b"")) == b"".join(parts)


class Trainer:
    """It has nothing loaded."""

    def lacks(self, trial, checkpoint):
        return list(checkpoint.checksums)


@pytest.fixture
def folder(store):
    return SearchFolder(store, "s")


@pytest.fixture
def transfers(folder):
    transfers = Transfers(folder, Trainer())
    yield transfers
    transfers.close()


def stored(folder, seed, more=5):
    content = np.random.default_rng(seed).bytes(2 * checkpoint_files.LARGE_BYTES + more)
    names, pieces = (f"{seed}.safetensors", f"{seed}.sidecar"), [content[:7], content[7:]]
    write_checkpoint_file(folder, names[0], join_pieces(list(map(memoryview, pieces))))
    write_checkpoint_file(folder, names[1], b"rest")
    return Checkpoint(*names, checksum(content), checksum(b"rest")), content


def begun(transfers, attempt, checkpoint=None):
    hop = Hop(attempt, 0, "train", 0, 0, {}, checkpoint)
    return transfers.open_files(RunGroup((hop,), frozenset(), {}, True))[0]


def settle(transfers):
    transfers.start_write(lambda: None)
    transfers.wait_for_write()


@pytest.mark.parametrize("refuses", [False, True])
@pytest.mark.parametrize("more", [0, 5])
def test_a_large_file_is_whole_whether_or_not_direct_io_is_refused(
    folder, transfers, monkeypatch, more, refuses
):
    def refusing(real):
        def call(descriptor, *rest):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
                raise OSError(errno.EINVAL, "refused on purpose")
            return real(descriptor, *rest)

        return call

    for name in ("preadv", "pwritev") if refuses else ():
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    checkpoint, content = stored(folder, 0, more)
    assert folder.read(checkpoint.variables) == content
    assert bytes(begun(transfers, "1-1").read(checkpoint, checkpoint.variables)) == content


def test_a_hint_that_overtakes_its_hop_does_not_displace_what_was_fetched(folder, transfers):
    (first, one), (second, other) = stored(folder, 1), stored(folder, 2)
    begun(transfers, "1-1")
    transfers.prefetch(Prefetch("1-1", 0, first))
    transfers.prefetch(Prefetch("1-2", 1, second))
    for attempt, checkpoint, content in ("1-2", first, one), ("1-3", second, other):
        settle(transfers)
        folder.delete(checkpoint.variables)
        files = begun(transfers, attempt, checkpoint)
        assert bytes(files.read(checkpoint, checkpoint.variables)) == content


def test_damage_that_a_fetch_meets_is_left_for_the_hop_that_needs_the_file(folder, transfers):
    (damaged, _), (whole, content) = stored(folder, 1), stored(folder, 2)
    faults.flip(folder.path(damaged.variables))
    begun(transfers, "1-1")
    transfers.prefetch(Prefetch("1-1", 0, damaged))
    settle(transfers)
    assert bytes(begun(transfers, "1-2", whole).read(whole, whole.variables)) == content
    with pytest.raises(DamagedCheckpoint, match="does not match its checksum"):
        begun(transfers, "1-3", damaged).read(damaged, damaged.variables)
