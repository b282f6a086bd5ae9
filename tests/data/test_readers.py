"""What every reader must do. CEREBRO_TEST_READER names the one that this environment tests."""

import os
import threading
from collections import Counter
from contextlib import ExitStack, closing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from cerebro.data.loading import loader as loading
from cerebro.data.loading import reader as arrow
from cerebro.data.loading.loader import DataLoader, Reading
from cerebro.data.loading.options import ReadOptions
from cerebro.data.tensors.view import View
from cerebro.errors import DataError
from cerebro.storage import LocalStore
from cerebro.storage.files import StoredFile
from cerebro.storage.open_store import OpenStore
from cerebro.storage.store import opened
from tests.tables import open_layout, put, put_both, rows_of, view_of

READER = os.environ.get("CEREBRO_TEST_READER", "arrow")
POOLS = ["thread", "process"] if READER == "petastorm" else ["thread"]


@pytest.fixture
def loader_of():
    with ExitStack() as stack:
        yield lambda store, layout, **settings: stack.enter_context(
            closing(
                DataLoader(
                    store, layout, ReadOptions(READER, **{"num_data_readers": 2, **settings})
                )
            )
        )


@pytest.fixture
def large(store, monkeypatch):
    """A partition of many row groups, blocks and windows."""
    monkeypatch.setattr(loading, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr(loading, "BLOCK_BYTES", 3_000)
    x = list(np.random.default_rng(0).normal(size=(3000, 8)))
    put_both(store, {"n": range(3000), "x": x}, row_group_size=250)
    return open_layout(store)


@pytest.fixture
def decoded(monkeypatch):
    """The number of rows in each table that is converted."""
    counts, convert = [], View.convert
    monkeypatch.setattr(View, "convert", lambda *a: counts.append(len(a[1])) or convert(*a))
    return counts


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("sizes", [(3, 8, 2889, 111), (3011,)])
def test_files_of_any_sizes_are_balanced_and_each_row_is_read_once(store, loader_of, sizes, pool):
    for number, stop in enumerate(np.cumsum(sizes)):
        rows = {"n": range(stop - sizes[number], stop)}
        put(f"{store.train_path}/{number}.parquet", rows, row_group_size=100)
    put(f"{store.val_path}/only.parquet", {"n": [-1]})
    layout = open_layout(store, 4)
    loader, view = loader_of(store, layout, data_readers_pool_type=pool), view_of(layout, "n")
    read = [rows_of(loader, view, partition)[0] for partition in range(4)]
    assert list(map(len, read)) == [753, 753, 753, 752]
    assert [n for part in read for n in part] == list(range(3011))
    assert (len(layout.val.partitions), rows_of(loader, view, split="val")) == (1, [[-1]])


def test_hive_keys_are_columns(store, loader_of):
    folders = ["year=2025/town=S%C3%A8te", "year=2026/town=__HIVE_DEFAULT_PARTITION__"]
    for split in (store.train_path, store.val_path):
        for number, folder in enumerate(folders):
            put(f"{split}/{folder}/part.parquet", {"n": [number] * 2})
    layout = open_layout(store, missing={"town": "none"})
    assert rows_of(loader_of(store, layout), view_of(layout, "n", "year", "town")) == [
        [0, 0, 1, 1],
        [2025, 2025, 2026, 2026],
        ["Sète", "Sète", "none", "none"],
    ]


def test_the_order_of_rows_depends_on_no_setting(store, large, loader_of):
    view = view_of(large, "n", "x")
    expected = rows_of(DataLoader(store, large, ReadOptions()), view, seed=5)
    assert sorted(expected[0]) == list(range(3000))
    assert max(expected[0][:300]) > 1000, "row groups come in a random order"
    assert expected != rows_of(loader_of(store, large), view, seed=6)
    for settings in [
        {"prefetch": 0, "memory_cache_gb": 0},
        {"prefetch": 1, "num_data_readers": 1, "disk_cache_size_gb": 0},
        {"prefetch": 50, "num_data_readers": 9, "memory_cache_gb": 40_000 / 2**30},
        {"data_readers_pool_type": POOLS[-1], "memory_cache_gb": 0},
    ]:
        loader = loader_of(store, large, **settings)
        assert [rows_of(loader, view, seed=5) for _ in "ab"] == [expected] * 2


def test_a_row_group_too_large_to_fetch_whole_is_read_in_pages(
    store, large, loader_of, monkeypatch
):
    view = view_of(large, "n", "x")
    expected = rows_of(loader_of(store, large), view)
    monkeypatch.setattr(arrow, "_FETCHED_WHOLE", 100)
    assert rows_of(loader_of(store, large), view) == expected


@pytest.mark.parametrize(("cache_bytes", "again"), [(120_000, 0), (50_000, 1750), (0, 3000)])
def test_what_fits_in_memory_is_decoded_once(store, large, loader_of, decoded, cache_bytes, again):
    loader = loader_of(store, large, memory_cache_gb=(cache_bytes + 1) / 2**30)
    for seed in range(3):
        rows_of(loader, view_of(large, "n", "x"), seed=seed)
    assert sum(decoded) == 3000 + 2 * again


def test_a_partition_that_moves_away_frees_its_memory(store, large, loader_of, decoded):
    loader, view = loader_of(store, large), view_of(large, "n")
    for kept in ({("train", 0)}, {("train", 0), ("val", 0)}, {("val", 0)}):
        loader.keep_only(kept)
        rows_of(loader, view)
    assert sum(decoded) == 6000


@pytest.mark.parametrize("prefetch", [0, 4])
def test_reading_runs_ahead_by_prefetch_blocks_and_no_further(
    store, large, loader_of, decoded, prefetch
):
    from tests.faults import wait_until

    loader, view = (
        loader_of(store, large, prefetch=prefetch, num_data_readers=9),
        view_of(large, "n", "x"),
    )
    with closing(loader.windows(view, ("train", 0), 500, None)) as windows:
        assert len(next(windows).order) == 500
        assert wait_until(lambda: sum(decoded) >= 500 + 75 * prefetch, 10)
        assert not wait_until(lambda: sum(decoded) >= 500 + 75 * (prefetch + 1), 0.2)
    assert not [thread for thread in threading.enumerate() if thread.name == "cerebro-reader"]


@pytest.mark.parametrize(("gigabytes", "once"), [(1, True), (0, False), (1e-4, False)])
def test_what_fits_on_disk_is_fetched_once(
    store, large, loader_of, monkeypatch, tmp_path, gigabytes, once
):
    fetched, read = Counter(), StoredFile.read
    monkeypatch.setattr(OpenStore, "is_local", False)
    monkeypatch.setattr(
        StoredFile, "read", lambda f, at, n: fetched.update(bytes=n) or read(f, at, n)
    )
    store.temp_dir = str(tmp_path / "scratch")
    loader = loader_of(store, large, memory_cache_gb=0, disk_cache_size_gb=gigabytes)
    first, view = None, view_of(large, "n", "x")
    for _ in range(2):
        first = fetched.pop("bytes", None)
        assert rows_of(loader, view)[0] == list(range(3000))
    assert first > 200_000
    assert (fetched["bytes"] == 0) == once
    assert rows_of(loader, view_of(large, "n")) == [list(range(3000))]
    loader.close()
    assert not list(tmp_path.glob("scratch/*"))


def test_a_filter_may_empty_a_partition_and_equal_rows_have_one_checksum(store, loader_of):
    put_both(store, {"n": range(10), "x": [None] * 5 + [1.0] * 5, "a": pa.nulls(10, pa.date32())})
    layout = open_layout(store, 2)
    loader, checksums = loader_of(store, layout), []
    for keep in (pc.field("n") > 4, pc.field("x").is_valid(), pc.field("n") > 5):
        view = view_of(layout, "x", row_filter=keep)
        assert rows_of(loader, view, 0) == []
        assert set(rows_of(loader, view, 1)[0]) == {1}
        reading = Reading()
        list(loader.windows(view, ("train", 1), 7, None, reading=reading))
        checksums.append(reading.checksum)
    assert checksums[0] == checksums[1] != checksums[2]
    with pytest.raises(DataError, match=r'Column "x" has a null.* in 1 of 1 rows'):
        rows_of(loader, view_of(layout, "x", row_filter=pc.field("n") > 3))


@pytest.mark.parametrize("sharers", [2, 16])
def test_passes_that_take_turns_get_the_rows_that_each_would_alone(
    store, large, loader_of, decoded, sharers
):
    loader = loader_of(store, large, memory_cache_gb=0)
    view = view_of(large, "n", "x", row_filter=(pc.field("n") < 700) | (pc.field("n") > 1300))
    seeds, readings = [None, 1, 2], [Reading(), Reading(), Reading()]
    passes = [
        loader.windows(view, ("train", 0), 7, seed, reading=reading, sharers=sharers)
        for seed, reading in zip(seeds, readings, strict=True)
    ]
    turns = list(zip(*passes, strict=True))
    are_shared = sharers == 16  # the partition has the rows of 6 windows
    assert sum(decoded) == (3000 if are_shared else 9000)
    assert (turns[0][0].arrays[1] is turns[-1][2].arrays[1]) == are_shared
    for seed, reading, windows in zip(seeds, readings, zip(*turns, strict=True), strict=True):
        own = Reading()
        alone = loader.windows(view, ("train", 0), 7, seed, reading=own)
        for one, other in zip(windows, alone, strict=True):
            assert one.arrays[0][one.order].tolist() == other.arrays[0][other.order].tolist()
        assert reading.checksum == own.checksum


def test_a_partition_of_under_two_windows_is_one_with_its_fixed_blocks_and_keeps_its_order(
    store, large, loader_of, monkeypatch
):
    monkeypatch.setattr(loading, "WINDOW_BYTES", 70_000)
    loader, view = loader_of(store, large), view_of(large, "n", "x")
    (window,) = loader.windows(view, ("train", 0), 7, 1, block_rows=64)
    assert window.arrays[0][window.order].tolist() == rows_of(loader, view, seed=1)[0]
    in_blocks = np.concatenate([block.arrays[0][part] for block, part in window.blocks])
    assert in_blocks.tolist() == window.arrays[0].tolist()


def test_damage_is_reported_with_the_files_name(store, large, loader_of):
    with open(f"{store.train_path}/0.parquet", "r+b") as file:  # noqa: PTH123
        file.seek(4)
        file.write(bytes(range(200)))
    with pytest.raises(DataError, match=r"0\.parquet is no longer the file"):
        rows_of(loader_of(store, large), view_of(large, "n", "x"))
    with pytest.raises(DataError, match=r"0\.parquet cannot be read as Parquet"):
        open_layout(store)


@pytest.mark.parametrize("pool", POOLS)
def test_a_dataset_that_petastorm_wrote_is_decoded(real_data, tmp_path, loader_of, pool):
    folders = [real_data / "petastorm_digits" / name for name in ("train", "val")]
    store = opened(LocalStore(tmp_path, *folders))
    layout = open_layout(store)
    view = view_of(layout, "features", "image", "label", "label_onehot")
    features, image, label, one_hot = rows_of(
        loader_of(store, layout, data_readers_pool_type=pool), view
    )
    assert np.shape(image) == (480, 8, 8)
    assert np.corrcoef(np.ravel(image), np.ravel(features))[0, 1] > 0.999
    assert np.argmax(one_hot, axis=1).tolist() == label
