"""The nodes of a space's tree, and the passage from them to a builder's parameters."""

import copy
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote

from cerebro.credentials import has_credentials, hide_credentials
from cerebro.events import Given, Opaque, Point
from cerebro.space.conditions import Conditional
from cerebro.space.dimensions import Choice, Range

Pick = Callable[[str, Choice | Range], float]

Child = tuple[str, Any]
"""A node's path, and the node."""


_quoted = lru_cache(4096)(partial(quote, safe=" "))


def children(node: Any, path: str) -> list[Child]:
    """The nodes directly inside `node`, each with its path."""
    items: Any
    if isinstance(node, Choice):
        items = enumerate(node.options)
    elif isinstance(node, Conditional):
        items = enumerate(case.node for case in node.cases)
    elif isinstance(node, dict):
        items = node.items()
    elif isinstance(node, list | tuple):
        items = enumerate(node)
    else:
        return []
    prefix = f"{path}/" if path else ""
    return [(prefix + _quoted(str(key)), child) for key, child in items]


def in_effect(member: Child, params: Mapping[Any, Any]) -> Child | None:
    """A dict's member, or if it is conditional, its case for these parameters, if one holds."""
    path, node = member
    if not isinstance(node, Conditional):
        return member
    case = node.case_for(params)
    return None if case is None else children(node, path)[case]


def resolve(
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
        return resolve(child, child_path, pick, given, stored, chosen)
    if not isinstance(node, dict | list | tuple):
        return storable(node, index) if stored else node
    if not isinstance(node, dict):
        values = [resolve(child, where, pick, given, stored, index) for where, child in parts]
        return tuple(values) if stored and isinstance(node, tuple) else refill(node, values)
    items: dict[Any, Any] = {}
    for key, member in zip(node, parts, strict=True):
        if found := in_effect(member, items):
            where, child = found
            value = resolve(child, where, pick, given, stored, index)
            items[storable(key, None) if stored else key] = value
    return items if stored else refill(node, items)


def refill(container: Any, content: Any) -> Any:
    """A dict, list or tuple like `container`, which holds `content`, a plain dict or list."""
    if isinstance(container, tuple):
        return container._make(content) if hasattr(container, "_make") else tuple(content)
    if isinstance(container, list) or type(container) is dict:
        return content
    mapping = container.copy()
    mapping.clear()
    mapping.update(content)
    return mapping


def storable(value: Any, index: int | None) -> Any:
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if type(value) is str and has_credentials(value):
        return Opaque(hide_credentials(value), index)
    if value is None or type(value) in (bool, int, float, str):
        return value
    for name in (getattr(value, "__name__", None), getattr(value, "name", None)):
        if isinstance(name, str):
            return Opaque(name, index)
    return Opaque(type(value).__name__, index)
