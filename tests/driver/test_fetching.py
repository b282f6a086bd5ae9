"""How often a remote store's rows are fetched. A folder stands in for it, and counts the bytes."""

from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cerebro.backend import LocalBackend
from cerebro.data.prepare.partitions import in_threads
from cerebro.data.profiling.missing import Missing
from cerebro.data.sources.in_process import open_source
from cerebro.driver.providers import FromPrepared, FromTable
from cerebro.driver.requirements import DataRequirements, lay_out
from cerebro.errors import DamagedData, StoreError
from cerebro.events import Settings
from cerebro.storage.files import StoredFile
from cerebro.storage.open_store import OpenStore

ROWS, WIDTH = 4000, 512
NEEDS = DataRequirements(("features",), ("label",))
ENDS = 0.35  # of files this small, what knowing them again takes


def table_of(rows=ROWS, width=WIDTH, seed=0):
    rng = np.random.default_rng(seed)
    features = pa.FixedSizeListArray.from_arrays(rng.random(rows * width, "float32"), width)
    return pa.table({"features": features, "label": rng.integers(0, 3 + seed, rows)})


def awkward_table():
    columns = {
        "text": ["é", None, "b", "7"],
        "bytes": [b"a", b"\xff", b"c", None],
        "ragged": [[1], [], [2, 3], None],
        "huge": [2**63 - 1, -(2**63), 0, 1],
        "floats": [np.inf, np.nan, 0.1, -1e-320],
        "flag": [True, False, None, True],
        "nothing": [None] * 4,
        "records": [{"a": 1}] * 4,
    }
    table = table_of(40, 2)
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values * 10))
    return table


@pytest.fixture
def fetched(store, monkeypatch):
    """Makes stores remote, and gives the bytes read since it was last asked, over the data's."""
    sizes, read = [], StoredFile.read

    def counted(file, offset, length):
        sizes.append(length if file.path.startswith(store.prefix_path) else 0)
        return read(file, offset, length)

    def share():
        total = sum(sizes)
        sizes.clear()
        return total / sum(f.stat().st_size for f in Path(store.prefix_path).rglob("*.parquet"))

    monkeypatch.setattr(OpenStore, "is_local", False)
    monkeypatch.setattr(OpenStore, "_check_folder", lambda store, name, path: str(path))
    monkeypatch.setattr(StoredFile, "read", counted)
    return share


def layout_of(store, needs=NEEDS, workers=2):
    return FromPrepared(store, needs, in_threads).lay_out(workers)


def read_afresh(store, layout, needs=NEEDS):
    with mock.patch.object(OpenStore, "is_local", True):  # which keeps no profiles
        return lay_out(store, (layout.train, layout.val), needs, in_threads)


def notes(store):
    return sorted(Path(store.prefix_path, "data/_notes").iterdir())


def write_own(store, table):
    for folder, rows in ((store.train_path, table[100:]), (store.val_path, table[:100])):
        Path(folder).mkdir(parents=True, exist_ok=True)
        pq.write_table(rows, f"{folder}/own.parquet")


def test_preparing_and_a_first_search_fetch_no_rows_before_it_trains(store, fetched):
    LocalBackend(2).prepare_data(store, table_of(), 0.2)
    assert fetched() < ENDS
    layout = layout_of(store)
    assert fetched() < ENDS
    assert layout == read_afresh(store, layout)
    assert fetched() > 0.99


@pytest.mark.parametrize("own", [False, True])
def test_a_later_search_fetches_no_rows_before_it_trains(store, fetched, own):
    write_own(store, table_of()) if own else LocalBackend(2).prepare_data(store, table_of(), 0.2)
    first, _ = layout_of(store), fetched()
    assert layout_of(store) == first
    assert fetched() < ENDS


def test_a_later_search_on_the_same_table_fetches_no_rows_before_it_trains(store, fetched):
    def lay_out_table():
        source = partial(open_source, store, table_of())
        with closing(FromTable(store, NEEDS, in_threads, source, 0.2, Settings())) as provider:
            return provider.lay_out(2)

    first, _ = lay_out_table(), fetched()
    assert lay_out_table() == first
    assert fetched() < ENDS


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("summary", [False, True])
def test_stored_profiles_give_the_layout_that_the_rows_do(store, fetched, workers, summary):
    LocalBackend(2).prepare_data(store, awkward_table(), 0.25)
    layout_of(store, workers=workers)
    needs = DataRequirements(("features",), ("label",), Missing.of(-5), summary)
    layout = layout_of(store, needs, workers)
    assert layout == read_afresh(store, layout, needs)
    assert set(layout.unusable) == {"nothing"}
    assert bool(layout.statistics) == summary


@pytest.mark.parametrize("own", [False, True])
def test_other_rows_never_get_an_earlier_profile(store, fetched, own):
    for seed in range(2):
        table = table_of(400, 2, seed)
        write_own(store, table) if own else LocalBackend(2).prepare_data(store, table, 0.25)
        assert layout_of(store).columns["label"].classes == tuple(range(3 + seed))


def test_the_same_file_under_another_hive_key_has_its_own_profile(store, fetched):
    for folder, key in ((store.train_path, 1), (store.val_path, 2)):
        Path(folder, f"k={key}").mkdir(parents=True)
        pq.write_table(table_of(8, 2), f"{folder}/k={key}/own.parquet")
    assert [layout_of(store).columns["k"].classes for _ in range(2)] == [(1, 2)] * 2


@pytest.mark.parametrize("harm", ["flipped", "emptied", "swapped"])
def test_a_damaged_note_is_made_again(store, fetched, harm):
    LocalBackend(2).prepare_data(store, table_of(400, 2), 0.25)
    first, whole = layout_of(store), [note.read_bytes() for note in notes(store)]
    harmed = {
        "flipped": [content.replace(b'"present":', b'"present":1') for content in whole],
        "emptied": [b""] * len(whole),
        "swapped": [whole[0]] * len(whole),
    }
    for note, content in zip(notes(store), harmed[harm], strict=True):
        note.write_bytes(content)
    assert layout_of(store) == first
    assert [note.read_bytes() for note in notes(store)] == whole


def test_a_store_that_takes_no_notes_is_searched_all_the_same(store, fetched, monkeypatch):
    def refuse(*_):
        raise StoreError("access is denied")

    write_own(store, table_of(400, 2))
    monkeypatch.setattr(OpenStore, "write", refuse)
    layout = layout_of(store)
    assert layout == read_afresh(store, layout)


@pytest.mark.parametrize("own", [False, True])
def test_a_file_that_is_damaged_after_its_profile_was_stored_is_noticed(store, fetched, own):
    write_own(store, table_of()) if own else LocalBackend(2).prepare_data(store, table_of(), 0.2)
    first = layout_of(store)
    file = min(Path(store.train_path).glob("*.parquet"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    if own:  # which its owner may change
        assert layout_of(store).train.files != first.train.files
    else:
        with pytest.raises(DamagedData, match=file.name):
            layout_of(store)


def test_a_local_store_keeps_no_notes(prepared):
    layout_of(prepared)
    assert not Path(prepared.prefix_path, "data/_notes").exists()
