"""Finding the point of the space that has the parameters which a user chose for a trial."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from cerebro.checks import finite_number, listed, suggestion
from cerebro.errors import ConfigError
from cerebro.events import Given, Point
from cerebro.seeds import derive_seed
from cerebro.space.conditions import Conditional
from cerebro.space.dimensions import Choice, Range
from cerebro.space.nodes import children, in_effect
from cerebro.space.tree import MAX_DEPTH, Space


def locate(space: Space, params: Any, base: Point) -> Point:
    """The point that has these parameters, and for all others those of `base`."""
    if not isinstance(params, Mapping):
        raise ConfigError(f'params must be a dict, such as {{"lr": 0.01}}; got {params!r}.')
    root, path, point = space.root, "", dict(base)
    seed = derive_seed(0, repr(base))  # for what a changed parent brings into being
    if isinstance(root, Choice):
        branch = _branch(root, params, base[""])
        if branch != base[""]:  # its other parameters have no value in `base` to keep
            point = space.point(lambda where, dimension: dimension.at(0.5) if where else branch)
        path, root = children(root, "")[branch]
    nodes = dict(zip(root, children(dict(root), path), strict=True))
    for name in params:
        if name not in nodes:
            raise ConfigError(
                f'params has "{name}", which the search space lacks.'
                f"{suggestion(str(name), map(str, nodes))} It has {listed(nodes)}."
            )
    for name in (name for name in nodes if name in params):  # a parent comes before its children
        member = in_effect(nodes[name], space.params(space.completed(point, seed)))
        if member is None:
            raise ConfigError(
                f'params has "{name}", which does not exist at these values of '
                f"{listed(sorted(nodes[name][1].parents))}."
            )
        value, (where, node) = params[name], member
        point = {key: old for key, old in point.items() if not f"{key}/".startswith(f"{where}/")}
        found = _within(node, where, value)
        point |= {where: _given(node, f"params.{name}", value)} if found is None else found
    return space.completed(point, seed)


def _branch(root: Choice, params: Mapping[Any, Any], current: int) -> int:
    """The option that holds the most of these values; of equals, the current one."""

    def fit(index: int) -> tuple[int, int, bool]:
        option = root.options[index]
        matches = [_within(option[k], "", value) for k, value in params.items() if k in option]
        return len(matches), sum(found is not None for found in matches), index == current

    return max(range(len(root.options)), key=fit)


def _within(node: Any, path: str, value: Any) -> Point | None:
    """Where `node` gives this very value, if it can."""
    parts = children(node, path)
    if isinstance(node, Range):
        inside = is_number(value) and node.low <= value <= node.high
        return {path: node.nearest(value)} if inside and node.nearest(value) == value else None
    if isinstance(node, Choice):
        for index, (where, option) in enumerate(parts):
            found = _within(option, where, value)
            if found is not None:
                return {path: index, **found}
        return None
    if isinstance(node, dict) and isinstance(value, dict) and node.keys() == value.keys():
        values = [value[key] for key in node]
    elif isinstance(node, list | tuple) and isinstance(value, list | tuple):
        values = list(value)
    else:
        alike = (is_number(node) and is_number(value)) or type(node) is type(value) is str
        return {} if node is value or (alike and node == value) else None
    if len(values) != len(parts):
        return None
    point: Point = {}
    for (where, child), each in zip(parts, values, strict=True):
        found = _within(child, where, each)
        if found is None:
            return None
        point |= found
    return point


def _given(node: Any, name: str, value: Any) -> Given:
    """A value that the space does not hold, checked so that the journal can store it."""
    options = node.options if isinstance(node, Choice) else [node]
    if all(isinstance(option, Range) or is_number(option) for option in options):
        value = finite_number(name, value)
    return Given(_match_types([node], name, _plain(name, value, 0)))


def _options(node: Any) -> list[Any]:
    """The ranges, containers and constants that `node` may turn out to be."""
    if isinstance(node, Choice | Conditional):
        return [option for _, child in children(node, "") for option in _options(child)]
    return [node]


def _match_types(nodes: list[Any], name: str, value: Any) -> Any:
    """`value`, with each number of the type that `nodes` have in its place, if they agree.

    So 1 becomes 1.0 for `hp_uniform(0, 0.5)`, and 48.0 becomes 48 for `hp_choice([16, 32])`.
    """
    options = [option for node in nodes for option in _options(node)]
    if isinstance(value, dict):
        dicts = [option for option in options if isinstance(option, dict)]
        return {k: _match_types([d[k] for d in dicts if k in d], name, v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        lists = [option for option in options if isinstance(option, list | tuple) and option]
        places = ([each[min(n, len(each) - 1)] for each in lists] for n in range(len(value)))
        return type(value)(
            _match_types(p, name, item) for p, item in zip(places, value, strict=True)
        )
    examples = (option.at(0) if isinstance(option, Range) else option for option in options)
    whole = {isinstance(example, numbers.Integral) for example in examples if is_number(example)}
    if type(value) is int and whole == {False}:
        return float(finite_number(name, value))
    return int(value) if type(value) is float and value.is_integer() and whole == {True} else value


def _plain(name: str, value: Any, depth: int) -> Any:
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if depth < MAX_DEPTH and type(value) in (list, tuple):
        return type(value)(_plain(name, item, depth + 1) for item in value)
    if depth < MAX_DEPTH and type(value) is dict:
        return {_plain(name, k, depth + 1): _plain(name, v, depth + 1) for k, v in value.items()}
    raise ConfigError(
        f"{name} must be one of the space's options, or else numbers, text, lists and dicts, which "
        f"the journal can hold; got {value!r}."
    )


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
