"""Wide tables: the work grows only as the columns do, and the short cuts change no answer."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cerebro.data.loading import reader, stacking
from cerebro.data.prepare.partitions import scan
from cerebro.data.profiling import profiles
from cerebro.data.sources import tables
from cerebro.data.sources.csv import rows as csv_rows
from cerebro.data.sources.csv.columns import ColumnReader
from cerebro.data.sources.in_process import open_source
from cerebro.data.sources.source import ColumnRequest, PrepareOptions
from cerebro.data.tensors.view import View
from cerebro.data.tensors.wiring import Wire
from cerebro.driver.requirements import DataRequirements, lay_out
from cerebro.errors import DataError
from cerebro.layout import Column
from tests.counting import Lines, Name

KINDS = ["arrow", "parquet", "csv"]


def stored_as(kind, table, folder):
    path = folder / f"{table.num_columns}.{kind}"
    if kind == "parquet":
        pq.write_table(table, path)
    elif kind == "csv":
        rows = [table.column_names, *(row.values() for row in table.to_pylist())]
        lines = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
        path.write_text("\n".join(lines))
    return table if kind == "arrow" else path


def numbers(columns, rows):
    return pa.table({f"x{n}": np.arange(rows) / 4 + n for n in range(columns)})


def laid_out(store, data, names):
    requirements = DataRequirements(tuple(names), ())
    folders = [f"{store.prefix_path}/{len(names)}/{split}" for split in ("train", "val")]
    with closing(open_source(store, data, requirements.column_request(0.25))) as source:
        assert source.digests
        source.write(PrepareOptions(0.25, 0, 1), *folders)
    splits = tuple(scan(store, folder, 1) for folder in folders)
    return lay_out(store, splits, requirements, lambda function, items: [*map(function, items)])


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (tables, reader, csv_rows):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2048)
    for module in (stacking, csv_rows):
        monkeypatch.setattr(module, "_COLUMNS_TO_A_BLOCK", 4)


@pytest.mark.parametrize("kind", KINDS)
def test_no_step_looks_through_all_columns_for_each_one(kind, store, tmp_path):
    def lines(columns):
        table = numbers(columns, 4)
        data = stored_as(kind, table, tmp_path)
        with Lines() as run:
            laid_out(store, data, [*map(Name, table.column_names)])
        return run.count

    few, some, many = map(lines, (10, 110, 210))
    assert many - some < 1.02 * (some - few)


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_is_converted_no_more_often_in_a_wider_table(
    kind, store, tmp_path, small_blocks, monkeypatch
):
    calls = []
    for module, name in ((profiles, "decode"), (ColumnReader, "convert")):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, own=own: calls.append(1) or own(*a))

    def calls_for_each(columns):
        calls.clear()
        table = numbers(columns, 128)
        laid_out(store, stored_as(kind, table, tmp_path), table.column_names)
        return len(calls) / columns

    assert calls_for_each(32) <= calls_for_each(4)


RELEASED = {
    "arrow": ("9fa9f853874f9bd6", "52debcded33381c2"),
    "parquet": ("9fa9f853874f9bd6", "29c9654b34a4adee"),
    "csv": ("9fa9f853874f9bd6",),  # another digest of the whole table has it prepared again
}


@pytest.mark.parametrize("kind", KINDS)
def test_stacking_keeps_the_digests_that_stored_searches_rely_on(
    kind, store, tmp_path, small_blocks
):
    table, rows = numbers(9, 100), range(100)
    odd = {
        "gap": [None if n == 70 else n / 2 for n in rows],
        "infinite": [np.inf if n == 3 else n / 2 for n in rows],
        "whole": list(rows),
        "flag": [n % 3 == 0 for n in rows],
        "text": [None if n == 50 else f"w{n % 7}" for n in rows],
    }
    for name, values in odd.items():
        table = table.append_column(name, pa.array(values))
    data, request = stored_as(kind, table, tmp_path), ColumnRequest(("x0", "gap"), True)
    with closing(open_source(store, data, request)) as source:
        assert source.digests[: len(RELEASED[kind])] == RELEASED[kind]


def view_of(table, dtype="float32", **changes):
    columns = {n: Column(n, "float64", (), 0, 1, False, **changes) for n in table.column_names}
    sides = (("a", "b"), ("c",))
    return View(tuple(Wire(names, (len(names),), dtype) for names in sides), columns)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_columns_side_by_side_are_rounded_as_each_would_be_alone(dtype):
    a, b = np.array([0.1, 1 / 3, -7.0]), np.array([2049, 3, 60001])
    table = pa.concat_tables([pa.table({"a": a, "b": b, "c": a})] * 2)
    (both, _), _ = view_of(table, dtype).convert(table, [])
    assert (both.dtype, both.flags.c_contiguous) == (dtype, True)
    assert both.tolist() == np.stack([a.astype(dtype), b.astype(dtype)], 1).tolist() * 2


def test_a_row_that_another_wire_drops_is_dropped_from_columns_side_by_side():
    table = pa.table({"a": [1.0, 2, 3], "b": [4, 5, 6], "c": [7.0, None, 9]})
    (both, alone), kept = view_of(table, drop=True).convert(table, [])
    assert (both.tolist(), alone.tolist(), kept.tolist()) == ([[1, 4], [3, 6]], [[7], [9]], [0, 2])


@pytest.mark.parametrize(
    ("b", "fault"),
    [
        ([1.0, None], "has a null"),
        ([1.0, np.nan], "has a null"),
        ([1.0, 1e300], "has values from"),
        (["1", "x"], "holds text"),
        ([[1.0, 2.0], [3.0, 4.0]], "has rows of shape"),
    ],
)
def test_a_fault_among_columns_side_by_side_names_its_column(b, fault):
    table = pa.table({"a": [1.0, 2.0], "b": b, "c": [1.0, 2.0]})
    with pytest.raises(DataError, match=f'Column "b" {fault}'):
        view_of(table).convert(table, [])
