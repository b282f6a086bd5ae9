"""Listing and counting the points of a space."""

import math
from collections.abc import Iterator
from itertools import islice, product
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


def list_points(node: Any, path: str) -> list[Point]:
    """Every point, with the last dimension changing fastest."""
    if isinstance(node, Range):
        return [{path: value} for value in node.values()]
    if isinstance(node, Choice):
        options = enumerate(children(node, path))
        return [
            {path: n, **point} for n, (at, child) in options for point in list_points(child, at)
        ]
    return [
        {key: value for part in (settled, *parts) for key, value in part.items()}
        for settled, _, rest in _ways(node, path)
        for parts in product(*(list_points(child, where) for where, child in rest))
    ]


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
        for part in list_points(child, where):
            value = resolve(child, where, lambda at, _, part=part: part[at], {}, False)  # type: ignore[misc]
            yield point | part, params | {key: value}, rest
