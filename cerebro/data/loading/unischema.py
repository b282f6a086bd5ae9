"""Petastorm's datasets, without Petastorm: Parquet whose cells hold encoded arrays and images."""

import collections
import io
import pickle
import threading
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cerebro.data.tensors.decoding import Array, nested
from cerebro.errors import DataError

METADATA = "_common_metadata"

_KEY = b"dataset-toolkit.unischema.v1"
_CODECS = ("ScalarCodec", "NdarrayCodec", "CompressedNdarrayCodec", "CompressedImageCodec")
_NUMPY = "bool bool_ bytes_ float16 float32 float64 str_ string_ unicode_ datetime64 object_"
_NUMPY += " int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_SPARK = "Binary Boolean Byte Date Decimal Double Float Integer Long Short String Timestamp"
_INERT = {
    ("petastorm.unischema", "Unischema"),
    ("decimal", "Decimal"),
    *(("petastorm.codecs", name) for name in _CODECS),
    *(("numpy", name) for name in [*_NUMPY.split(), "dtype"]),
    *(("pyspark.sql.types", f"{name}Type") for name in _SPARK.split()),
    *(("builtins", name) for name in ("object", "str", "unicode", "bytes", "int", "float", "bool")),
}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# NumPy parses a header with `ast`, which in Python 3.11.7 can fail if two threads use it at once.
_PARSING = threading.Lock()


@dataclass(frozen=True)
class Encoded:
    """A column whose cells are files: `.npy`, `.npz`, or images."""

    name: str
    is_image: bool

    def decode(self, column: Any) -> pa.Array:
        try:
            read = _image if self.is_image else _array
            return _column([None if c is None else read(c) for c in column.to_pylist()])
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(
                f'Column "{self.name}" has a cell that cannot be decoded: {error}'
            ) from error


def read_codecs(metadata: bytes, path: str) -> dict[str, Encoded]:
    """The encoded columns that a `_common_metadata` file lists; none unless Petastorm wrote it."""
    try:
        pickled = (pq.read_metadata(pa.BufferReader(metadata)).metadata or {}).get(_KEY)
        if pickled is None:
            return {}
        fields = (
            _SchemaUnpickler(io.BytesIO(pickled), encoding="latin1")
            .load()
            .state["_fields"]
            .values()
        )
        codecs = {field[0]: getattr(field[3], "kind", _CODECS[0]) for field in fields}
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(f"The Petastorm schema in {path} cannot be read: {error}.") from error
    return {n: Encoded(n, kind == _CODECS[3]) for n, kind in codecs.items() if kind in _CODECS[1:]}


class _Inert:
    """Stands in for a class that a schema names. No code of that class is imported or run."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Field(tuple[Any, ...]):
    """Stands in for a `UnischemaField`: name, dtype, shape, codec and whether it may be null."""

    def __new__(cls, *values: Any) -> "_Field":
        return super().__new__(cls, values)


def _reconstruct(kind: type, base: type, state: Any) -> Any:
    return _Field(*state) if kind is _Field else kind()


class _SchemaUnpickler(pickle.Unpickler):
    """Loads Petastorm's schema as stand-ins, and refuses any class that a schema does not need."""

    def find_class(self, module: str, name: str) -> Any:
        found = _OLD_MODULES.get(module, module), name
        if found in _INERT:
            return type(name, (_Inert,), {"kind": name})
        allowed = {
            ("collections", "OrderedDict"): collections.OrderedDict,
            ("petastorm.unischema", "UnischemaField"): _Field,
            ("builtins", "tuple"): _Inert,
            ("copyreg", "_reconstructor"): _reconstruct,
            # Older releases of Spark took over the pickling of named tuples.
            ("pyspark.serializers", "_restore"): lambda name, fields, values: _Field(*values),
        }
        if found not in allowed:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not allowed")
        return allowed[found]


def _array(cell: bytes) -> Array:
    with _PARSING:
        loaded = np.load(io.BytesIO(cell), allow_pickle=False)
        return np.asarray(loaded if isinstance(loaded, np.ndarray) else loaded["arr"])


def _image(cell: bytes) -> Array:
    if cell.startswith(b"\x89PNG") and cell[24:25] == b"\x10":  # Pillow would cut colour to 8 bits
        import png

        width, height, rows, info = png.Reader(bytes=cell).read()
        pixels = np.array(list(rows), "uint16").reshape(height, width, info["planes"])
        return pixels[..., 0] if info["planes"] == 1 else pixels
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(cell)))


def _column(cells: list[Array | None]) -> pa.Array:
    """The arrays as one column of nested lists."""
    present = [cell for cell in cells if cell is not None]
    if not present:
        return pa.nulls(len(cells))
    if len({cell.ndim for cell in present}) > 1:
        raise ValueError("its arrays differ in their number of axes")
    leaves = pa.array(np.concatenate([cell.ravel() for cell in present]))
    shapes = np.array([cell.shape for cell in present], "int64").reshape(len(present), -1)
    if (shapes == shapes[0]).all():
        column = nested(leaves, len(present), shapes[0].tolist())
    else:
        column = leaves
        for axis in reversed(range(shapes.shape[1])):
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
            column = pa.ListArray.from_arrays(offsets, column)
    if len(present) == len(cells):
        return column
    absent = np.array([cell is None for cell in cells])
    return column.take(pa.array(np.cumsum(~absent) - 1, mask=absent))
