import pytest
from hypothesis import given
from hypothesis import strategies as st

from cerebro.data.prepare.partitions import balance, scan
from cerebro.errors import DataError
from cerebro.layout import Piece


@given(st.lists(st.integers(0, 60), min_size=1, max_size=8).filter(any), st.integers(1, 9))
def test_partitions_are_balanced_and_hold_each_row_once(counts, parts):
    rows = {f"file{n}": count for n, count in enumerate(counts)}
    partitions = balance(rows, parts)
    found = [[(p.file, r) for p in each for r in range(p.start, p.stop)] for each in partitions]
    assert [row for each in found for row in each] == [(f, r) for f in rows for r in range(rows[f])]
    sizes = list(map(len, found))
    assert len(sizes) == min(parts, sum(counts))
    assert max(sizes) <= 1.05 * min(sizes) + 1


def test_equal_files_become_one_partition_each():
    assert balance({"a": 50, "b": 51}, 2) == ((Piece("a", 0, 50),), (Piece("b", 0, 51),))


def test_a_stray_file_is_named(store):
    store.write(f"{store.train_path}/notes.txt", b"this is not a table")
    with pytest.raises(DataError, match=r"notes\.txt cannot be read as Parquet"):
        scan(store, store.train_path, 1)
