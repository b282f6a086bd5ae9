"""Listing and counting the points of a space."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

from cerebro.events import Point
from cerebro.space.conditions import parents_in
from cerebro.space.dimensions import Choice, Range
from cerebro.space.nodes import Child, children, in_effect, resolve

MAX_GRID = 100_000

Way = tuple[Point, dict[Any, Any], list[Child]]
"""Values for a dict's parents, as a point and as parameters, and the members that are left."""


def count_points(node: Any, path: str) -> float:
    """How many points it has. It has no continuous range, and may be taken as infinite if vast."""
    if isinstance(node, Range):
        return node.size
    if isinstance(node, Choice):
        return sum(count_points(child, where) for where, child in children(node, path))
    ways = list(islice(_ways(node, path), MAX_GRID + 1))
    if len(ways) > MAX_GRID:
        return math.inf
    return sum(
        math.prod(count_points(child, where) for where, child in rest) for _, _, rest in ways
    )


class Grid(Sequence[Point]):
    """A node's points, with the last dimension changing fastest. Each is made on demand."""

    def __init__(self, node: Any, path: str) -> None:
        self._values, self._path = node.values() if isinstance(node, Range) else None, path
        self._branches: list[tuple[Point, list[Grid]]] = []  # what each settles, and what is left
        if isinstance(node, Choice):
            options = enumerate(children(node, path))
            self._branches = [({path: n}, [Grid(child, at)]) for n, (at, child) in options]
        elif self._values is None:
            grids: dict[str, Grid] = {}
            for settled, _, rest in _ways(node, path):
                grids |= {at: Grid(child, at) for at, child in rest if at not in grids}
                self._branches.append((settled, [grids[at] for at, _ in rest]))
        self._ends = list(accumulate(math.prod(map(len, rest)) for _, rest in self._branches))

    def __len__(self) -> int:
        return len(self._values) if self._values else self._ends[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if self._values:
            return {self._path: self._values[index]}
        branch = bisect_right(self._ends, index)
        (settled, rest), parts = self._branches[branch], []
        index -= self._ends[branch - 1] if branch else 0
        for grid in reversed(rest):
            index, own = divmod(index, len(grid))
            parts.append(grid[own])
        return {key: value for part in (settled, *reversed(parts)) for key, value in part.items()}


def _ways(node: Any, path: str) -> Iterator[Way]:
    """The ways to settle which of a node's members exist. Without conditions there is one."""
    members, parents = children(node, path), parents_in(node)
    if not parents:
        return iter([({}, {}, members)])
    ways: Iterator[Way] = iter([({}, {}, [])])
    for key, member in zip(node, members, strict=True):
        ways = _with_member(ways, key, member, key in parents)
    return ways


def _with_member(ways: Iterator[Way], key: Any, member: Child, is_parent: bool) -> Iterator[Way]:
    for point, params, rest in ways:
        found = in_effect(member, params)
        if not found:
            yield point, params, rest
            continue
        where, child = found
        if not is_parent:
            yield point, params, [*rest, found]
            continue
        for part in Grid(child, where):
            value = resolve(child, where, lambda at, _, part=part: part[at], {}, False)  # type: ignore[misc]
            yield point | part, params | {key: value}, rest
