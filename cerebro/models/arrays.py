"""Named groups of arrays, which is how a model's variables are stored: as safetensors."""

from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy

from cerebro.data.tensors.decoding import Array

Values = dict[str, list[Array]]
"""Arrays in named groups, matched by position. The group "weights" is the model itself.

A group that is empty is not stored, and so is absent from what `loads` gives.
"""


def same(one: Sequence[Array], other: Sequence[Array]) -> bool:
    return len(one) == len(other) and all(map(np.array_equal, one, other))


def dumps(values: Mapping[str, Sequence[Array]]) -> bytes:
    """The groups as safetensors. A bfloat16 array is stored, and comes back, as uint16."""
    flat = {
        f"{group}/{number}": _storable(value)
        for group, arrays in values.items()
        for number, value in enumerate(arrays)
    }
    return bytes(safetensors.numpy.save(flat))


def _storable(value: Array) -> Array:
    """Safetensors copies an array's memory as it lies, whatever its strides."""
    value = np.asarray(value, order="C")
    return value.view("uint16") if value.dtype.name == "bfloat16" else value


def loads(content: bytes) -> Values:
    flat = safetensors.numpy.load(content)
    values: Values = {}
    for key in sorted(flat, key=lambda key: int(key.rpartition("/")[2])):
        values.setdefault(key.rpartition("/")[0], []).append(flat[key])
    return values
