"""A search space as a tree, and the passage between its points and a builder's parameters."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from cerebro.errors import ConfigError
from cerebro.events import Given, Opaque, Point
from cerebro.seeds import derive_seed
from cerebro.space.dimensions import Choice, Range

MAX_GRID = 100_000
MAX_DEPTH = 32

Pick = Callable[[str, Choice | Range], float]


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
        self.root = dict(root) if isinstance(root, Mapping) else root
        self.dimensions = dict(_dimensions(self.root, "", 0))

    def point(self, pick: Pick) -> Point:
        """The point at which `pick` settles each dimension that is reached."""
        point: Point = {}
        _resolve(
            self.root, "", lambda path, dim: point.setdefault(path, pick(path, dim)), {}, False
        )
        return point

    def random_point(self, seed: int, trial: int, fixed: Point | None = None) -> Point:
        """A trial's random point, with the values in `fixed` for the dimensions that it has.

        Each dimension has its own stream, so adding one leaves the others' draws alone.
        """

        def pick(path: str, dimension: Choice | Range) -> Any:
            if fixed and path in fixed:
                return fixed[path]
            return dimension.at(random.Random(derive_seed(seed, trial, path)).random())

        return self.point(pick)

    def grid(self) -> list[Point]:
        """Every point, with the last dimension changing fastest."""
        size = self._grid_size(self.root, "")
        if size > MAX_GRID:
            raise ConfigError(
                f"The grid has {size:,} points, and the limit is {MAX_GRID:,}. "
                "Give fewer options, or use RandomSearch."
            )
        return _grid(self.root, "")

    def params(self, point: Point) -> dict[str, Any]:
        """What the builder gets for a point."""
        return dict(_resolve(self.root, "", lambda path, _: point[path], point, False))

    def stored_params(self, point: Point) -> dict[str, Any]:
        """The same, with an `Opaque` for each object that the journal cannot hold."""
        return dict(_resolve(self.root, "", lambda path, _: point[path], point, True))

    def branches(self, path: str) -> bool:
        """Whether other dimensions depend on the choice at `path`."""
        return any(other.startswith(f"{path}/") for other in self.dimensions) or not path

    def _grid_size(self, node: Any, path: str) -> int:
        if isinstance(node, Range):
            if node.q is None:
                raise ConfigError(
                    f'A grid needs a finite set of values, but "{path}" is the continuous range '
                    f"{node!r}. List values with hp_choice([...]), or use RandomSearch."
                )
            return node.steps.stop - node.steps.start
        size = 0 if isinstance(node, Choice) else 1
        for child_path, child in children(node, path):
            part = self._grid_size(child, child_path)
            size = size + part if isinstance(node, Choice) else size * part
        return size


def children(node: Any, path: str) -> list[tuple[str, Any]]:
    """The nodes directly inside `node`, each with its path."""
    items: Any
    if isinstance(node, Choice):
        items = enumerate(node.options)
    elif isinstance(node, dict):
        items = node.items()
    elif isinstance(node, list | tuple):
        items = enumerate(node)
    else:
        return []
    prefix = f"{path}/" if path else ""
    return [(prefix + quote(str(key), safe=" "), child) for key, child in items]


def _dimensions(node: Any, path: str, depth: int) -> Iterator[tuple[str, Choice | Range]]:
    if depth > MAX_DEPTH:
        raise ConfigError(f"search_space is nested over {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(node, Choice | Range):
        yield path, node
    for child_path, child in children(node, path):
        yield from _dimensions(child, child_path, depth + 1)


def _grid(node: Any, path: str) -> list[Point]:
    if isinstance(node, Range):
        return [{path: node.multiple(step)} for step in node.steps]
    parts = [_grid(child, child_path) for child_path, child in children(node, path)]
    if isinstance(node, Choice):
        return [{path: index, **point} for index, part in enumerate(parts) for point in part]
    points: list[Point] = [{}]
    for part in parts:
        points = [left | right for left in points for right in part]
    return points


def _resolve(
    node: Any, path: str, pick: Pick, given: Point, stored: bool, index: int | None = None
) -> Any:
    """`node` with a value for each dimension, and if `stored`, as the journal holds it."""
    if isinstance(given.get(path), Given):
        return copy.deepcopy(given[path].value)
    if isinstance(node, Range):
        return pick(path, node)
    parts = children(node, path)
    if isinstance(node, Choice):
        chosen = int(pick(path, node))
        child_path, child = parts[chosen]
        return _resolve(child, child_path, pick, given, stored, chosen)
    if not isinstance(node, dict | list | tuple):
        return storable(node, index) if stored else node
    values = [_resolve(child, where, pick, given, stored, index) for where, child in parts]
    if isinstance(node, dict):
        keys = [storable(key, None) if stored else key for key in node]
        items = dict(zip(keys, values, strict=True))
        return items if stored or type(node) is dict else _refilled(node, items)
    if isinstance(node, list):
        return values
    return node._make(values) if hasattr(node, "_make") and not stored else tuple(values)


def _refilled(mapping: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    refilled = mapping.copy()
    refilled.update(items)
    return refilled


def storable(value: Any, index: int | None) -> Any:
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    for name in (getattr(value, "__name__", None), getattr(value, "name", None)):
        if isinstance(name, str):
            return Opaque(name, index)
    return Opaque(type(value).__name__, index)
