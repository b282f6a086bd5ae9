"""Going on with a stored grid search whose space has gained values."""

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from cerebro.driver.resuming.fingerprints import Fingerprint, Parts
from cerebro.errors import ConfigError
from cerebro.events import GridGrown, Opaque, Point
from cerebro.scheduling.state import SearchState
from cerebro.space.locating import locate
from cerebro.space.tree import Space
from cerebro.usercode.code import UserCode
from cerebro.usercode.digest import Digest, find_package

_GRID = "GridSearch"
_OBJECTS = "about:objects"
"""By path, the digest of each value in the space of which the journal holds only the name."""


def digest_objects(code: UserCode, searcher: str) -> Parts:
    """The part of a grid's fingerprint by which its objects can be found in a larger grid."""
    package = find_package(code.builder)
    objects = code.space.find_objects() if searcher == _GRID else {}
    digests = {path: Digest(value, package).text for path, value in objects.items()}
    return {_OBJECTS: json.dumps(digests)} if digests else {}


def plan_growth(stored: SearchState, fingerprint: Fingerprint, space: Space) -> GridGrown | None:
    """The event that moves the trials into this space, if it is another grid that has them all."""
    old, new = stored.fingerprint, fingerprint.parts
    if not (
        old["searcher"] == new.get("searcher") == _GRID and fingerprint.differs_in("space", old)
    ):
        return None
    old_objects, new_objects = (json.loads(parts.get(_OBJECTS, "{}")) for parts in (old, new))
    places = defaultdict[str, list[Point]](list)
    for point in reversed(space.grid()):
        places[_identify(space.stored_params(point), point, new_objects)].append(point)
    points = []
    for trial in stored.trials:
        identity = _identify(trial.params, trial.point, old_objects)
        found = places[identity]
        if trial.added and not found:
            with suppress(ConfigError):
                point = locate(space, trial.params, space.grid()[0])
                is_same = _identify(space.stored_params(point), point, new_objects) == identity
                found = [point] if is_same else []
        if not found:
            return None
        points.append(found[-1] if trial.added else found.pop())
    parts = {key: new[key] for key in new if key.partition(":")[0] == "space"}
    parts[_OBJECTS], params = json.dumps(new_objects), tuple(map(space.stored_params, points))
    return GridGrown(parts, tuple(points), params, by_user=True)


def _identify(params: dict[str, Any], point: Point, objects: dict[str, str]) -> str:
    """A text that is equal where builders get equal parameters, in whichever grid."""

    def is_chosen(path: str) -> bool:
        steps = path.split("/")
        choices = ((point.get("/".join(steps[:n])), step) for n, step in enumerate(steps))
        return all(chosen is None or str(chosen) == step for chosen, step in choices)

    return repr((_drop_indices(params), [objects[p] for p in sorted(objects) if is_chosen(p)]))


def _drop_indices(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted(map(_drop_indices, value.items()), key=repr), dict
    if isinstance(value, list | tuple):
        return type(value)(map(_drop_indices, value))
    return Opaque(value.name) if isinstance(value, Opaque) else value
