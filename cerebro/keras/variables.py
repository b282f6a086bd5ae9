"""A trial's variables as arrays. They are matched by position."""

from collections.abc import Iterable, Sequence
from typing import Any

from cerebro.data.tensors.decoding import Array
from cerebro.errors import ConfigError
from cerebro.keras import backends, internals


def group(**groups: Iterable[Any]) -> dict[str, list[Any]]:
    """The backend's own variables, each in the first group that has it."""
    seen: set[int] = set()
    result: dict[str, list[Any]] = {}
    for name, variables in groups.items():
        raws = {id(raw): raw for raw in map(internals.raw, variables) if id(raw) not in seen}
        seen.update(raws)
        result[name] = list(raws.values())
    return result


def read(variables: Iterable[Any]) -> list[Array]:
    return backends.current().read(list(variables))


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
        backends.current().assign(variable, value)
