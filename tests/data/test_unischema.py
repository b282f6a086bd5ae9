import collections
import io
import os
import pickle
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import png
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from cerebro.data.loading.unischema import Encoded
from cerebro.data.sources.opening import open_rows
from cerebro.data.sources.source import ColumnRequest
from cerebro.errors import DataError
from tests.tables import put


def pickled_schema(monkeypatch, codecs):
    """As Petastorm pickles one, by way of empty modules with its names."""

    def defined(module, kind):
        kind.__module__ = module
        setattr(sys.modules[module], kind.__name__, kind)
        return kind

    with monkeypatch.context() as patch:
        for name in ("petastorm", "petastorm.unischema", "petastorm.codecs"):
            patch.setitem(sys.modules, name, types.ModuleType(name))
        field = collections.namedtuple("UnischemaField", "name dtype shape codec nullable")
        field, schema = defined("petastorm.unischema", field), type("Unischema", (), {})
        kinds = {k: defined("petastorm.codecs", type(k, (), {})) for k in codecs.values()}
        schema = defined("petastorm.unischema", schema)()
        schema._fields = collections.OrderedDict(
            (name, field(name, np.uint8, (), kinds[kind](), True)) for name, kind in codecs.items()
        )
        return pickle.dumps(schema, 2)


def saved(save, *arguments, **options):
    stream = io.BytesIO()
    save(stream, *arguments, **options)
    return stream.getvalue()


def read(store, folder, columns, pickled):
    put(folder / "part.parquet", columns)
    schema = pa.table(columns).schema.with_metadata({"dataset-toolkit.unischema.v1": pickled})
    pq.write_metadata(schema, folder / "_common_metadata")
    return pa.concat_tables(open_rows(store, folder, ColumnRequest((), True)).tables()).to_pydict()


def test_all_four_codecs_are_decoded(store, tmp_path, monkeypatch):
    deep = np.arange(12, dtype="uint16").reshape(2, 2, 3) * 5000
    colour = (deep // 256).astype("uint8")
    writer = png.Writer(2, 2, greyscale=False, bitdepth=16)
    columns = {
        "scalar": [1, 2],
        "array": [saved(np.save, np.eye(2)), saved(np.save, np.ones((1, 3)))],
        "packed": [None, saved(np.savez_compressed, arr=np.arange(3))],
        "image": [saved(Image.fromarray(colour).save, "png")] * 2,
        "deep": [saved(writer.write, deep.reshape(2, 6).tolist())] * 2,
    }
    codecs = [
        "ScalarCodec",
        "NdarrayCodec",
        "CompressedNdarrayCodec",
        *["CompressedImageCodec"] * 2,
    ]
    pickled = pickled_schema(monkeypatch, dict(zip(columns, codecs, strict=True)))
    assert read(store, tmp_path / "set", columns, pickled) == {
        "scalar": [1, 2],
        "array": [[[1, 0], [0, 1]], [[1, 1, 1]]],
        "packed": [None, [0, 1, 2]],
        "image": [colour.tolist()] * 2,
        "deep": [deep.tolist()] * 2,
    }


class Makes:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_neither_a_schema_nor_a_cell_can_run_code(store, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    for function in (os.mkdir, np.load, getattr):
        with pytest.raises(DataError, match=f"{function.__name__}, which is not allowed"):
            read(store, tmp_path / "set", {"a": [1]}, pickle.dumps(Makes(function, (str(mark),))))
    cell = saved(np.save, np.array([Makes(os.mkdir, (str(mark),))]))
    with pytest.raises(DataError, match='Column "a" has a cell that cannot be decoded'):
        read(
            store,
            tmp_path / "set",
            {"a": [cell]},
            pickled_schema(monkeypatch, {"a": "NdarrayCodec"}),
        )
    assert not mark.exists()


def test_no_two_threads_parse_an_arrays_header_at_once(monkeypatch):
    file, load, inside, most = io.BytesIO(), np.load, [], []
    np.save(file, np.ones(2))

    def slowly(*arguments, **options):
        inside.append(1)
        time.sleep(0.005)
        most.append(len(inside))
        inside.pop()
        return load(*arguments, **options)

    monkeypatch.setattr(np, "load", slowly)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(Encoded("x", False).decode, [pa.array([file.getvalue()] * 3)] * 2))
    assert most == [1] * 6
