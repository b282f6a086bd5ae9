"""A step as a `Program`: the operations that torch's dispatcher saw, with no Python between."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple


class NotFused(Exception):
    """A trial's steps cannot be repeated, or gain nothing by it. The text is a clause of why."""


@dataclass(frozen=True)
class Slot:
    """A tensor, as its place in one of a program's numbered storages."""

    storage: int
    dtype: Any
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


class Instruction(NamedTuple):
    """One call of an aten operator, with a `Slot` for each tensor and a tuple for each list.

    `outputs` has None for one that is undefined, or that is an argument which was written to.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    outputs: tuple[Slot | None, ...]

    def map_arguments(self, kind: type, change: Callable[[Any], Any]) -> "Instruction":
        """Make a copy in which each argument of this type is changed."""
        args, kwargs = map_leaves((self.args, self.kwargs), kind, change)
        return self._replace(args=args, kwargs=kwargs)

    def list_inputs(self) -> list[Slot]:
        return list(find_leaves((self.args, self.kwargs), Slot))

    def list_storages(self) -> list[int]:
        """List the storages that it reads or writes, each once."""
        slots = [*self.list_inputs(), *find_leaves(self.outputs, Slot)]
        return list(dict.fromkeys(slot.storage for slot in slots))


@dataclass(frozen=True, eq=False)
class Program:
    """All that one step computes. Views need no instruction, since a `Slot` can be any view.

    Attributes:
        sizes: The bytes of each storage.
        given: The storages that have values before the step, such as the weights and the batch.
        wanted: Those that are read after it, such as the loss and the gradients.
    """

    instructions: tuple[Instruction, ...]
    sizes: tuple[int, ...]
    given: frozenset[int]
    wanted: frozenset[int]

    @cached_property
    def outline(self) -> Hashable:
        """A key that is equal for programs which differ only in floats, such as a dropout rate."""
        blanked = [each.map_arguments(float, lambda _: float) for each in self.instructions]
        return repr((blanked, self.sizes, sorted(self.given), sorted(self.wanted)))


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Change each leaf of this type in nested lists and tuples, which all become tuples."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return tuple([map_leaves(each, kind, change) for each in value])
    return value


def find_leaves(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from find_leaves(each, kind)
