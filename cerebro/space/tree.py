"""A search space as a tree of dimensions and constants."""

import math
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from cerebro.errors import ConfigError
from cerebro.events import Given, Opaque, Point
from cerebro.seeds import derive_seed
from cerebro.space.conditions import Conditional, parents_in
from cerebro.space.dimensions import Choice, Range
from cerebro.space.distributions import as_dimension
from cerebro.space.grid import MAX_GRID, Grid, count_points
from cerebro.space.nodes import Child, Pick, children, refill, resolve, storable

MAX_DEPTH, MAX_VALUES = 32, 1_000_000
_MOST_COMPARED = 128


class Space:
    """Dicts, lists and tuples that hold dimensions and constants.

    A dimension's path joins the keys and option indices that lead to it: `opt/1/momentum`.
    A point holds only the dimensions on the branches that it chose.
    """

    def __init__(self, root: Any) -> None:
        tops = root.options if isinstance(root, Choice) else [root]
        if not all(isinstance(top, Mapping) for top in tops):
            raise ConfigError(
                f"search_space must be a dict of names to hp_* or constants; got {root!r}. "
                'Write, for example, {"width": hp_choice([16, 64])}.'
            )
        root = dict(root) if isinstance(root, Mapping) else root
        if _count_values(root, 0, {}) > MAX_VALUES:
            raise ConfigError(
                f"search_space holds over {MAX_VALUES:,} values, which is the limit. Keep a large "
                "constant in an array, or outside the space."
            )
        self.root = _adopt(root, "")
        self.dimensions = {
            path: node for path, node in _nodes(self.root) if isinstance(node, Choice | Range)
        }

    def point(self, pick: Pick) -> Point:
        """The point at which `pick` settles each dimension that is reached."""
        point: Point = {}
        resolve(self.root, "", lambda path, dim: point.setdefault(path, pick(path, dim)), {}, False)
        return point

    def random_point(self, seed: int, trial: int, fixed: Point | None = None) -> Point:
        """A trial's random point, with the values in `fixed` for the dimensions that it has.

        Each dimension has its own stream, so adding one leaves the others' draws alone.
        """

        def pick(path: str, dimension: Choice | Range) -> Any:
            if fixed and path in fixed:
                return fixed[path]
            return _draw(dimension, seed, trial, path)

        return self.point(pick)

    def completed(self, point: Point, seed: int) -> Point:
        """`point` with just the dimensions that it reaches. Those that it lacks are drawn."""
        found: Point = {path: value for path, value in point.items() if isinstance(value, Given)}

        def pick(path: str, dimension: Choice | Range) -> Any:
            found[path] = point[path] if path in point else _draw(dimension, seed, 0, path)
            return found[path]

        resolve(self.root, "", pick, point, False)
        return found

    @cached_property
    def size(self) -> float:
        """How many points it has, which may be infinite."""
        return count_points(self.root, "") if self._continuous() is None else math.inf

    def grid(self) -> Sequence[Point]:
        """Every point, with the last dimension changing fastest."""
        path = self._continuous()
        if path is not None:
            raise ConfigError(
                f'A grid needs a finite set of values, but "{path}" is the continuous range '
                f"{self.dimensions[path]!r}. List values with hp_choice([...]), or use "
                "RandomSearch."
            )
        size = self.size
        if size > MAX_GRID:
            raise ConfigError(
                f"The grid has {f'{size:,}' if size < math.inf else 'too many'} points, and the "
                f"limit is {MAX_GRID:,}. Give fewer options, or use RandomSearch."
            )
        return Grid(self.root, "")

    def params(self, point: Point) -> dict[str, Any]:
        """What the builder gets for a point."""
        return dict(resolve(self.root, "", lambda path, _: point[path], point, False))

    def stored_params(self, point: Point) -> dict[str, Any]:
        """A point's parameters, with an `Opaque` for each object that the journal cannot hold."""
        return dict(resolve(self.root, "", lambda path, _: point[path], point, True))

    def find_objects(self) -> dict[str, Any]:
        """By path, the values for which `stored_params` has an `Opaque`."""
        kinds = Choice, Range, Conditional, dict, list, tuple
        leaves = ((path, node) for path, node in _nodes(self.root) if not isinstance(node, kinds))
        return {path: node for path, node in leaves if isinstance(storable(node, None), Opaque)}

    def estimate_alike(self, trials: int) -> float:
        """Estimates how many of so many trials have one shape: they differ only in fractions."""
        count = min(trials, _MOST_COMPARED)
        is_covered = self.size <= count
        points = self.grid() if is_covered else [self.random_point(0, n) for n in range(count)]
        return count / len(set(map(self.describe_shape, points)))

    def describe_shape(self, point: Point) -> Hashable:
        """Makes a key that is equal for points that differ only in fractions."""
        return _drop_fractions(self.stored_params(point))

    def branches(self, path: str) -> bool:
        """Whether other dimensions depend on the value at `path`."""
        if not path or any(other.startswith(f"{path}/") for other in self.dimensions):
            return True
        return any(f"{path}/".startswith(f"{parent}/") for parent in self._parents)

    @cached_property
    def _parents(self) -> list[str]:
        """The paths of the values that conditional ones go by."""
        found = []
        for path, node in _nodes(self.root):
            if parents := parents_in(node):
                members = zip(node, children(node, path), strict=True)
                found += [where for key, (where, _) in members if key in parents]
        return found

    def _continuous(self) -> str | None:
        """The path of a range that has no steps, if there is one."""
        found = self.dimensions.items()
        return next((path for path, each in found if isinstance(each, Range) and not each.q), None)


def _draw(dimension: Choice | Range, seed: int, trial: int, path: str) -> float:
    return dimension.at(random.Random(derive_seed(seed, trial, path)).random())


def _drop_fractions(value: Any) -> Hashable:
    """Keeps what may decide a model's shape, of stored parameters. A whole float may be a size."""
    if isinstance(value, dict):
        return frozenset((key, _drop_fractions(each)) for key, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_drop_fractions, value))
    return float if isinstance(value, float) and not value.is_integer() else value


def _count_values(node: Any, depth: int, counted: dict[tuple[int, int], int]) -> int:
    """Counts the nodes of the tree. A container that several others hold is walked only once."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"search_space is nested over {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(node, list | tuple | dict) and len(node) > MAX_VALUES:
        return len(node)
    if (id(node), depth) not in counted:
        inner = (_count_values(child, depth + 1, counted) for _, child in children(node, ""))
        counted[id(node), depth] = 1 + sum(inner)
    return counted[id(node), depth]


def _adopt(node: Any, path: str) -> Any:
    """`node`, with a dimension for each library's distribution. Without any it is not copied."""
    if not isinstance(node, Choice | dict | list | tuple):
        return as_dimension(node, path)
    before = children(node, path)
    after = [_adopt(child, where) for where, child in before]
    if all(new is old for new, (_, old) in zip(after, before, strict=True)):
        return node
    if isinstance(node, Choice):
        return replace(node, options=tuple(after))
    return refill(node, dict(zip(node, after, strict=True)) if isinstance(node, dict) else after)


def _nodes(node: Any, path: str = "") -> Iterator[Child]:
    yield path, node
    for where, child in children(node, path):
        yield from _nodes(child, where)
