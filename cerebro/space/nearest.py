"""Finding the point of this space that is nearest to another search's trial."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cerebro.events import Opaque, Point
from cerebro.space.dimensions import Choice, Range
from cerebro.space.locating import is_number
from cerebro.space.nodes import children, in_effect, storable
from cerebro.space.tree import Space

_FIXED = "is now fixed at another value"


class Nearest(NamedTuple):
    """A point, which lacks the dimensions that the parameters do not settle.

    Attributes:
        lost: A phrase for each difference.
        moved: Whether it stands for another value than the trial had.
    """

    point: Point
    lost: list[str]
    moved: bool


def nearest_point(space: Space, params: Mapping[str, Any]) -> Nearest:
    """`params` are as the journal holds them."""
    return _nearest(space.root, "", params, "")


def _nearest(node: Any, path: str, value: Any, name: str) -> Nearest:
    if isinstance(node, Range):
        if not is_number(value):
            return Nearest({}, [f'"{name}" was no number, and is drawn anew'], True)
        return _at(path, node.nearest(value), node.nearest(value) != value, name)
    if isinstance(node, Choice):
        return _option(node, path, value, name)
    if (
        isinstance(node, list | tuple)
        and isinstance(value, list | tuple)
        and len(node) == len(value)
    ):
        node, value = dict(enumerate(node)), dict(enumerate(value))
    if isinstance(node, dict) and isinstance(value, Mapping):
        return _members(node, path, value, name)
    own = storable(node, None)
    same = own.name == value.name if type(own) is type(value) is Opaque else own == value
    return Nearest({}, [] if same else [f'"{name}" {_FIXED}'], not same)


def _members(node: dict[Any, Any], path: str, value: Mapping[Any, Any], name: str) -> Nearest:
    point: Point = {}
    prefix, moved = f"{name}." if name else "", False
    lost = [f'"{prefix}{key}" is no longer in the space' for key in value if key not in node]
    for key, member in zip(node, children(node, path), strict=True):
        current = in_effect(member, value)
        if not current:
            continue
        where, child = current
        if key in value:
            found = _nearest(child, where, value[key], f"{prefix}{key}")
            point, lost, moved = point | found.point, lost + found.lost, moved or found.moved
        elif isinstance(child, Choice | Range):
            lost.append(f'"{prefix}{key}" is new, and is drawn at random')
    return Nearest(point, lost, moved)


def _option(node: Choice, path: str, value: Any, name: str) -> Nearest:
    """The option that differs least. Among numbers that is the closest one."""
    if is_number(value) and all(map(is_number, node.options)):
        index = min(range(len(node.options)), key=lambda n: abs(node.options[n] - value))
        return _at(path, index, node.options[index] != value, name)
    found = [_nearest(option, where, value, name) for where, option in children(node, path)]
    possible = [n for n, each in enumerate(found) if not any(t.endswith(_FIXED) for t in each.lost)]
    if not possible:
        return Nearest({}, [f'"{name or "the space"}" has lost an option, and is drawn anew'], True)
    place = _find_place(value)  # which alone tells apart objects of one name, such as lambdas
    index = min(possible, key=lambda n: (len(found[n].lost), n != place))
    return Nearest({path: index, **found[index].point}, found[index].lost, found[index].moved)


def _find_place(value: Any) -> int | None:
    """The index of the option that an object within `value` came from."""
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return next((place for place in map(_find_place, parts) if place is not None), None)
    return value.index if isinstance(value, Opaque) else None


def _at(path: str, place: float, moved: bool, name: str) -> Nearest:
    lost = [f'"{name}" lay outside the space, and takes the nearest value'] * moved
    return Nearest({path: place}, lost, moved)
