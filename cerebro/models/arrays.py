"""Named groups of arrays, which is how a model's variables are stored: as safetensors."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy

from cerebro.data.tensors.decoding import Array

Values = dict[str, list[Array]]
"""Arrays in named groups, matched by position. The group "weights" is the model itself.

A group that is empty is not stored, and so is absent from what `loads` gives.
"""

# Those of safetensors' types that NumPy has, in the order in which a file holds them.
_TYPES = {
    name: np.dtype(f"<{code}")
    for name, code in {
        "U64": "u8", "I64": "i8", "F64": "f8", "C64": "c8", "F32": "f4", "U32": "u4", "I32": "i4",
        "F16": "f2", "U16": "u2", "I16": "i2", "I8": "i1", "U8": "u1", "BOOL": "b1",
    }.items()
}  # fmt: skip
_PLACES = {dtype: (place, name) for place, (name, dtype) in enumerate(_TYPES.items())}


def same(one: Sequence[Array], other: Sequence[Array]) -> bool:
    return len(one) == len(other) and all(map(np.array_equal, one, other))


def dumps(values: Mapping[str, Sequence[Array]]) -> bytes:
    """The groups as safetensors. A bfloat16 array is stored, and comes back, as uint16."""
    return bytes(safetensors.numpy.save(_flat(values)))


def pieces(values: Mapping[str, Sequence[Array]]) -> list[memoryview]:
    """What `dumps` gives, as a header and then the arrays' own memory.

    The library copies every array three times, and has no way to write to a stream.
    """
    flat = _flat(values)
    if not all(array.dtype in _PLACES for array in flat.values()):
        return [memoryview(dumps(values))]
    header, views, end = {}, [], 0
    for key, array in sorted(flat.items(), key=lambda item: (_PLACES[item[1].dtype], item[0])):
        start, end, (_, name) = end, end + array.nbytes, _PLACES[array.dtype]
        header[key] = {"dtype": name, "shape": array.shape, "data_offsets": (start, end)}
        views.append(array.reshape(-1).view("u1").data)
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *views]


def _flat(values: Mapping[str, Sequence[Array]]) -> dict[str, Array]:
    return {
        f"{group}/{number}": _storable(value)
        for group, arrays in values.items()
        for number, value in enumerate(arrays)
    }


def _storable(value: Array) -> Array:
    """Safetensors copies an array's memory as it lies, whatever its strides."""
    value = np.asarray(value, order="C")
    return value.view("uint16") if value.dtype.name == "bfloat16" else value


def loads(content: bytes | memoryview) -> Values:
    """The groups. Those of a memoryview share its memory, and it must be known to be whole."""
    flat = _views(content) if isinstance(content, memoryview) else safetensors.numpy.load(content)
    values: Values = {}
    for key in sorted(flat, key=lambda key: int(key.rpartition("/")[2])):
        values.setdefault(key.rpartition("/")[0], []).append(flat[key])
    return values


def _views(content: memoryview) -> dict[str, Array]:
    start = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(bytes(content[8:start])), content[start:]
    if not all(entry.get("dtype") in _TYPES for entry in header.values()):
        return dict(safetensors.numpy.load(bytes(content)))
    return {
        key: np.ndarray(entry["shape"], _TYPES[entry["dtype"]], data, entry["data_offsets"][0])
        for key, entry in header.items()
    }
