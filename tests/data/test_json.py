"""JSON and JSON Lines give the values that were written, or are refused with the line."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from contextlib import closing

import pyarrow as pa
import pytest

from cerebro.data import CSV
from cerebro.data.sources.json import parsing
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.data.tensors.records import list_values
from cerebro.errors import DataError
from tests.linear import linear
from tests.models import make_table, search

ROWS = [{"id": "007", "day": "2024-01-02", "n": 2**53 + 1, "text": 'a, "b"\u2028é\n'}] * 2


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


@pytest.fixture
def read(store, tmp_path):
    def read(content, name="rows.jsonl", *required):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with closing(open_rows(store, tmp_path / name, ColumnRequest(required, True))) as rows:
            return pa.concat_tables(rows.tables())

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines(ROWS)),
        ("a.NDJSON", lines(ROWS).rstrip()),
        ("a.json", lines(ROWS)),
        ("a.txt", lines(ROWS).replace(b"\n", b"\r")),
        ("a.json", b"\xef\xbb\xbf\n" + json.dumps(ROWS, indent=2).encode()),
        ("a.jsonl", (b"\xef\xbb\xbf" + lines(ROWS[:1]).replace(b"\n", b"\r\n \r\n")) * 2),
        ("a.json", json.dumps(ROWS[0], indent=2).encode() * 2),
        ("a.jsonl", lines(ROWS).replace(b"\n", b"")),
        ("a.json", json.dumps({k: {"7": v, "2": v} for k, v in ROWS[0].items()}).encode()),
        ("a.jsonl.gz", gzip.compress(lines(ROWS[:1])) * 2),
        ("a.jsonl.bz2", bz2.compress(lines(ROWS))),
        ("a.json.xz", lzma.compress(json.dumps(ROWS).encode())),
        ("a.jsonl.zst", pa.compress(lines(ROWS), "zstd", asbytes=True)),
    ],
    ids=range(13),
)
def test_each_form_gives_the_same_exact_rows(read, name, content):
    assert read(content, name).to_pylist() == ROWS


@pytest.mark.parametrize(
    ("early", "late", "kind"),
    [
        (None, "a", "string"),
        (1, 0.5, "double"),
        (1, 2**63, "uint64"),
        ([], [1], "list<item: int64>"),
        ({"a": None}, {"a": "b"}, "struct<a: string>"),
        (1, "1", "extension<arrow.json>"),
        (1, True, "extension<arrow.json>"),
        (0.5, 2**53 + 1, "extension<arrow.json>"),
        (-1, 2**64, "extension<arrow.json>"),
        ([{"a": 1}], [{"a": 1, "b": 2}], "extension<arrow.json>"),
    ],
)
def test_what_first_appears_in_a_late_block_is_kept(read, monkeypatch, early, late, kind):
    monkeypatch.setattr(parsing, "_MOST_RECORDS", 2)
    table = read(lines([*[{"c": early}] * 4, {"c": late, "new": "x"}]))
    assert str(table["c"].type) == kind
    assert list_values(table["c"]) == [*[early] * 4, late]
    assert table["new"].to_pylist() == [*[None] * 4, "x"]


def test_text_among_a_named_columns_numbers_is_pointed_out(read):
    with pytest.warns(UserWarning, match=r"mixes numbers with text.*Line 3 of .* has 'n/a'"):
        read(lines([{"c": 1}, {"c": 0.5}, {"c": "n/a"}]), "a.jsonl", "c")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lines(ROWS) + b"\n" + lines(ROWS)[:30], "Line 4 of .* is not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n{"a":\n{"a": 1}\n', "Line 2 of .* is not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n[1]\n', r"Line 2 of .* is \[1\], and no record"),
        ("a.jsonl", b'{"a": 1}\n{"a": "\xe9"}\n', "Line 2 of .* is not in UTF-8"),
        ("a.jsonl", b'{"a": "b"}\n{"a": "\\ud83d"}\n', "Line 2 of .* has half of a character"),
        ("a.jsonl", b'{"a": 1}\n{"a": 1, "a": 2}\n', 'Line 2 of .* the key "a" twice'),
        ("a.json", b'\n[{"a": 1},\n{"a": }]', "Line 3 of .* is not valid JSON"),
        ("a.json", b'[{"a": 1}, 2]', "Item 2 of .* is 2, and no record"),
        ("a.jsonl", b'{"a": 1,\n{"a": 1}\n', "Line 2 of .* in what starts on line 1"),
        ("a.json", b"[]", "the table is empty"),
        ("a.jsonl", b"", "the table is empty"),
        ("a.jsonl.gz", gzip.compress(lines(ROWS))[:-9], "damaged or cut off"),
        ("a.jsonl.zst", pa.compress(lines(ROWS), "zstd", asbytes=True)[:-9], "damaged or cut off"),
    ],
    ids=range(13),
)
def test_a_fault_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(DataError, match=message):
        read(content, name)


def test_a_folder_of_shards_is_one_table_and_one_of_splits_is_not(read, store, tmp_path):
    for number in (1, 2):
        (folder := tmp_path / "all" / f"k={number}").mkdir(parents=True)
        (folder / "train-0.jsonl").write_bytes(lines([{f"c{number}": "x"}]))
    expected = [{"c1": "x", "k": 1, "c2": None}, {"c1": None, "k": 2, "c2": "x"}]
    assert read(None, "all").to_pylist() == expected
    with pytest.raises(DataError, match="JSON, not CSV"):
        open_rows(store, CSV(tmp_path / "all"), ColumnRequest((), True))
    (folder / "test.jsonl").write_bytes(lines(ROWS))
    with pytest.raises(DataError, match="which are splits"):
        read(None, "all")


def test_a_lone_record_is_one_row_whatever_it_holds(read):
    for row in ({"messages": [{"a": 1}, {"a": 2}]}, {"one": {"a": 1}, "other": {"a": 2}}):
        assert read(json.dumps(row, indent=1).encode(), "a.json").to_pylist() == [row]


def test_a_line_may_be_longer_than_a_block(read):
    rows = [{"text": "x" * (5 << 20)}, {"text": "y"}]
    assert read(lines(rows)).to_pylist() == rows


def test_memory_does_not_grow_with_the_file(store, tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "BLOCK_BYTES", 1 << 16)
    (tmp_path / "a.jsonl").write_bytes(lines([{"text": "x" * 4000}]) * 2500)
    tracemalloc.start()
    try:
        open_rows(store, tmp_path / "a.jsonl", ColumnRequest((), True)).close()
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_search_on_json_equals_one_on_its_table(numpy_backend, store, tmp_path):
    table, path = pa.table(make_table()), tmp_path / "rows.jsonl"
    path.write_bytes(lines(table.to_pylist()))
    ours, theirs = (search(numpy_backend, store, linear, data=data) for data in (path, table))
    assert ours.best_score == theirs.best_score
    assert ours.transform(path)["label__output"] == theirs.transform(table)["label__output"]
    path.write_bytes(lines([*table.to_pylist(), {"features": "none"}]))
    with pytest.raises(DataError, match="values of several types, but the model was trained on"):
        ours.transform(path)
