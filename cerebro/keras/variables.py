"""A trial's variables as arrays, and as safetensors. They are matched by position."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from cerebro.data.decoding import Array
from cerebro.errors import ConfigError
from cerebro.keras import engines, internals

Values = dict[str, list[Array]]
"""Arrays in named groups: "weights", "seeds", "optimizers", "others", "centre"."""


def grouped(**groups: Iterable[Any]) -> dict[str, list[Any]]:
    """The backend's own variables, each in the first group that has it."""
    seen: set[int] = set()
    result: dict[str, list[Any]] = {}
    for name, variables in groups.items():
        raws = {id(raw): raw for raw in map(internals.raw, variables) if id(raw) not in seen}
        seen.update(raws)
        result[name] = list(raws.values())
    return result


def read(variables: Iterable[Any]) -> list[Array]:
    return engines.current().read(list(variables))


def fits(variables: Sequence[Any], values: Sequence[Array]) -> bool:
    return [tuple(v.shape) for v in variables] == [value.shape for value in values]


def assign(variables: Sequence[Any], values: Sequence[Array]) -> None:
    if not fits(variables, values):
        raise ConfigError(
            f"The builder made variables of shapes {[tuple(v.shape) for v in variables]}, but this "
            f"trial's stored ones have {[value.shape for value in values]}. A builder must make "
            "the same model whenever it gets the same parameters."
        )
    for variable, value in zip(variables, values, strict=True):
        engines.current().assign(variable, value)


def same(one: Sequence[Array], other: Sequence[Array]) -> bool:
    return len(one) == len(other) and all(map(np.array_equal, one, other))


def dumps(values: Mapping[str, Sequence[Array]]) -> bytes:
    flat = {
        f"{group}/{number}": value.view("uint16") if value.dtype.name == "bfloat16" else value
        for group, arrays in values.items()
        for number, value in enumerate(arrays)
    }
    return bytes(safetensors.numpy.save(flat))


def loads(content: bytes) -> Values:
    flat = safetensors.numpy.load(content)
    values: Values = {}
    for key in sorted(flat, key=lambda key: int(key.rpartition("/")[2])):
        values.setdefault(key.rpartition("/")[0], []).append(flat[key])
    return values
